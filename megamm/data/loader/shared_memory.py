"""Carries a worker's result to the trainer with all its tensors in one block of memory.

Left to torch, each tensor would get a shared file of its own, which costs a connection and stays open.
"""

import io
import itertools
import os
import pickle
from typing import Any

import numpy as np
import torch

_ALIGNMENT = 64
_PIPED_BYTES = 2**20  # A smaller block goes through the pipe.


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
    """On Linux a large block is an anonymous file. torch's own would be in /dev/shm, which has 64 MB in a container."""
    if size >= _PIPED_BYTES and hasattr(os, "memfd_create"):
        with os.fdopen(os.memfd_create("megamm-result"), "wb") as file:
            for place, part in parts:  # Through a mapping, each page would first fault and be zeroed.
                file.seek(place.start)
                file.write(part.data)
            file.truncate(size)
            # torch keeps a duplicate of the descriptor open.
            return _as_tensor(torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), size))  # type: ignore[attr-defined]
    block = np.zeros(size, np.uint8) if size < _PIPED_BYTES else _as_tensor(torch.UntypedStorage._new_shared(size))
    for place, part in parts:
        np.asarray(block)[place] = part
    return block


def _as_tensor(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def _tensor_as_buffer(tensor: torch.Tensor) -> tuple[Any, ...]:
    flat = tensor.contiguous().as_strided([tensor.numel()], [1])
    return _tensor_from_buffer, (pickle.PickleBuffer(flat.view(torch.uint8).numpy()), tensor.dtype, tensor.shape)


def _tensor_from_buffer(buffer: Any, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=dtype).view(shape) if shape.numel() else torch.empty(shape, dtype=dtype)


def _unpack(skeleton: bytes, block: Any, places: list[slice]) -> Any:
    memory = np.asarray(block)
    return pickle.loads(skeleton, buffers=[memory[place] for place in places])
