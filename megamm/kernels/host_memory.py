"""Keeps glibc's heap from costing a run its memory or its time. Other C libraries are left alone."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


def trim_heap_between(layers: Sequence[nn.Module]) -> None:
    """Frees the holes that eager kernels leave between saved activations. Kept by glibc, they double the footprint."""
    if (libc := _glibc()) is None:
        return

    def after_layer(*_: Any) -> None:
        if torch.is_grad_enabled():
            libc.malloc_trim(0)

    for layer in layers[7::8]:  # seldom, as the pages must be faulted in again
        layer.register_forward_hook(after_layer)


def keep_tensors_off_heap() -> None:
    """Maps large tensors apart, while weights and Adam's state are made. In the heap they would pin useless holes."""
    if libc := _glibc():
        libc.mallopt(_MMAP_THRESHOLD, 2**17)


def reuse_freed_pages(most: int = 2**31 - 1) -> None:
    """Keeps up to `most` bytes. glibc would map each large tensor anew, and fault in every page of it."""
    if libc := _glibc():
        libc.mallopt(_TRIM_THRESHOLD, most)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)  # the most that it takes


def _glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None)
    return libc if hasattr(libc, "malloc_trim") else None
