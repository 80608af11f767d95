"""Builds the stages and their `Engine` without `pretrain()`, for the commands that only generate."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megamm.checkpoint.weights.on_top import RunWeights
from megamm.checkpoint.weights.start import Start
from megamm.compat.cpu_device import run_megatron_on_cpu
from megamm.config import Config
from megamm.data.setup import DataSetup
from megamm.families.conventions import steady_length
from megamm.hf.source import HFSource
from megamm.kernels.choice import active, use_kernels
from megamm.models.architecture import Architecture
from megamm.objectives.causal_lm import causal_lm
from megamm.objectives.objective import Setup
from megamm.parallel.agreement import gather_objects
from megamm.parallel.layout import Axis, Layout
from megamm.parallel.transfer import fill
from megamm.replies.engine import Engine
from megamm.replies.greedy import setting_not_applied
from megamm.training.kernels.setup import set_up_kernels
from megamm.training.setup.layout_rules import place_layers
from megamm.training.setup.stage_builder import layout_of, stage_for

from megatron.core import ModelParallelConfig, parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection

_TOKENS_A_PASS = 4096  # of new prompts. A longer one has a pass of its own.
_TIMEOUT_MINUTES = 180  # One rank may be much slower to read its weights.


class Ranks(NamedTuple):
    device: torch.device
    groups: Any  # Megatron's
    layout: Layout
    replica: dist.ProcessGroup  # a gloo group of the ranks that take the same prompts
    in_step: dist.ProcessGroup  # and one of those that must run their passes together


def why_not_in_layout(source: HFSource, seq_length: int | None, max_new_tokens: int) -> str | None:
    """Says why the engine would not give the replies of transformers' `generate`, if it would not."""
    if source.family.own_forward:
        return f"{source.name} runs through its own `forward`"
    if name := setting_not_applied(source):
        return f"the generation config of {source.name} sets `{name}`"
    if (limit := steady_length(source.config)) and (seq_length or limit) + max_new_tokens > limit:
        return (
            f"{source.name} changes its positions beyond {limit} tokens, and no --seq-length keeps replies within that"
        )
    return None


def ranks_in_layout(config: Config, device: torch.device, group: dist.ProcessGroup) -> Ranks:
    """Makes Megatron's process groups. `group` is a gloo group of all ranks, and every rank must call it."""
    parallel = config.parallel
    if parallel.tp * parallel.pp * parallel.ep == 1:
        return each_rank_alone(config, device)
    if device.type == "cpu":
        run_megatron_on_cpu()
    parallel_state.initialize_model_parallel(
        parallel.tp,
        parallel.pp,
        expert_model_parallel_size=parallel.ep,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=_TIMEOUT_MINUTES,
        create_gloo_process_groups=False,
    )
    layout = layout_of(config, groups := ProcessGroupCollection.use_mpu_process_groups())
    numbers = gather_objects(layout.dp.rank, group)
    members = [[rank for rank, number in enumerate(numbers) if number == one] for one in range(layout.dp.size)]
    replica, _ = dist.new_subgroups_by_enumeration(members, timedelta(minutes=_TIMEOUT_MINUTES), "gloo")
    assert isinstance(replica, dist.ProcessGroup)
    return Ranks(device, groups, layout, replica, group if parallel.ep > 1 else replica)


def each_rank_alone(config: Config, device: torch.device) -> Ranks:
    """Returns the groups of a rank that holds the whole model. It waits for no other."""
    alone = dist.new_group([dist.get_rank()], backend="gloo", use_local_synchronization=True)
    assert isinstance(alone, dist.ProcessGroup)
    groups = ProcessGroupCollection(**dict.fromkeys(("tp", "cp", "pp", "dp", "ep", "tp_cp", "dp_cp", "expt_dp"), alone))
    layout = replace(layout_of(config, groups), dp=Axis(dist.get_rank(), dist.get_world_size()))
    return Ranks(device, groups, layout, alone, alone)


@contextlib.contextmanager
def engine_for(
    config: Config, source: HFSource, architecture: Architecture, weights: RunWeights, setup: DataSetup, ranks: Ranks
) -> Iterator[Engine]:
    """Chooses the kernels, and builds and loads this rank's stage. The ranks that are `in_step` must all call it."""
    setup, kernels = replace(setup, seq_length=min(setup.seq_length, _TOKENS_A_PASS)), active()
    config = config.with_values(seq_length=setup.seq_length, adam_impl="torch")
    plain = causal_lm(Setup(config, Start(source, None), lambda: setup.encoder.processor))
    objective, stages = replace(plain, architecture=architecture), place_layers(config, architecture.sizes)
    megatron = ModelParallelConfig(params_dtype=setup.dtype)  # A stage reads nothing else of it.
    try:
        set_up_kernels(config, ranks.device, [architecture], ranks.in_step)
        stage = stage_for(config, objective, stages, ranks.layout.pp.rank, ranks.device, ranks.groups, megatron)
        fill(weights.to_load(stage.pieces()), weights.read)
        yield Engine([stage], setup, ranks.device, ranks.in_step)
    finally:
        use_kernels(kernels)
