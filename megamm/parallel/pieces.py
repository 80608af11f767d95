"""One description of what a rank holds of a tensor, whatever cut it. Loading, export and checks use it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from megamm.parallel.tensor import Cut


@dataclass(frozen=True)
class Piece:
    """`data` is a view of the local tensor, without padding, and equals `whole[box]`."""

    data: torch.Tensor
    box: tuple[slice, ...]
    whole_shape: tuple[int, ...]


def piece_of(tensor: torch.Tensor, cut: Cut | None) -> Piece:
    """Of a parameter, or of a tensor that is laid out like it, such as its gradient."""
    whole, offsets = list(tensor.shape), [0] * tensor.ndim
    if cut is not None:
        whole[cut.dim], offsets[cut.dim] = cut.size, cut.held.start
    data = tensor.detach()
    if isinstance(data, DTensor):  # FSDP cuts dimension 0 as torch.chunk does
        mesh = data.device_mesh
        offsets[0] += mesh.get_local_rank("shard") * -(-len(data) // mesh.size(mesh.ndim - 1))
        data = data.to_local()
    box = tuple(
        slice(min(offset, size), min(offset + width, size))
        for offset, width, size in zip(offsets, data.shape, whole, strict=True)
    )
    return Piece(data[tuple(slice(part.stop - part.start) for part in box)], box, tuple(whole))


def gather_tensors(
    pieces: Mapping[str, Piece], names: Iterable[str], group: dist.ProcessGroup
) -> Iterator[torch.Tensor]:
    """Yields the named tensors on rank 0's CPU, one at a time. The others yield nothing, but must iterate.

    `pieces` are those that this rank alone answers for. `group` is a gloo group of all ranks.
    """
    mine = {name: (p.box, p.whole_shape, p.data.dtype) for name, p in pieces.items() if p.data.numel()}
    everyone: list[dict] | None = [{}] * group.size() if group.rank() == 0 else None
    dist.gather_object(mine, everyone, dst=0, group=group)
    for name in names:
        if everyone is not None:
            yield _receive(name, pieces, everyone, group)
        elif name in mine:
            dist.send(pieces[name].data.cpu().contiguous(), dst=0, group=group)


def _receive(
    name: str, pieces: Mapping[str, Piece], everyone: Sequence[dict], group: dist.ProcessGroup
) -> torch.Tensor:
    holders = [(rank, *held[name]) for rank, held in enumerate(everyone) if name in held]
    whole = torch.empty(holders[0][2], dtype=holders[0][3])
    assert sum(whole[box].numel() for _, box, _, _ in holders) == whole.numel(), f"{name} is not covered once"
    for rank, box, _, _ in holders:
        part = pieces[name].data if rank == 0 else torch.empty(whole[box].shape, dtype=whole.dtype)
        if rank != 0:
            dist.recv(part, src=rank, group=group)
        whole[box] = part
    return whole
