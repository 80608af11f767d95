"""`a @ b.T`, by the library that does it fastest here."""

import functools
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from megamm.kernels.choice import active

_CLEARLY_FASTER = 1.25  # so that noise does not change the choice, and with it the rounding, from run to run


def product(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """[m, n], from [m, k] and [n, k]."""
    return _by_onednn(a, b, bias) if active().onednn and a.numel() and b.numel() else F.linear(a, b, bias)


def add_product(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    """Where it can, the matmul itself adds to `total`, also from bf16 into fp32."""
    if total.dtype == a.dtype and not active().onednn:
        total.addmm_(a, b.T)
    elif a.is_cuda and _adds_in_fp32(a.device):
        torch.addmm(total, a, b.T, out_dtype=total.dtype, out=total)
    else:
        total.add_(product(a, b))


def _by_onednn(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(a, b, bias, "none", [], "")


@functools.cache
def _adds_in_fp32(device: torch.device) -> bool:
    total, ones = torch.ones(16, 16, device=device), torch.ones(16, 16, device=device, dtype=torch.bfloat16)
    try:
        torch.addmm(total, ones, ones, out_dtype=total.dtype, out=total)
    except (RuntimeError, TypeError):
        return False
    return bool((total == 17).all())


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_is_faster() -> bool:
    """torch's BLAS leaves AVX-512 unused on some CPUs. This times the three products of a linear layer."""
    x, weight, grad = torch.ones(512, 768), torch.ones(1024, 768), torch.ones(512, 1024)

    def seconds(multiply: Callable[..., torch.Tensor]) -> float:
        start = time.perf_counter()
        for operands in ((x, weight), (grad, weight.T), (grad.T, x.T)):
            multiply(*operands)
        return time.perf_counter() - start

    blas, onednn = map(min, zip(*((seconds(F.linear), seconds(_by_onednn)) for _ in range(4)), strict=True))
    return blas > _CLEARLY_FASTER * onednn
