"""The output head and cross-entropy in one step, a slice of the vocabulary at a time."""

from typing import Any

import torch
import torch.distributed as dist

from megamm.kernels.matmul import product
from megamm.losses.head_slices import RunningCrossEntropy, head_gradients, slices
from megamm.losses.memory import bytes_to_keep


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    rows: range | None = None,
    group: dist.ProcessGroup | None = None,
    weight_grad: torch.Tensor | None = None,
) -> torch.Tensor:
    """Per-token fp32 losses [n] of `hidden @ weight.T`, for hidden [n, H] and targets [n].

    With a `group`, `weight` starts with the vocabulary's `rows` and the other ranks hold the rest. The
    gradient of `hidden` is then this rank's part of a sum. With `weight_grad`, the weight's gradient is added to
    that tensor and not returned.
    """
    rows = range(len(weight)) if rows is None else rows
    room = bytes_to_keep(hidden.device) if torch.is_grad_enabled() else 0
    return _LinearCrossEntropy.apply(hidden, weight, targets - rows.start, len(rows), group, weight_grad, room)


class _LinearCrossEntropy(torch.autograd.Function):
    """Keeps the logits that there is room for, and recomputes the others in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, targets: Any, rows: int, group: Any, sink: Any, room: int
    ) -> torch.Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.rows, ctx.sink, ctx.cross_entropy, ctx.kept = rows, sink, RunningCrossEntropy(targets), {}
        ctx.parts = list(slices(hidden, rows, rows))
        for part in ctx.parts:
            ctx.cross_entropy.add(logits := product(hidden, weight[part]), part)
            if (room := room - logits.nbytes) >= 0:
                ctx.kept[part.start] = logits
        return ctx.cross_entropy.finish(group)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors

        def of_logits(part: slice) -> torch.Tensor:
            logits = ctx.kept.pop(part.start) if part.start in ctx.kept else product(hidden, weight[part])
            return ctx.cross_entropy.gradient(logits, part, grad)

        return *head_gradients(ctx, hidden, weight, ctx.parts, of_logits), None, None, None, None, None
