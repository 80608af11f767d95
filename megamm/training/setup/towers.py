"""What the tower flags come to for one model: where its towers run, and whether they may be cached."""

import dataclasses

from megamm.config import Config
from megamm.data.towers.media_assignment import TowerOptions
from megamm.data.towers.video_parts import VideoSharing
from megamm.errors import UserError
from megamm.models.architecture import Architecture
from megamm.objectives.objective import Objective
from megamm.training.setup.dropout_rules import has_dropout
from megamm.training.setup.layout_rules import layers_per_chunk


def on_all_stages(config: Config, architecture: Architecture) -> bool:
    """Says whether every pipeline rank runs the towers, and not only the first."""
    flags, family = config.towers, architecture.family
    if config.parallel.pp == 1 or family.own_forward or not family.modalities or flags.placement == "first-stage":
        return False
    # Nothing says that an inferred family's towers run without the embedding, which only the first stage has.
    return flags.asks_for_all_stages or not (family.inferred or _first_stage_has_room(config, architecture))


def _first_stage_has_room(config: Config, architecture: Architecture) -> bool:
    """Says whether flags give it fewer layers than its share. It then has time for the towers, and the others none."""
    if config.pipeline.first_layers is None and config.pipeline.layout is None:
        return False
    layers, pp = architecture.sizes.layers, config.parallel.pp
    return sum(layers_per_chunk(config, layers, pp)[::pp]) < layers // pp


def rows_a_call(config: Config) -> int | None:
    """Returns the most features that a call makes on all stages, unless one item has more. None is no limit."""
    if config.towers.batch == "step":
        return None
    tokens = (config.towers.batch or 1) * config.steps.micro_batch_size * config.data.seq_length
    return tokens // (config.parallel.tp * config.parallel.cp)


def tower_options(config: Config, objective: Objective) -> TowerOptions:
    flags, family = config.towers, objective.architecture.family
    if family.own_forward and flags.asks_for_all_stages:
        raise UserError(
            "--tower-placement all-stages does not apply to a model that trains through its own `forward`: its towers "
            "run inside that, on the first stage. Remove the flag."
        )
    if not family.modalities and (flags.balance or flags.batch or flags.cache_gib):
        raise UserError("this model has no tower. Remove --balance-towers, --tower-batch and --tower-cache-gib.")
    if not family.modalities and flags.asks_for_all_stages:
        raise UserError("this model has no tower. Remove --tower-placement and --tower-memory.")
    options = TowerOptions(flags.are_balanced, flags.micro_batches)
    if on_all_stages(config, objective.architecture):
        options = TowerOptions(flags.are_balanced, None, all_stages=True, rows_a_call=rows_a_call(config))
    if not flags.cache_gib:
        return options
    cached, before_projector = _what_to_cache(config, objective)
    return dataclasses.replace(options, cached=cached, before_projector=before_projector)


def video_sharing(config: Config, towers: TowerOptions) -> VideoSharing:
    replicas = max(1, config.dp) if towers.balanced else 1
    stages = config.parallel.pp if towers.all_stages else 1
    return VideoSharing(config.data.seq_length, config.parallel.tp * config.parallel.cp, replicas * stages)


def _what_to_cache(config: Config, objective: Objective) -> tuple[frozenset[str], bool]:
    """Returns the kinds of media whose tower is frozen, and whether the projector trains."""
    architecture, family = objective.architecture, objective.architecture.family
    training = set(map(family.component_of, architecture.trained(config.optimizer.freeze)))
    towers = {kind: "audio" if kind == "audio" else "vision" for kind in family.modalities}
    frozen = {kind: tower for kind, tower in towers.items() if tower not in training}
    if not frozen:
        remedy = "Keep LoRA off it" if architecture.lora else "Add --freeze vision"
        raise UserError(f"--tower-cache-gib needs a frozen tower, and this one trains. {remedy}, or remove the flag.")
    if "projector" in training and config.sharding.fsdp:
        raise UserError(
            "--tower-cache-gib with a projector that trains runs the tower once for each new item, and FSDP's ranks "
            "must run it equally often. Add the projector to --freeze, or use --use-distributed-optimizer."
        )
    skipped = {*frozen.values(), "projector"} - training
    for name, module in architecture.skeleton.named_modules():
        if objective.needs.dropout and family.component_of(name) in skipped and has_dropout(module):
            raise UserError(
                f"--tower-cache-gib: {name} has dropout, so its result differs each time. "
                "Set that to 0 in the model's config.json, or remove the flag."
            )
    return frozenset(frozen), "projector" in training
