"""`a @ b.T`, by the library that does it fastest here."""

import functools

import torch
import torch.nn.functional as F

from megamm.kernels.choice import active
from megamm.kernels.cpu_library import MOST_TERMS, add_by_onednn, by_onednn

_WIDENED_AT_ONCE = 2**17  # values for each thread, which then stay in its core's cache


def product(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Returns [m, n], from [m, k] and [n, k]."""
    library = active().cpu_matmul
    onednn = library == "onednn" or (library == "mixed" and _needs_no_copy(a, b))
    return by_onednn(a, b, bias) if onednn and a.numel() and b.numel() else F.linear(a, b, bias)


def write_product(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> None:
    """Writes `product(a, b, bias)` to `out`. Where it can, the matmul itself does so."""
    if active().cpu_matmul != "blas":
        out.copy_(product(a, b, bias))
    elif bias is None:
        torch.mm(a, b.T, out=out)
    else:
        torch.addmm(bias, a, b.T, out=out)


def add_product(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    """Adds `a @ b.T` to `total`. Where it can, the matmul itself does so, also from bf16 into fp32."""
    if total.dtype == a.dtype:
        if active().cpu_matmul == "onednn" and a.numel() and b.numel():
            add_by_onednn(total, a, b)
        else:
            total.addmm_(a, b.T)
    elif a.is_cuda and _adds_in_fp32(a.device):
        torch.addmm(total, a, b.T, out_dtype=total.dtype, out=total)
    elif a.is_cuda or a.is_meta:
        total.add_(product(a, b))
    else:  # A CPU adds another dtype by way of a widened copy.
        rows = max(1, _WIDENED_AT_ONCE * torch.get_num_threads() // total.shape[1])
        for part, addend in zip(total.split(rows), product(a, b).split(rows), strict=True):
            part.add_(addend)


def _needs_no_copy(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.is_contiguous() and b.is_contiguous() and a.shape[1] <= MOST_TERMS


@functools.cache
def _adds_in_fp32(device: torch.device) -> bool:
    total, ones = torch.ones(16, 16, device=device), torch.ones(16, 16, device=device, dtype=torch.bfloat16)
    try:
        torch.addmm(total, ones, ones, out_dtype=total.dtype, out=total)
    except (RuntimeError, TypeError):
        return False
    return bool((total == 17).all())
