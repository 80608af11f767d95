"""An all-to-all with a start and a wait, so that what is computed between the two hides it.

Autograd runs its nodes from the last to the first. So in the backward pass the wait starts the gradients on their way
back, the start waits for them, and the same work lies between.
"""

from typing import Any

import torch
import torch.distributed as dist


class Exchange:
    """Starts sending `sent[r]` of the rows to rank r, and receiving `received[r]` from it."""

    def __init__(self, rows: torch.Tensor, group: dist.ProcessGroup, sent: list[int], received: list[int]) -> None:
        self._route = _Route(group, sent, received)
        self._arriving = _Start.apply(rows, self._route)

    def wait(self) -> torch.Tensor:
        """Returns the rows that have come, rank by rank. Call it once."""
        arriving, self._arriving = self._arriving, None
        return _Wait.apply(arriving, self._route)


class _Route:
    """Carries one transfer at a time: the rows, and later their gradients."""

    def __init__(self, group: dist.ProcessGroup, sent: list[int], received: list[int]) -> None:
        self.group, self.sent, self.received = group, sent, received
        self._under_way: Any = None

    def start(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        arriving = rows.new_empty(sum(received), *rows.shape[1:])
        work = dist.all_to_all_single(arriving, rows.contiguous(), received, sent, self.group, async_op=True)
        self._under_way = work, arriving
        return arriving

    def wait(self) -> torch.Tensor:
        (work, arrived), self._under_way = self._under_way, None
        work.wait()
        return arrived


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, route: _Route) -> torch.Tensor:
        ctx.route = route
        return route.start(rows, route.sent, route.received).detach()  # The route must not hold its own node.

    @staticmethod
    def backward(ctx: Any, already_sent: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.route.wait(), None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arriving: torch.Tensor, route: _Route) -> torch.Tensor:
        ctx.route = route
        return route.wait()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        ctx.route.start(grad, ctx.route.received, ctx.route.sent)
        return grad, None
