"""The output head and cross-entropy in one step, a slice of the vocabulary at a time."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

# Logits held at once. A CPU does best when they stay near its cache; a GPU needs larger matmuls.
_LOGITS_AT_ONCE = {"cpu": 2**21, "cuda": 2**27}
_SMALLEST_SLICE = 256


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


def _slices(hidden: torch.Tensor, rows: int) -> Iterator[slice]:
    step = max(_SMALLEST_SLICE, _LOGITS_AT_ONCE[hidden.device.type] // max(len(hidden), 1) // 64 * 64)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def _locate(targets: torch.Tensor, part: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """Each target's column [n, 1] in this slice, and whether it is in the slice at all [n, 1]."""
    column = (targets - part.start)[:, None]
    clamped = column.clamp(0, part.stop - part.start - 1)
    return clamped, clamped == column


class _LinearCrossEntropy(torch.autograd.Function):
    """Saves one number a token and recomputes the logits in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, rows: int, group: Any, sink: Any
    ) -> torch.Tensor:
        log_sum = hidden.new_full((len(hidden),), -torch.inf, dtype=torch.float32)
        target_logit = torch.zeros_like(log_sum)
        for part in _slices(hidden, rows):
            logits = (hidden @ weight[part].T).float()  # [n, slice]
            column, inside = _locate(targets, part)
            target_logit += logits.gather(1, column).where(inside, 0)[:, 0]
            log_sum = torch.logaddexp(log_sum, logits.logsumexp(1))
        if group is not None and group.size() > 1:
            local = torch.stack([log_sum, target_logit])
            parts = [torch.empty_like(local) for _ in range(group.size())]
            dist.all_gather(parts, local, group=group)
            log_sums, target_logits = torch.stack(parts).unbind(1)
            log_sum, target_logit = log_sums.logsumexp(0), target_logits.sum(0)
        ctx.save_for_backward(hidden, weight, targets, log_sum)
        ctx.rows, ctx.sink = rows, sink
        return log_sum - target_logit

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, targets, log_sum = ctx.saved_tensors
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32) if ctx.needs_input_grad[0] else None
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] and ctx.sink is None else None
        for part in _slices(hidden, ctx.rows):
            softmax = (hidden @ weight[part].T).float().sub_(log_sum[:, None]).exp_()
            column, inside = _locate(targets, part)
            grad_logits = softmax.scatter_add_(1, column, -inside.float()).mul_(grad[:, None]).to(hidden.dtype)
            if grad_hidden is not None:
                grad_hidden += grad_logits @ weight[part]
            if grad_weight is not None:
                torch.mm(grad_logits.T, hidden, out=grad_weight[part])
            elif ctx.sink is not None:
                ctx.sink[part].addmm_(grad_logits.T, hidden)
        if grad_weight is not None:
            grad_weight[ctx.rows :] = 0
        return None if grad_hidden is None else grad_hidden.to(hidden.dtype), grad_weight, None, None, None, None
