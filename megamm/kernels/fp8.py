"""A matmul in FP8 by torch alone: each operand is scaled by its own largest value."""

import torch
import torch.nn.functional as F

from megamm.kernels.fusion import fused

_ALIGNMENT = 16
GRADIENT_TYPES = {"e4m3": torch.float8_e4m3fn, "hybrid": torch.float8_e5m2}


def fp8_product(a: torch.Tensor, b: torch.Tensor, a_type: torch.dtype = torch.float8_e4m3fn) -> torch.Tensor:
    """`a @ b.T`"""
    (left, left_scale), (right, right_scale) = _quantized(a, a_type), _quantized(b, torch.float8_e4m3fn)
    return torch._scaled_mm(left, right.T, left_scale, right_scale, out_dtype=a.dtype)[: len(a), : len(b)]


@fused(slice(None))
def _quantized(x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    largest = torch.finfo(dtype).max
    scale = x.abs().amax().float().clamp(min=1e-12) / largest
    padded = F.pad(x, (0, -x.shape[1] % _ALIGNMENT, 0, -x.shape[0] % _ALIGNMENT))
    return (padded.float() / scale).clamp(-largest, largest).to(dtype).contiguous(), scale
