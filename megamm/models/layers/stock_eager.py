"""Gives a decoder layer's RMS norms and RoPE the kernels in kernels/eager/, where those compute what they do.

Models copy these two from each other under the same names, with and without changes. So each is tried on numbers.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from megamm.compat.own_globals import globals_of, with_globals
from megamm.kernels.eager.norm import rms_norm
from megamm.kernels.eager.rope import rotate

_ROPE = "apply_rotary_pos_emb"
_PLAIN_ROPE = ["q", "k", "cos", "sin", "unsqueeze_dim"]


def replace_plain_norms(layer: nn.Module) -> list[nn.Module]:
    """Returns the norms that now run the kernel."""
    norms = [module for module in layer.modules() if _is_plain_norm(module)]
    for norm in norms:
        norm.forward = functools.partial(_normalize, norm)
    return norms


def forward_with_eager_rope(attention: nn.Module) -> Callable[..., Any]:
    """Returns the stock `forward`, not bound to the module."""
    stock = type(attention).forward
    if _ROPE not in (names := globals_of(stock)):
        return stock
    return with_globals(stock, names | {_ROPE: _eager_rope(names[_ROPE])})


def _is_plain_norm(norm: Any) -> bool:
    has_one_weight = [name for name, _ in norm.named_parameters()] == ["weight"] and norm.weight.ndim == 1
    if not (has_one_weight and hasattr(norm, "variance_epsilon")) or "Gated" in type(norm).__name__:
        return False
    trial, width = copy.copy(norm), len(norm.weight)
    trial._parameters = {"weight": _drawn(width)}
    rows = _drawn(1, 4, width) * norm.variance_epsilon**0.5  # so small that the epsilon matters
    return torch.equal(type(norm).forward(trial, rows), rms_norm(rows, trial.weight, norm.variance_epsilon))


def _normalize(norm: Any, x: torch.Tensor) -> torch.Tensor:
    if x.dtype != norm.weight.dtype:
        return type(norm).forward(norm, x)
    return rms_norm(x, norm.weight, norm.variance_epsilon)


@functools.cache
def _eager_rope(stock: Any) -> Callable[..., Any]:
    """Returns a function that does what `stock` does, which may be `stock` itself."""

    def rope(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, unsqueeze_dim: int = 1) -> Any:
        if cos.shape[-1] != q.shape[-1] or not cos.dtype == q.dtype == k.dtype or cos.requires_grad:
            return stock(q, k, cos, sin, unsqueeze_dim)
        tables = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        return rotate(q, *tables), rotate(k, *tables)

    # Where the `kernels` package is installed, transformers wraps the function in a module.
    if list(inspect.signature(stock.forward if isinstance(stock, nn.Module) else stock).parameters) != _PLAIN_ROPE:
        return stock
    arguments = *_drawn(2, 1, 3, 5, 8).float(), *_drawn(2, 1, 5, 8).float()
    pairs = zip(stock(*arguments), rope(*arguments), strict=True)
    return rope if all(torch.allclose(theirs, ours, atol=1e-5) for theirs, ours in pairs) else stock


def _drawn(*shape: int) -> torch.Tensor:
    """In bf16, so that a trial sees where a norm rounds."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").bfloat16()
