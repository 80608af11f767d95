"""A linear layer whose three matmuls are ours to choose, and whose gradient can go straight into Megatron's buffer."""

from typing import Any

import torch

from megamm.kernels.choice import Fp8
from megamm.kernels.fp8 import GRADIENT_TYPES, fp8_product
from megamm.kernels.matmul import add_product, product


def linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, in_place: bool = False, fp8: Fp8 | None = None
) -> torch.Tensor:
    """With `in_place`, the weight's gradient is added to its `main_grad` and never exists as a tensor."""
    rows = x.reshape(-1, x.shape[-1])
    kept = _Keep.apply(rows, weight)
    output = _Linear.apply(kept, weight, bias, kept.grad_fn, rows.requires_grad, in_place, fp8)
    return output.view(*x.shape[:-1], len(weight))


class _Keep(torch.autograd.Function):
    """Saves the operands before the matmul runs. Recomputation ends with the last saved tensor, and so skips it."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        return grad, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, weight: Any, bias: Any, keeper: Any, passes_back: bool, in_place: bool, fp8: Any
    ) -> torch.Tensor:
        ctx.keeper, ctx.passes_back, ctx.fp8 = keeper, passes_back, fp8
        ctx.owner = weight if in_place else None
        if fp8 is None:
            return product(rows, weight, bias)
        return fp8_product(rows, weight).contiguous() + (0 if bias is None else bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        def times(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
            return fp8_product(left, right, GRADIENT_TYPES[ctx.fp8.format]) if ctx.fp8 else product(left, right)

        saved: Any = ctx.keeper.saved_tensors if ctx.keeper else (None, None)  # with no keeper, only the bias trains
        rows, weight = saved
        of_weight = None
        if rows is not None and ctx.owner is None:
            of_weight = times(grad.T, rows.T)
        elif rows is not None:
            if ctx.fp8:
                ctx.owner.main_grad.add_(times(grad.T, rows.T))
            else:
                add_product(ctx.owner.main_grad, grad.T, rows.T)
            # Megatron's hook needs a tensor to start the bucket's reduction, and with this mark does not read it.
            ctx.owner.grad_added_to_main_grad, of_weight = True, torch.empty_like(weight)
        of_rows = times(grad, weight.T) if ctx.passes_back else None
        return of_rows, of_weight, grad.sum(0) if ctx.needs_input_grad[2] else None, None, None, None, None
