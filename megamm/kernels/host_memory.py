"""Keeps the host's allocators from costing a run its memory or its time. Only glibc's heap has settings to change."""

import ctypes
import os

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_ONEDNN_KERNELS = 256


def keep_tensors_off_heap() -> None:
    """Maps large tensors apart, while weights and Adam's state are made. In the heap they would pin useless holes."""
    if libc := _glibc():
        libc.mallopt(_MMAP_THRESHOLD, 2**17)


def reuse_freed_pages(most: int = 2**31 - 1) -> None:
    """Keeps up to `most` bytes. glibc would map each large tensor anew, and fault in every page of it."""
    if libc := _glibc():
        libc.mallopt(_TRIM_THRESHOLD, most)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)  # the most that it takes


def keep_fewer_onednn_kernels() -> None:
    """Call it before the first matmul. oneDNN and torch would keep 1,024 shapes' kernels, at half a MiB each."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_ONEDNN_KERNELS))


def _glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None)
    return libc if hasattr(libc, "malloc_trim") else None
