"""Keeps glibc's heap from costing a run on a CPU its memory."""

import ctypes
from collections.abc import Sequence
from typing import Any

from torch import nn


def return_freed_memory(layers: Sequence[nn.Module]) -> None:
    """glibc seldom reuses the holes between saved activations, which nearly doubles their footprint."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):

        def after_layer(*_: Any) -> None:
            trim(0)

        for layer in layers[7::8]:  # seldom, as the pages must be faulted in again
            layer.register_forward_hook(after_layer)
