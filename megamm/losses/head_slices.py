"""What the losses share: the output head a slice of the vocabulary at a time, forward and backward."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from megamm.kernels.fusion import fused
from megamm.kernels.matmul import add_product, product
from megamm.losses.memory import logits_at_once

# The logarithm of no mass. Finite, so that the difference of two is no NaN.
NOTHING = -1e30
_SMALLEST_SLICE = 256


def slices(hidden: torch.Tensor, rows: int, shared: int) -> Iterator[slice]:
    """Of the head's first `rows`. None straddles `shared`."""
    step = max(_SMALLEST_SLICE, logits_at_once(hidden.device) // max(len(hidden), 1) // 64 * 64)
    for low, high in ((0, shared), (shared, rows)):
        yield from (slice(start, min(start + step, high)) for start in range(low, high, step))


def rows_below(limit: int, rows: range) -> int:
    return max(0, min(limit - rows.start, len(rows)))


def logits_of(hidden: torch.Tensor, weight: torch.Tensor, part: slice) -> torch.Tensor:
    return product(hidden, weight[part]).float()  # [n, slice]


@fused(slice(None))
def log_sum(logits: torch.Tensor) -> torch.Tensor:
    """[n], in fp64: a small divergence is a difference of such sums, and fp32 would round it away."""
    top = logits.amax(1).float().clamp(min=NOTHING)
    return (top.double() + (logits - top[:, None]).exp_().sum(1).double().log()).clamp(min=NOTHING)


def of_all_ranks(local: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
    """[ranks, ...]"""
    if group is None or group.size() == 1:
        return local[None]
    parts = [torch.empty_like(local) for _ in range(group.size())]
    dist.all_gather(parts, local.contiguous(), group=group)
    return torch.stack(parts)


class RunningCrossEntropy:
    """`targets` count from this rank's first row."""

    def __init__(self, targets: torch.Tensor) -> None:
        self._targets = targets
        self._target_logit = torch.zeros_like(targets, dtype=torch.float64)
        self._log_sum = torch.full_like(self._target_logit, NOTHING)

    def add(self, logits: torch.Tensor, part: slice) -> None:
        column, inside = self._locate(part)
        self._target_logit += logits.gather(1, column).where(inside, 0)[:, 0]
        self._log_sum = torch.logaddexp(self._log_sum, log_sum(logits))

    def finish(self, group: dist.ProcessGroup | None) -> torch.Tensor:
        log_sums, target_logits = of_all_ranks(torch.stack([self._log_sum, self._target_logit]), group).unbind(1)
        self._log_sum = log_sums.logsumexp(0)
        return (self._log_sum - target_logits.sum(0)).float()

    def gradient(self, logits: torch.Tensor, part: slice, grad: torch.Tensor) -> torch.Tensor:
        """In the dtype of `logits`. A target's own entry is rounded only after 1 is taken from it."""
        (column, inside), total, grad = self._locate(part), self._log_sum.float()[:, None], grad[:, None]
        at_column = ((logits.gather(1, column) - total).exp_() - inside.float()) * grad
        return _scaled_softmax(logits, total, grad).scatter_(1, column, at_column.to(logits.dtype))

    def _locate(self, part: slice) -> tuple[torch.Tensor, torch.Tensor]:
        column = (self._targets - part.start)[:, None]
        clamped = column.clamp(0, part.stop - part.start - 1)
        return clamped, clamped == column


@fused(slice(None), 0, 0)
def _scaled_softmax(logits: torch.Tensor, total: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (logits - total).exp_().mul_(scale).to(logits.dtype)


def head_gradients(
    ctx: Any,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    parts: Iterable[slice],
    of_logits: Callable[[slice], torch.Tensor],
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Of `hidden` and `weight`, the function's first two inputs. `ctx` holds `rows` and `sink`."""
    grad_hidden = torch.zeros_like(hidden, dtype=torch.float32) if ctx.needs_input_grad[0] else None
    grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] and ctx.sink is None else None
    for part in parts:
        grad_logits = of_logits(part).to(hidden.dtype)
        if grad_hidden is not None:
            add_product(grad_hidden, grad_logits, weight[part].T)
        if grad_weight is not None:
            torch.mm(grad_logits.T, hidden, out=grad_weight[part])
        elif ctx.sink is not None:
            add_product(ctx.sink[part], grad_logits.T, hidden.T)
    if grad_weight is not None:
        grad_weight[ctx.rows :] = 0
    return None if grad_hidden is None else grad_hidden.to(hidden.dtype), grad_weight
