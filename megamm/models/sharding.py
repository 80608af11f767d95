"""Shards a stage under FSDP, layer by layer, and says in which order its layers run."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from transformers.modeling_layers import GradientCheckpointingLayer

from megamm.config.parallel import ShardingFlags
from megamm.models.stage import Stage
from megamm.parallel.fsdp.meshes import mesh_of
from megamm.parallel.fsdp.units import Units, precision


def shard_stage(
    stage: Stage,
    flags: ShardingFlags,
    device: torch.device,
    own_layers: Sequence[nn.Module] | None = None,
    in_fp32: Collection[nn.Parameter] = (),
) -> None:
    """Shards each transformer layer as one unit. What remains, the embedding and the head included, is another.

    A model that trains through its own `forward` names its layers. Ranks may then differ in which parameters they use.
    """
    groups, layout = stage.pg_collection, stage.layout
    towers, decoder = _stacks(stage) if own_layers is None else ([], list(own_layers))
    experts = [stage.hf.get_parameter(name) for name in stage.expert_parameters]
    expert_mesh = mesh_of(groups.expt_dp, layout.expert_replicas, device) if experts else None
    mesh = mesh_of(groups.dp_cp, layout.fsdp_replicas, device)
    units = Units(mesh, experts, expert_mesh, precision(stage.config.params_dtype, in_fp32))
    for layer in reversed([*itertools.chain(*towers), *decoder]):
        units.shard(layer, flags.reshard_after_forward)
    units.shard(stage, reshard_after_forward=False)  # The backward pass starts at the head.
    register_fsdp_forward_method(stage, "predict")
    units.adopt_experts(stage)
    _prefetch(units, stage, towers, decoder)
    if own_layers is not None:
        assert isinstance(stage, FSDPModule)
        stage.set_reduce_scatter_unused_params(True, recurse=True)


def _stacks(stage: Stage) -> tuple[list[list[nn.Module]], list[nn.Module]]:
    """Returns the layers of each tower, and those of the decoder followed by any that the objective has added."""
    towers, decoder = defaultdict(list), list[nn.Module]()
    for name, module in stage.hf.named_modules():
        if not isinstance(module, GradientCheckpointingLayer):
            continue
        if stage.architecture.family.component_of(name) == "language":
            decoder.append(module)
        else:
            towers[name.rpartition(".")[0]].append(module)
    return list(towers.values()), decoder


def _prefetch(units: Units, stage: Stage, towers: list[list[nn.Module]], decoder: list[nn.Module]) -> None:
    """Chains the layers. The chain does not depend on a rank's media, so all ranks start the same gathers."""
    for tower in towers:
        for place, layer in enumerate(tower):
            units.prefetch(layer, forward=[*tower, *decoder][place + 1 : place + 2], backward=tower[:place][-1:])
    trained_ends = [tower[-1] for tower in towers if any(x.requires_grad for x in tower[-1].parameters())]
    for place, layer in enumerate(decoder):
        units.prefetch(layer, forward=decoder[place + 1 : place + 2], backward=decoder[:place][-1:] or trained_ends)
    units.prefetch(stage, forward=[], backward=decoder[-1:])
