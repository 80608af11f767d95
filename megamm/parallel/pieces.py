"""One description of what a rank holds of a tensor, whatever cut it. Loading, saving and export all use it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard


@dataclass(frozen=True)
class Cut:
    """Which of the `size` entries along `dim` this rank's parameter holds. What lies between the runs is padding."""

    dim: int
    size: int
    runs: tuple[tuple[int, range], ...]  # (where it starts here, its entries in the whole)


@dataclass(frozen=True)
class Piece:
    """`data` is a view of the local tensor, without padding, and equals `whole[box]`."""

    data: torch.Tensor
    box: tuple[slice, ...]
    whole_shape: tuple[int, ...]


def cut_parameter(
    module: nn.Module, name: str, dim: int, rank: int, widths: Sequence[int], blocks: Sequence[int] = ()
) -> tuple[nn.Parameter, Cut]:
    """Replaces it by this rank's part, without values: `widths[i]` of each of the `blocks` that it is fused from."""
    whole, runs, start = module.get_parameter(name), [], 0
    for index, (width, size) in enumerate(zip(widths, blocks or [whole.shape[dim]], strict=True)):
        first, last = (start + min(edge * width, size) for edge in (rank, rank + 1))
        runs.append((sum(widths[:index]), range(first, last)))
        start += size
    shape = [sum(widths) if axis == dim else size for axis, size in enumerate(whole.shape)]
    part = nn.Parameter(whole.new_empty(shape), requires_grad=whole.requires_grad)
    owner, _, leaf = name.rpartition(".")
    setattr(module.get_submodule(owner), leaf, part)
    return part, Cut(dim, whole.shape[dim], tuple(runs))


def piece_of(tensor: torch.Tensor, cut: Cut | None = None) -> list[Piece]:
    """Returns the pieces of a parameter, or of a tensor laid out like it. A rank that holds only padding has none."""
    data, offsets = tensor.detach(), [0] * tensor.ndim
    if isinstance(data, DTensor):  # FSDP cuts one dimension as torch.chunk does
        mesh, placement = data.device_mesh, data.placements[-1]
        assert isinstance(placement, Shard)
        width = -(-data.shape[placement.dim] // mesh.size(mesh.ndim - 1))
        offsets[placement.dim] = mesh.get_local_rank("shard") * width
        data = data.to_local()
    return _placed(data, offsets, tensor.shape, cut)


def flat_pieces(flat: torch.Tensor, start: int, shape: tuple[int, ...], cut: Cut | None) -> list[Piece]:
    """Returns the pieces of a flat parameter's elements from `start` on, as the distributed optimizer holds them."""
    boxes = _boxes(flat.detach(), start, shape)
    return [piece for data, offsets in boxes for piece in _placed(data, offsets, shape, cut)]


def _boxes(flat: torch.Tensor, start: int, shape: tuple[int, ...]) -> Iterator[tuple[torch.Tensor, list[int]]]:
    """Yields the end of a row, whole rows, and the start of a row; a part of a row is cut in the same way."""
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
    """Returns the pieces of `data`, which lies at `offsets` in this rank's tensor-parallel part, of `shape`."""
    box = [slice(offset, offset + width) for offset, width in zip(offsets, data.shape, strict=True)]
    if cut is None or not data.numel():
        return [Piece(data, tuple(box), tuple(shape))] if data.numel() else []
    whole, here, pieces = (*shape[: cut.dim], cut.size, *shape[cut.dim + 1 :]), box[cut.dim], []
    for at, held in cut.runs:
        start, stop = max(here.start, at), min(here.stop, at + len(held))
        if start < stop:
            box[cut.dim] = slice(held.start + start - at, held.start + stop - at)
            pieces.append(Piece(data.narrow(cut.dim, start - here.start, stop - start), tuple(box), whole))
    return pieces
