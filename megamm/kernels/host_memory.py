"""Keeps glibc's heap from costing a run on a CPU its memory or its time."""

import ctypes
from collections.abc import Sequence
from typing import Any

from torch import nn

from megamm.kernels.choice import active

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


def manage_heap(layers: Sequence[nn.Module]) -> None:
    """Eager kernels leave holes between saved activations, which glibc seldom reuses: they double the footprint.

    Compiled ones leave few. There it pays more to keep freed pages, which the next step would fault in again.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        return
    if active().compiled:
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        return

    def after_layer(*_: Any) -> None:
        libc.malloc_trim(0)

    for layer in layers[7::8]:  # seldom, as the pages must be faulted in again
        layer.register_forward_hook(after_layer)
