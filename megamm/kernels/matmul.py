"""`a @ b.T`, by the library that does it fastest here."""

import functools
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F

from megamm.kernels.choice import active

_CLEARLY_FASTER = 1.25  # so that noise does not change the choice, and with it the rounding, from run to run
# oneDNN adds all terms in one chain, so its error grows with their number: at 3,072 it is eight times MKL's.
_MOST_TERMS = 1024


def product(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Returns [m, n], from [m, k] and [n, k]."""
    library = active().cpu_matmul
    onednn = library == "onednn" or (library == "mixed" and _needs_no_copy(a, b))
    return _by_onednn(a, b, bias) if onednn and a.numel() and b.numel() else F.linear(a, b, bias)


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
    if total.dtype == a.dtype and active().cpu_matmul != "onednn":
        total.addmm_(a, b.T)
    elif a.is_cuda and _adds_in_fp32(a.device):
        torch.addmm(total, a, b.T, out_dtype=total.dtype, out=total)
    else:
        total.add_(product(a, b))


def _needs_no_copy(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.is_contiguous() and b.is_contiguous() and a.shape[1] <= _MOST_TERMS


def _by_onednn(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    def multiply(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        dense = right if right.T.is_contiguous() else right.contiguous()  # Other strides get its slowest kernel.
        return torch.ops.mkldnn._linear_pointwise(left, dense, bias, "none", [], "")

    count = -(-a.shape[1] // _MOST_TERMS)
    first, *others = zip(a.chunk(count, 1), b.chunk(count, 1), strict=True)
    total = multiply(*first, bias)
    for operands in others:
        total += multiply(*operands)
    return total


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


def fastest_on_cpu() -> str:
    """Times a linear layer's three products. MKL is ahead on Intel's CPUs, and leaves AVX-512 unused on others.

    Where the two are close on those, oneDNN is a tenth ahead in the forward pass and behind in the backward pass.
    """
    if _has_mkl_on_intel():
        return "blas"
    x, weight, grad = torch.ones(512, 768), torch.ones(1024, 768), torch.ones(512, 1024)

    def seconds(multiply: Callable[..., torch.Tensor], *operands: torch.Tensor) -> float:
        start = time.perf_counter()
        multiply(*operands)
        return time.perf_counter() - start

    def best_of_both(*operands: torch.Tensor) -> torch.Tensor:
        return torch.tensor([[seconds(one, *operands) for one in (F.linear, _by_onednn)] for _ in range(4)]).amin(0)

    blas, onednn = best_of_both(x, weight)
    if onednn > _CLEARLY_FASTER * blas:
        return "blas"
    blas, onednn = best_of_both(grad, weight.T) + best_of_both(grad.T, x.T)
    return "onednn" if blas > _CLEARLY_FASTER * onednn else "mixed"


def _has_mkl_on_intel() -> bool:
    processors = Path("/proc/cpuinfo")
    return torch.backends.mkl.is_available() and processors.exists() and "GenuineIntel" in processors.read_text()
