"""Compiles the stock model's own RMS norms and RoPE. torch's LayerNorm is one kernel already."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from megamm.kernels.choice import active
from megamm.kernels.fusion import fused

_ROPE = re.compile(r"apply_\w*rotary_pos_emb\w*")
_ROWS = slice(0, -1)  # A norm's callers differ in where the tokens stand, so only its width is a constant.


def fuse_norms_and_rope(root: nn.Module, fixed_shapes: bool) -> None:
    if not active().compiled:
        return
    for module in root.modules():
        kind = type(module)
        if "RMSNorm" in kind.__name__:
            is_gated = "Gated" in kind.__name__  # Linear attention's, whose number of rows is never fixed.
            rows = _ROWS if is_gated or not fixed_shapes else None
            vars(module)["forward"] = functools.partial(fused(None, rows, rows)(kind.forward), module)
        elif kind.__name__.endswith("Attention"):
            _fuse_rope(kind.__module__)


def _fuse_rope(modeling: str) -> None:
    """Attention finds the function by its name in the model's file. A tower may share it, so no shape is fixed."""
    names = vars(sys.modules[modeling])
    for name in filter(_ROPE.fullmatch, list(names)):
        if not hasattr(names[name], "is_fused"):
            names[name] = fused(*_token_dimensions(name, names[name]))(names[name])
            vars(names[name])["is_fused"] = True


def _token_dimensions(name: str, rope: Callable[..., Any]) -> list[int]:
    """Tables are [..., tokens, dim], and so are a decoder's heads. A tower's are [..., tokens, heads, dim]."""
    of_heads = -3 if name.endswith("_vision") else -2
    return [-2 if given in ("cos", "sin", "freqs") else of_heads for given in inspect.signature(rope).parameters]
