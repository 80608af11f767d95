"""The layouts to choose from: the user's flags, and each way of setting the layout flags that they leave open."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megamm.config import Config
from megamm.config.parallel import PipelineFlags, RecomputeFlags
from megamm.config.section import flag_for
from megamm.errors import UserError
from megamm.families.skeleton import DecoderSizes
from megamm.flags.rules import check_flags
from megamm.training.setup.layout_rules import layers_of_chunk, place_layers

_FEWEST_TOKENS = 1024  # on a context-parallel rank, if the planner chooses their number
_SIZES = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
_SHARDING = ("use_distributed_optimizer", "use_torch_fsdp2")
_OVERLAP = ("overlap_grad_reduce", "overlap_param_gather")
_RECOMPUTATION = [flag.dest for flag in RecomputeFlags.FLAGS.values()]
_STAGES = [flag.dest for flag in PipelineFlags.FLAGS.values()]
_LAYOUT = (
    *_SIZES,
    "expert_model_parallel_size",
    "sequence_parallel",
    "cp_comm_type",
    *_STAGES,
    *_SHARDING,
    "num_distributed_optimizer_instances",
    "expert_num_distributed_optimizer_instances",
    *_OVERLAP,
    *_RECOMPUTATION,
)

Settings = dict[str, Any]


class Candidate:
    """A layout that megamm accepts. `stages` are the layers of each chunk, in the order in which they run."""

    def __init__(self, config: Config, stages: list[int]) -> None:
        self.config, self.stages = config, stages
        self.tp, self.pp, self.cp = config.parallel.tp, config.parallel.pp, config.parallel.cp
        self.ep, self.dp = config.parallel.ep, config.dp
        self.token_parts = self.cp * (self.tp if config.parallel.sequence_parallel else 1)  # of states between layers
        self.micro_batches = config.global_batch_size // (config.steps.micro_batch_size * self.dp)
        self.chunks_a_rank, self.ranks_a_stage = len(stages) // self.pp, config.world_size // self.pp
        self.fsdp_shards = self.dp * self.cp // config.sharding.replicas
        self.expert_shards = self.ranks_a_stage // self.ep // config.sharding.expert_replicas
        self.value_bytes, self.gradient_bytes = 2 if config.bf16 else 4, 2 if config.sharding.reduce_in_bf16 else 4
        self.recomputes = config.recompute.is_full
        self.recomputes_attention = "core_attn" in config.recompute.selected

    def chunks_of(self, rank: int) -> range:
        return range(rank, len(self.stages), self.pp)

    def layers_of(self, chunk: int, depth: int) -> range:
        return layers_of_chunk(self.stages, chunk, depth)

    def recomputed(self, layers: range) -> list[Any]:
        """Returns the runs of these layers that keep only their input."""
        return self.config.recompute.runs(layers)

    @property
    def flags(self) -> list[str]:
        """Returns the command line that gives this layout."""
        words: list[Any] = []
        for name in map(flag_for, (*_LAYOUT, "global_batch_size")):
            if name not in self.config.given and name != "--global-batch-size":
                continue
            words.append(name)
            if (value := self.config.value_of(name)) is not True:
                words += value if isinstance(value, tuple) else [value]
        return list(map(str, words))


def candidates(config: Config, sizes: DecoderSizes, gpus_per_node: int) -> Iterator[Candidate]:
    for shape in _shapes(config, sizes, gpus_per_node):
        shaped = changed(config, **shape)
        for choices in itertools.product(_shardings(shaped, sizes), _interleavings(shaped), _recomputations(config)):
            settings = {name: value for choice in choices for name, value in choice.items()}
            try:
                stages = place_layers(trial := changed(shaped, **settings), sizes)
                check_flags(trial)
            except UserError:
                continue
            yield Candidate(trial, stages)


def changed(config: Config, **settings: Any) -> Config:
    """Returns the configuration as if the command line had these settings too."""
    return replace(config.with_values(**settings), given=config.given.union(map(flag_for, settings)))


def _shapes(config: Config, sizes: DecoderSizes, gpus_per_node: int) -> Iterator[Settings]:
    ranks, tokens = config.world_size, config.data.seq_length * config.steps.micro_batch_size
    limits = dict(zip(_SIZES, (gpus_per_node, sizes.layers, max(1, tokens // _FEWEST_TOKENS)), strict=True))
    limits["expert_model_parallel_size"] = max(1, sizes.experts)
    free = {name: most for name, most in limits.items() if not _gives(config, name)}
    choices = ([size for size in range(1, min(most, ranks) + 1) if ranks % size == 0] for most in free.values())
    for chosen in itertools.product(*choices):
        shape: Settings = {name: size for name, size in zip(free, chosen, strict=True) if size > 1}
        tp, pp, cp = (shape.get(name, config.value_of(flag_for(name))) for name in _SIZES)
        if ranks % math.prod((tp, pp, cp)) == 0:
            yield shape | ({"sequence_parallel": True} if tp > 1 and sizes.splits_sequence else {})


def _shardings(config: Config, sizes: DecoderSizes) -> list[Settings]:
    """Returns the ways to shard the optimizer. Whole copies save no communication, so they are a last resort."""
    pp = config.parallel.pp
    replicas = config.world_size // pp // (1 if sizes.experts else config.parallel.tp)
    if _gives(config, *_SHARDING) or replicas == 1:
        return [{}]
    distributed: Settings = {}
    if config.optimizer.name == "adam":
        distributed = {"use_distributed_optimizer": True}
        # Overlap hides one micro-batch's worth, and only the first stage's buckets are small enough for that.
        if pp == 1 and not sizes.experts and sizes.splits_sequence:
            distributed |= dict.fromkeys(_OVERLAP, True)
    refuses_fsdp = config.towers.cache_gib and "projector" not in config.optimizer.freeze
    return [distributed] if refuses_fsdp else [distributed, {"use_torch_fsdp2": True}]


def _interleavings(config: Config) -> list[Settings]:
    is_open = config.parallel.pp > 1 and not _gives(config, *_STAGES)
    return [{}, {"num_virtual_stages_per_pipeline_rank": 2}] if is_open else [{}]


def _recomputations(config: Config) -> list[Settings]:
    return [{}] if _gives(config, *_RECOMPUTATION) else [{}, {"recompute_granularity": "full"}]


def _gives(config: Config, *names: str) -> bool:
    return not config.given.isdisjoint(map(flag_for, names))
