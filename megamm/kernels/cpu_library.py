"""Which library multiplies fp32 matrices fastest on this CPU, and how each is reached."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

_CLEARLY_FASTER = 1.25  # so that noise does not change the choice, and with it the rounding, from run to run
# oneDNN adds all terms in one chain, so its error grows with their number: at 3,072 it is eight times MKL's.
MOST_TERMS = 1024


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


@functools.cache
def mkl_is_held_back() -> bool:
    """Returns whether MKL leaves this CPU's AVX-512 unused, as on all but Intel's, and `fp32_on_onednn` is safe."""
    has_both = torch.backends.mkl.is_available() and has_onednn()
    return has_both and torch.cpu._is_avx512_supported() and not _has_mkl_on_intel() and _keeps_all_bits()


@contextlib.contextmanager
def fp32_on_onednn() -> Iterator[None]:
    """Sends torch's own fp32 matmuls to oneDNN. torch's only switch for that also allows rounding them to bf16.

    oneDNN rounds only on a CPU that has matrix units. So use this only if `mkl_is_held_back`, which tries it.
    """
    onednn: Any = torch.backends.mkldnn  # Its attributes are made at import, so type checkers miss them.
    matmul = onednn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def _keeps_all_bits() -> bool:
    values = torch.full((512, 512), 1 + 2**-23, dtype=torch.float32, device="cpu")  # 1, in any narrower type
    with fp32_on_onednn():
        return torch.equal((values @ torch.eye(512, dtype=torch.float32, device="cpu")).float(), values)


def by_onednn(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Returns `a @ b.T + bias`."""
    first, *others = _in_chains(a, b)
    total = _multiply(*first, bias)
    for left, right in others:
        add_by_onednn(total, left, right)
    return total


def add_by_onednn(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    """Adds `a @ b.T` to `total`."""
    for left, right in _in_chains(a, b):
        if mkl_is_held_back():
            with fp32_on_onednn():
                total.addmm_(left, right.T)
        else:
            total += _multiply(left, right)


def _in_chains(a: torch.Tensor, b: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    count = -(-a.shape[1] // MOST_TERMS)
    return zip(a.chunk(count, 1), b.chunk(count, 1), strict=True)


def _multiply(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if mkl_is_held_back():
        with fp32_on_onednn():
            return F.linear(a, b, bias)
    dense = b if b.T.is_contiguous() else b.contiguous()  # Other strides get its slowest kernel.
    return torch.ops.mkldnn._linear_pointwise(a, dense, bias, "none", [], "")


def fastest_on_cpu() -> str:
    """MKL is ahead on Intel's CPUs, and far behind on others that have AVX-512. The rest time a layer's three products.

    Where the two are close, oneDNN is a tenth ahead in the forward pass and behind in the backward pass.
    """
    if _has_mkl_on_intel():
        return "blas"
    if mkl_is_held_back():
        return "onednn"
    x, weight, grad = torch.ones(512, 768), torch.ones(1024, 768), torch.ones(512, 1024)

    def seconds(multiply: Callable[..., torch.Tensor], *operands: torch.Tensor) -> float:
        start = time.perf_counter()
        multiply(*operands)
        return time.perf_counter() - start

    def best_of_both(*operands: torch.Tensor) -> torch.Tensor:
        return torch.tensor([[seconds(one, *operands) for one in (F.linear, by_onednn)] for _ in range(4)]).amin(0)

    blas, onednn = best_of_both(x, weight)
    if onednn > _CLEARLY_FASTER * blas:
        return "blas"
    blas, onednn = best_of_both(grad, weight.T) + best_of_both(grad.T, x.T)
    return "onednn" if blas > _CLEARLY_FASTER * onednn else "mixed"


def _has_mkl_on_intel() -> bool:
    processors = Path("/proc/cpuinfo")
    return torch.backends.mkl.is_available() and processors.exists() and "GenuineIntel" in processors.read_text()
