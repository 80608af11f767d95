"""Carries a worker's result to the trainer with all its tensors in one block of memory.

Left to torch, each tensor would get a shared file of its own, which costs a connection and stays open.
"""

import ctypes
import io
import itertools
import os
import pickle
import sys
import weakref
from typing import Any

import numpy as np
import torch

_ALIGNMENT = 64
_PIPED_BYTES = 2**20  # A smaller block goes through the pipe.
_KEPT_BLOCKS, _KEPT_BYTES = 32, 2**28  # by a worker, to use again
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC

_kept: list[torch.Tensor] = []
os.register_at_fork(after_in_child=_kept.clear)  # Two processes must never fill the same block.


class SharedResult:
    """Wraps a worker's result, and unpickles as that result."""

    def __init__(self, content: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        skeleton = pickled(content, buffers.append)
        parts = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
        *starts, size = itertools.accumulate((-(-len(x) // _ALIGNMENT) * _ALIGNMENT for x in parts), initial=0)
        places = [slice(start, start + len(part)) for start, part in zip(starts, parts, strict=True)]
        self._arguments = skeleton, _block(size, list(zip(places, parts, strict=True))), places

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._arguments


def pickled(content: Any, take_buffer: Any = None) -> bytes:
    """Pickles tensors as plain buffers, which go to `take_buffer` if that is given."""
    pickler = pickle.Pickler(file := io.BytesIO(), protocol=5, buffer_callback=take_buffer)
    pickler.dispatch_table = {torch.Tensor: _tensor_as_buffer}
    pickler.dump(content)
    return file.getvalue()


def _block(size: int, parts: list[tuple[slice, np.ndarray]]) -> Any:
    """Returns a block that holds the parts. Its last byte is 1 until the trainer has dropped all that is in it."""
    block = np.zeros(size + 1, np.uint8) if size < _PIPED_BYTES else _free_block(size + 1)
    memory = np.asarray(block)
    memory[-1] = 1
    for place, part in parts:
        memory[place] = part
    return block


def _free_block(size: int) -> torch.Tensor:
    """Takes an earlier block where it can. The pages of a new one cost far more than copying into them."""
    if free := [block for block in _kept if len(block) >= size and not block.numpy()[-1]]:
        return min(free, key=len)
    _kept.append(block := _shared(1 << (size - 1).bit_length()))  # Pages that are never written take no memory.
    while len(_kept) > _KEPT_BLOCKS or sum(map(len, _kept)) > _KEPT_BYTES:
        del _kept[0]
    return block


def _shared(size: int) -> torch.Tensor:
    """On Linux the block is an anonymous file. torch's own would be in /dev/shm, which has 64 MB in a container."""
    if sys.platform == "linux":
        with os.fdopen(_anonymous_file(), "wb") as file:
            file.truncate(size)
            # torch keeps a duplicate of the descriptor open.
            storage = torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), size)  # type: ignore[attr-defined]
    else:
        storage = torch.UntypedStorage._new_shared(size)
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def _anonymous_file() -> int:
    """Returns its descriptor. The Python of conda-forge lacks `os.memfd_create`, so this asks the C library."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"megamm-result", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor


def _tensor_as_buffer(tensor: torch.Tensor) -> tuple[Any, ...]:
    flat = tensor.contiguous().as_strided([tensor.numel()], [1])
    return _tensor_from_buffer, (pickle.PickleBuffer(flat.view(torch.uint8).numpy()), tensor.dtype, tensor.shape)


def _tensor_from_buffer(buffer: Any, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=dtype).view(shape) if shape.numel() else torch.empty(shape, dtype=dtype)


def _unpack(skeleton: bytes, block: Any, places: list[slice]) -> Any:
    memory = np.asarray(block)
    if isinstance(block, torch.Tensor):  # Every tensor of the result keeps `memory` alive.
        weakref.finalize(memory, _release, block, os.getpid())
    return pickle.loads(skeleton, buffers=[memory[place] for place in places])


def _release(block: torch.Tensor, reader: int) -> None:
    if os.getpid() == reader:  # A process that was forked from it has only dropped its own copy of the references.
        block.numpy()[-1] = 0
