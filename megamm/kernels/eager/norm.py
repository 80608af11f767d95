"""The RMS norm as Llama has it: in fp32, and rounded before the weight multiplies it."""

from typing import Any

import torch


def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    return _RmsNorm.apply(x, weight, epsilon)


class _RmsNorm(torch.autograd.Function):
    """Keeps only its input, and a number for each row."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        wide = x.float()
        work = wide.square()
        factors = work.mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, factors)
        return torch.mul(wide, factors, out=work).to(x.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        x, weight, factors = ctx.saved_tensors
        width, scales, factors = len(weight), weight.float(), factors.reshape(-1, 1)
        rows, to_rows = x.reshape(-1, width).float(), grad.reshape(-1, width).float()
        work = torch.mul(to_rows, rows).mul_(factors)
        to_weight = work.sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        along_rows = work.mv(scales)[:, None].mul_(factors / -width)
        to_x = torch.mul(to_rows, scales, out=work).addcmul_(rows, along_rows).mul_(factors)
        return to_x.to(x.dtype).view(x.shape), to_weight, None
