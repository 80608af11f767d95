"""One description of what a rank holds of a tensor, whatever cut it. Loading, saving and export all use it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class Cut:
    """This rank's parameter begins with `held` of the `size` entries that the whole one has along `dim`."""

    dim: int
    held: range
    size: int


@dataclass(frozen=True)
class Piece:
    """`data` is a view of the local tensor, without padding, and equals `whole[box]`."""

    data: torch.Tensor
    box: tuple[slice, ...]
    whole_shape: tuple[int, ...]


def piece_of(tensor: torch.Tensor, cut: Cut | None = None) -> list[Piece]:
    """Of a parameter, or of a tensor that is laid out like it. None if the rank holds only padding."""
    data, offsets = tensor.detach(), [0] * tensor.ndim
    if isinstance(data, DTensor):  # FSDP cuts dimension 0 as torch.chunk does
        mesh = data.device_mesh
        offsets[0] = mesh.get_local_rank("shard") * -(-len(data) // mesh.size(mesh.ndim - 1))
        data = data.to_local()
    return _placed(data, offsets, tensor.shape, cut)


def flat_pieces(flat: torch.Tensor, start: int, shape: tuple[int, ...], cut: Cut | None) -> list[Piece]:
    """Of a run of a flattened parameter's elements, from `start` on, as the distributed optimizer holds them."""
    boxes = _boxes(flat.detach(), start, shape)
    return [piece for data, offsets in boxes for piece in _placed(data, offsets, shape, cut)]


def _boxes(flat: torch.Tensor, start: int, shape: tuple[int, ...]) -> Iterator[tuple[torch.Tensor, list[int]]]:
    """The end of a row, whole rows, and the start of a row; a part of a row is cut in the same way."""
    if not shape:
        yield flat.view(()), []
        return
    row = math.prod(shape[1:])
    head = min(-start % row, len(flat))
    body = (len(flat) - head) // row * row
    for part in flat.split([head, body, len(flat) - head - body]):
        if len(part) and len(part) % row == 0:
            yield part.view(-1, *shape[1:]), [start // row] + [0] * len(shape[1:])
        elif len(part):
            yield from ((data[None], [start // row, *rest]) for data, rest in _boxes(part, start % row, shape[1:]))
        start += len(part)


def _placed(data: torch.Tensor, offsets: list[int], shape: Sequence[int], cut: Cut | None) -> list[Piece]:
    """`data` lies at `offsets` in this rank's tensor-parallel part, which has `shape`."""
    whole = list(shape)
    if cut is not None:
        whole[cut.dim] = cut.size
        offsets[cut.dim] += cut.held.start
    box = tuple(
        slice(min(offset, size), min(offset + width, size))
        for offset, width, size in zip(offsets, data.shape, whole, strict=True)
    )
    data = data[tuple(slice(part.stop - part.start) for part in box)]
    return [Piece(data, box, tuple(whole))] if data.numel() else []
