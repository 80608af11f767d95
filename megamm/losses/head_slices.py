"""What the losses share: the output head a slice of the vocabulary at a time, forward and backward."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from megamm.kernels.fusion import fused
from megamm.kernels.matmul import add_product
from megamm.losses.head import Head
from megamm.losses.memory import logits_at_once

# The logarithm of no mass. Finite, so that the difference of two is no NaN.
NOTHING = -1e30
_SMALLEST_SLICE = 256
_VECTOR = 16  # logits
_ALL_BUT_WIDTH = slice(0, 2)


def slices(hidden: torch.Tensor, rows: int, shared: int) -> Iterator[slice]:
    """Yields slices of the head's first `rows`. None of them straddles `shared`."""
    at_once = 2**40 if hidden.is_meta else logits_at_once(hidden.device)  # Slices would only slow `megamm plan` down.
    step = max(_SMALLEST_SLICE, at_once // max(len(hidden), 1) // 64 * 64)
    for low, high in ((0, shared), (shared, rows)):
        yield from (slice(start, min(start + step, high)) for start in range(low, high, step))


def log_sum(logits: torch.Tensor) -> torch.Tensor:
    """Returns logsumexp [n] in fp64. A small divergence is a difference of two, which fp32 would round away."""
    return _log_sum(_in_vectors(logits))


def _in_vectors(logits: torch.Tensor) -> torch.Tensor:
    """Returns [n, vectors, width]. A slice's size varies, so only a shape tells a compiler that rows are aligned."""
    aligned = logits.shape[1] % _VECTOR == 0 and logits.stride(0) % _VECTOR == 0
    return logits.unflatten(1, (-1, _VECTOR if aligned else 1))


@fused(_ALL_BUT_WIDTH)
def _log_sum(vectors: torch.Tensor) -> torch.Tensor:
    logits = vectors.flatten(1)
    top = logits.amax(1).float().clamp(min=NOTHING)
    return (top.double() + _exp_of_difference(logits, top[:, None]).sum(1).double().log()).clamp(min=NOTHING)


def _exp_of_difference(logits: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Returns fp32. Given two dtypes to subtract, a CPU would make one more copy."""
    return (logits - offsets if logits.dtype == offsets.dtype else logits.float().sub_(offsets)).exp_()


def of_all_ranks(local: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
    """Returns every rank's tensor, stacked as [ranks, ...]."""
    if group is None or group.size() == 1:
        return local[None]
    parts = [torch.empty_like(local) for _ in range(group.size())]
    dist.all_gather(parts, local.contiguous(), group=group)
    return torch.stack(parts)


class RunningCrossEntropy:
    """Cross-entropy, summed up a slice at a time. `targets` count from this rank's first row."""

    def __init__(self, targets: torch.Tensor) -> None:
        self._targets = targets
        self._target_logit = torch.zeros_like(targets, dtype=torch.float64)
        self._log_sum = torch.full_like(self._target_logit, NOTHING)

    def add(self, logits: torch.Tensor, part: slice) -> None:
        sums = self._log_sum, self._target_logit
        self._log_sum, self._target_logit = _with_slice(_in_vectors(logits), self._targets - part.start, *sums)

    def finish(self, group: dist.ProcessGroup | None) -> torch.Tensor:
        log_sums, target_logits = of_all_ranks(torch.stack([self._log_sum, self._target_logit]), group).unbind(1)
        self._log_sum = log_sums.logsumexp(0)
        return (self._log_sum - target_logits.sum(0)).float()

    def gradient(self, logits: torch.Tensor, part: slice, grad: torch.Tensor) -> torch.Tensor:
        """Returns the gradient of a slice of logits, in their dtype."""
        return _gradient(_in_vectors(logits), self._targets - part.start, self._log_sum.float(), grad.contiguous())


@fused(_ALL_BUT_WIDTH, 0, 0, 0)
def _with_slice(
    vectors: torch.Tensor, targets: torch.Tensor, log_sums: torch.Tensor, target_logits: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the two running sums, after one more slice. `targets` count from its first column."""
    logits = vectors.flatten(1)
    column, inside = _locate(targets, logits)
    return torch.logaddexp(log_sums, _log_sum(vectors)), target_logits + logits.gather(1, column).where(inside, 0)[:, 0]


@fused(_ALL_BUT_WIDTH, 0, 0, 0, tiled=True)
def _gradient(vectors: torch.Tensor, targets: torch.Tensor, log_sums: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """Returns a slice's gradient. A target's own entry is rounded only after 1 is taken from it."""
    logits, total, scale = vectors.flatten(1), log_sums[:, None], grad[:, None]
    column, inside = _locate(targets, logits)
    at_column = ((logits.gather(1, column) - total).exp_() - inside.float()) * scale
    return (
        _exp_of_difference(logits, total).mul_(scale).to(logits.dtype).scatter_(1, column, at_column.to(logits.dtype))
    )


def _locate(targets: torch.Tensor, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the column nearest to the target, and whether it is the target's. Each is [n, 1]."""
    column = targets[:, None].clamp(0, logits.shape[1] - 1)
    return column, column == targets[:, None]


def head_gradients(
    ctx: Any, parts: Iterable[slice], of_logits: Callable[[torch.Tensor, slice], torch.Tensor]
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Returns the gradients of an autograd function's first two inputs, which are the hidden states and the weight.

    `ctx` has saved those two, and holds the `head` and the slices of logits that were `kept`.
    `of_logits(logits, part)` gives the gradient of one slice of logits, which it may overwrite.
    """
    hidden, weight = ctx.saved_tensors[:2]
    head: Head = ctx.head
    grad_hidden = torch.zeros_like(hidden, dtype=torch.float32) if ctx.needs_input_grad[0] else None
    grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] and head.main_grad is None else None

    def of_product(part: slice) -> torch.Tensor:
        logits = ctx.kept.pop(part.start) if part.start in ctx.kept else head.logits(hidden, part)
        if (slope := head.slope(logits)) is None:
            return of_logits(logits, part)
        return of_logits(logits, part) * slope

    for part in parts:
        grad_product = of_product(part).to(hidden.dtype)
        if grad_hidden is not None:
            add_product(grad_hidden, grad_product, weight[part].T)
        if grad_weight is not None:
            torch.mm(grad_product.T, hidden, out=grad_weight[part])
        elif head.main_grad is not None:
            add_product(head.main_grad[part], grad_product.T, hidden.T)
    if grad_weight is not None:
        grad_weight[len(head.rows) :] = 0
    return None if grad_hidden is None else grad_hidden.to(hidden.dtype), grad_weight
