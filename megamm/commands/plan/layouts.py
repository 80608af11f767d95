"""The layouts to choose from: the user's flags, and each way of setting the layout flags that they leave open."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from megamm.config import Config
from megamm.config.parallel import PipelineFlags, RecomputeFlags
from megamm.config.section import flag_for
from megamm.errors import UserError
from megamm.families.skeleton import DecoderSizes
from megamm.flags.rules import check_flags
from megamm.models.architecture import Architecture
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
    "tower_placement",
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
        self.trades_heads = config.parallel.cp_comm_type == "a2a"
        self.recomputes = config.recompute.is_full
        self.recomputes_attention = "core_attn" in config.recompute.selected

    def optimizer_shards(self, of_experts: bool) -> int:
        """Returns how many ranks share one copy of a parameter's state, without FSDP."""
        sharding = self.config.sharding
        if not sharding.distributed_optimizer:
            return 1
        return self.ranks_a_stage // (self.ep if of_experts else self.tp) // sharding.replicas

    def chunks_of(self, rank: int) -> range:
        return range(rank, len(self.stages), self.pp)

    def layers_of(self, chunk: int, depth: int) -> range:
        return layers_of_chunk(self.stages, chunk, depth)

    @property
    def is_laid_out(self) -> bool:
        """Says whether any flag of a layout is given."""
        return _gives(self.config, *_LAYOUT)

    @property
    def flag_values(self) -> dict[str, Any]:
        """Returns the flags that give this layout. A batch size among them would replace a schedule of sizes."""
        names = [name for name in map(flag_for, _LAYOUT) if name in self.config.given]
        if not self.config.steps.batch_size_schedule:
            names.append("--global-batch-size")
        return {name: self.config.value_of(name) for name in names}

    @property
    def flags(self) -> list[str]:
        """Returns those as a command line."""
        words: list[Any] = []
        for name, value in self.flag_values.items():
            words.append(name)
            if value is not True:
                words += value if isinstance(value, tuple) else [value]
        return list(map(str, words))


def candidates(config: Config, sizes: DecoderSizes, gpus_per_node: int) -> Iterator[Candidate]:
    for shape in _shapes(config, sizes, gpus_per_node):
        shaped = changed(config, **shape)
        for choices in itertools.product(_shardings(shaped, sizes), _interleavings(shaped), _recomputations(config)):
            yield from _if_accepted(shaped, choices, sizes)


def variants(layout: Candidate, model: Architecture, sizes: DecoderSizes, in_towers: float) -> Iterator[Candidate]:
    """Yields the layout with each type of context parallelism and each placement of the towers.

    `in_towers` is how many layers cost as much as the towers.
    """
    config = layout.config
    for choices in itertools.product(_context_types(config, model), _placements(layout, model, in_towers)):
        yield from _if_accepted(config, choices, sizes)


def changed(config: Config, **settings: Any) -> Config:
    """Returns the configuration as if the command line had these settings too."""
    return replace(config.with_values(**settings), given=config.given.union(map(flag_for, settings)))


def _if_accepted(config: Config, choices: Iterable[Settings], sizes: DecoderSizes) -> Iterator[Candidate]:
    trial = changed(config, **{name: value for choice in choices for name, value in choice.items()})
    try:
        stages = place_layers(trial, sizes)
        check_flags(replace(trial, refusals=()))
    except UserError:
        return
    yield Candidate(trial, stages)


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
    if config.optimizer.has_adam:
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


def _context_types(config: Config, model: Architecture) -> list[Settings]:
    if config.parallel.cp == 1 or model.family.own_forward or _gives(config, "cp_comm_type"):
        return [{}]
    kinds = ["all_gather", "a2a"] if config.kernels.attention == "fused" else ["all_gather", "a2a", "p2p"]
    return [{"cp_comm_type": (kind,)} for kind in kinds]


def _placements(layout: Candidate, model: Architecture, in_towers: float) -> list[Settings]:
    """Returns the places for the towers. A first stage that has them is also tried with as much less of the layers."""
    config, family, placements = layout.config, model.family, list[Settings]()
    if layout.pp == 1 or not family.takes_media or config.towers.asks_for_all_stages:
        return [{}]
    if not (family.own_forward or family.inferred or config.towers.placement):
        placements.append({"tower_placement": "all-stages"})
    placements.append(on_first := {} if family.own_forward else {"tower_placement": "first-stage"})
    if all(value == flag.default for flag, value in config.pipeline.settings() if flag.field != "chunks_a_rank"):
        share = (sum(layout.stages) + in_towers) / layout.pp - in_towers
        lighter = {max(layout.chunks_a_rank, rounded(share)) for rounded in (math.floor, math.ceil)}
        fewer = sorted(count for count in lighter if count < sum(layout.stages[:: layout.pp]))
        placements += [on_first | {"decoder_first_pipeline_num_layers": count} for count in fewer]
    return placements


def _gives(config: Config, *names: str) -> bool:
    return not config.given.isdisjoint(map(flag_for, names))
