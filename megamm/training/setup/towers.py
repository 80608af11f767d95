"""What the tower flags come to for one model, and whether its towers may be cached."""

from megamm.config import Config
from megamm.data.towers.media_assignment import TowerOptions
from megamm.data.towers.video_parts import VideoSharing
from megamm.errors import UserError
from megamm.objectives.objective import Objective
from megamm.training.setup.dropout_rules import has_dropout


def tower_options(config: Config, objective: Objective) -> TowerOptions:
    flags = config.towers
    if not objective.architecture.family.modalities and (flags.balance or flags.batch or flags.cache_gib):
        raise UserError("this model has no tower. Remove --balance-towers, --tower-batch and --tower-cache-gib.")
    if not flags.cache_gib:
        return TowerOptions(flags.are_balanced, flags.micro_batches)
    return TowerOptions(flags.are_balanced, flags.micro_batches, *_what_to_cache(config, objective))


def video_sharing(config: Config, towers: TowerOptions) -> VideoSharing:
    replicas = max(1, config.dp) if towers.balanced else 1
    return VideoSharing(config.data.seq_length, config.parallel.tp * config.parallel.cp, replicas)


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
