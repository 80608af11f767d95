"""A linear layer whose three matmuls are ours to choose, and whose gradient can go straight into Megatron's buffer."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from megamm.kernels.choice import Fp8
from megamm.kernels.fp8 import GRADIENT_TYPES, fp8_product
from megamm.kernels.matmul import add_product, product


def linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, in_place: bool = False, fp8: Fp8 | None = None
) -> torch.Tensor:
    """Computes `F.linear`. With `in_place`, the weight's gradient goes to its `main_grad` and never is a tensor."""
    rows = x.reshape(-1, x.shape[-1])
    return joined_linear(rows, [weight], bias, in_place, fp8).view(*x.shape[:-1], len(weight))


def joined_linear(
    rows: torch.Tensor, weights: Sequence[torch.Tensor], bias: torch.Tensor | None, in_place: bool, fp8: Fp8 | None
) -> torch.Tensor:
    """Returns `rows @ cat(weights).T + bias`, by one matmul. Either all of the weights train or none does.

    Weights that follow each other in memory are read where they lie. Others are copied together for each pass.
    """
    if fp8 is None and not torch.is_grad_enabled():  # In generation, the two functions cost more than a small matmul.
        return product(rows, one_matrix(weights), bias)
    kept = Keep.apply(rows, *weights)
    return _Linear.apply(kept, bias, kept.grad_fn, rows.requires_grad, in_place, fp8, *weights)


def _as_one(matrices: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """Returns a view of all their rows, if each starts where the one before it ends."""
    first = matrices[0]
    if len(matrices) == 1:
        return first
    for before, after in itertools.pairwise(matrices):
        follows = after.storage_offset() == before.storage_offset() + before.numel()
        if not (follows and after.untyped_storage().data_ptr() == before.untyped_storage().data_ptr()):
            return None
    return first.detach().as_strided((sum(map(len, matrices)), first.shape[1]), first.stride())


def one_matrix(weights: Sequence[torch.Tensor]) -> torch.Tensor:
    view = _as_one(weights)
    return torch.cat(list(weights)) if view is None else view


class Keep(torch.autograd.Function):
    """Saves the operands before the matmul runs. Recomputation ends with the last saved tensor, and so skips it."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, *weights)
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return grad, *(None for _ in ctx.needs_input_grad[1:])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, bias: Any, keeper: Any, passes_back: bool, in_place: bool, fp8: Any, *weights: Any
    ) -> torch.Tensor:
        ctx.keeper, ctx.passes_back, ctx.fp8 = keeper, passes_back, fp8
        ctx.widths = [len(weight) for weight in weights]
        ctx.owners = weights if in_place else None
        if fp8 is None:
            return product(rows, one_matrix(weights), bias)
        output = fp8_product(rows, one_matrix(weights)).contiguous().detach()  # No view, so that callers may add to it.
        return output if bias is None else output.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved: Any = ctx.keeper.saved_tensors if ctx.keeper else [None]  # With no keeper, only the bias trains.
        rows, *weights = saved
        of_weights = weight_gradients(grad, rows, ctx.widths, ctx.owners, ctx.fp8)
        of_rows = gradient_times(grad, one_matrix(weights).T, ctx.fp8) if ctx.passes_back else None
        of_bias = grad.sum(0) if ctx.needs_input_grad[1] else None
        return of_rows, of_bias, None, None, None, None, *of_weights


def weight_gradients(
    grad: torch.Tensor, rows: torch.Tensor | None, widths: list[int], owners: Sequence[Any] | None, fp8: Fp8 | None
) -> Sequence[torch.Tensor | None]:
    """Returns those of joined weights, which are frozen if there are no `rows`. `owners` take them in `main_grad`."""
    if rows is None:
        return [None] * len(widths)
    if owners is None:
        return gradient_times(grad.T, rows.T, fp8).split(widths)
    return _add_to_main_grads(owners, grad, rows, fp8)


def gradient_times(grad: torch.Tensor, other: torch.Tensor, fp8: Fp8 | None) -> torch.Tensor:
    """Returns `grad @ other.T`."""
    return fp8_product(grad, other, GRADIENT_TYPES[fp8.format]) if fp8 else product(grad, other)


def _add_to_main_grads(
    weights: Sequence[Any], grad: torch.Tensor, rows: torch.Tensor, fp8: Fp8 | None
) -> list[torch.Tensor]:
    """Returns tensors without values. Megatron's hook needs one to start a bucket's reduction, and does not read it."""
    totals = [weight.main_grad for weight in weights]
    if (together := _as_one(totals)) is not None:
        totals = [together]
    widths = [len(total) for total in totals]
    if fp8:
        for total, part in zip(totals, gradient_times(grad.T, rows.T, fp8).split(widths), strict=True):
            total.add_(part)
    else:
        for total, part in zip(totals, grad.split(widths, 1), strict=True):
            add_product(total, part.T, rows.T)
    for weight in weights:
        weight.grad_added_to_main_grad = True
    return [torch.empty_like(weight) for weight in weights]
