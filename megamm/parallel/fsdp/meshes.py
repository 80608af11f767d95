"""Over which ranks, and along which of its dimensions, FSDP shards a parameter."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


def mesh_of(group: dist.ProcessGroup, replicas: int, device: torch.device) -> DeviceMesh:
    """Returns the ranks of one of Megatron's groups as that many replicas. Every rank must call it."""
    # A mesh needs real devices. When `megamm plan` builds on the meta device, the shards stay there.
    device_type = "cpu" if device.type == "meta" else device.type
    if replicas == 1:
        return DeviceMesh.from_group(group, device_type, mesh_dim_names=("shard",))
    ranks = torch.tensor(dist.get_process_group_ranks(group)).view(replicas, -1)
    # Megatron splits its own group into instances only for the distributed optimizer.
    grids: list[list[list[int]]] = [[]] * dist.get_world_size()
    dist.all_gather_object(grids, ranks.tolist())
    rows = sorted({tuple(row) for grid in grids for row in grid})
    columns = sorted({column for grid in grids for column in zip(*grid, strict=True)})
    across, within = (dist.new_subgroups_by_enumeration(list(map(list, lines)))[0] for lines in (columns, rows))
    assert isinstance(across, dist.ProcessGroup) and isinstance(within, dist.ProcessGroup)
    return DeviceMesh.from_group([across, within], device_type, mesh=ranks, mesh_dim_names=("replicate", "shard"))


def sharded_dimension(shape: Sequence[int], shards: int) -> int:
    """Returns 0, but for a stack of matrices that would be padded there, as 16 experts would on 32 ranks."""
    return 1 if len(shape) == 3 and shape[0] % shards and not shape[1] % shards else 0
