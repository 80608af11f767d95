"""`silu(gate) * up`, on the two halves of one projection."""

from typing import Any

import torch
import torch.nn.functional as F


def silu_gate(projected: torch.Tensor, gate_is_first: bool) -> torch.Tensor:
    return _SiluGate.apply(projected, gate_is_first)


class _SiluGate(torch.autograd.Function):
    """Writes both halves of the gradient where they belong. Autograd would make five tensors on the way."""

    @staticmethod
    def forward(ctx: Any, projected: torch.Tensor, gate_is_first: bool) -> torch.Tensor:
        ctx.save_for_backward(projected)
        ctx.gate_is_first = gate_is_first
        gates, values = _halves(projected, gate_is_first)
        return F.silu(gates).mul_(values)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        (projected,) = ctx.saved_tensors
        to_projected = torch.empty_like(projected)
        gates, values = _halves(projected, ctx.gate_is_first)
        to_gates, to_values = _halves(to_projected, ctx.gate_is_first)
        torch.ops.aten.silu.out(gates, out=to_values).mul_(grad)
        torch.ops.aten.silu_backward.grad_input(torch.mul(grad, values, out=to_gates), gates, grad_input=to_gates)
        return to_projected, None


def _halves(projected: torch.Tensor, gate_is_first: bool) -> tuple[torch.Tensor, torch.Tensor]:
    first, second = projected.chunk(2, -1)
    return (first, second) if gate_is_first else (second, first)
