"""The output head and cross-entropy in one step, a slice of the vocabulary at a time."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from megamm.losses.head_slices import RunningCrossEntropy, head_gradients, logits_of, slices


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
    return _LinearCrossEntropy.apply(hidden, weight, targets - rows.start, len(rows), group, weight_grad)


class _LinearCrossEntropy(torch.autograd.Function):
    """Saves one number a token and recomputes the logits in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, rows: int, group: Any, sink: Any
    ) -> torch.Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.rows, ctx.shared, ctx.sink, ctx.cross_entropy = rows, rows, sink, RunningCrossEntropy(targets)
        for part in slices(hidden, rows, rows):
            ctx.cross_entropy.add(logits_of(hidden, weight, part), part)
        return ctx.cross_entropy.finish(group)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        of_logits = functools.partial(ctx.cross_entropy.gradient, grad=grad)
        return *head_gradients(ctx, hidden, weight, of_logits), None, None, None, None
