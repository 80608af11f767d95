"""The flags that say where and when the towers run."""

import argparse
import math

from torch import nn

from megamm.data.items import TowerOptions
from megamm.errors import UserError
from megamm.models.architecture import Architecture
from megamm.training.flag_parsing import first_group

_STEP = "step"


def add_tower_flags(parser: argparse.ArgumentParser) -> None:
    add = first_group(parser, "towers")
    add(
        "--balance-towers",
        action=argparse.BooleanOptionalAction,
        help="Share media among the data-parallel ranks by its cost. Default: only with --tower-cache-gib.",
    )
    add(
        "--tower-batch",
        type=_micro_batches,
        metavar="N|step",
        help="Run the towers for this many micro-batches at once. Default: 1, or step where they are balanced.",
    )
    add(
        "--tower-cache-gib",
        type=float,
        metavar="GIB",
        help="Keep a frozen tower's results for later epochs, in up to this much disk space for each rank.",
    )


def _micro_batches(text: str) -> int | str:
    if text != _STEP and not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text} is neither a number of micro-batches above 0 nor `{_STEP}`")
    return text if text == _STEP else int(text)


def check_tower_flags(args: argparse.Namespace) -> None:
    if args.tower_cache_gib is not None and not 0 < args.tower_cache_gib < math.inf:
        raise UserError(f"--tower-cache-gib is {args.tower_cache_gib}. It must be above 0.")
    if args.tower_cache_gib and args.balance_towers is False:
        raise UserError("--tower-cache-gib sends each item to the rank that has kept it. Remove --no-balance-towers.")


def tower_options(args: argparse.Namespace, architecture: Architecture) -> TowerOptions:
    if "tower_batch" not in args:  # a command that does not train
        return TowerOptions()
    if not architecture.family.modalities and (args.balance_towers or args.tower_batch or args.tower_cache_gib):
        raise UserError("this model has no tower. Remove --balance-towers, --tower-batch and --tower-cache-gib.")
    balanced, batch = tower_schedule(args)
    cache = _what_to_cache(args, architecture) if args.tower_cache_gib else ()
    return TowerOptions(balanced, batch, *cache)


def describe_towers(args: argparse.Namespace) -> str:
    """Empty where they run as by default."""
    balanced, batch = tower_schedule(args)
    parts = {
        "balanced over the data-parallel ranks": balanced,
        f"{f'{batch} micro-batches' if batch else 'a whole step'} at once": batch != 1,
        f"cached in up to {args.tower_cache_gib or 0:g} GiB a rank": args.tower_cache_gib,
    }
    return ", ".join(part for part, holds in parts.items() if holds)


def tower_schedule(args: argparse.Namespace) -> tuple[bool, int | None]:
    """Whether they are balanced, and the micro-batches of a round: None for a step's."""
    balanced = bool(args.balance_towers or args.tower_cache_gib)
    batch = args.tower_batch or (_STEP if balanced else 1)
    return balanced, batch if isinstance(batch, int) else None


def _what_to_cache(args: argparse.Namespace, architecture: Architecture) -> tuple[frozenset[str], bool]:
    """The kinds of media whose tower is frozen, and whether the projector trains."""
    family, skeleton = architecture.family, architecture.skeleton
    training = set(map(family.component_of, architecture.trained(args.freeze)))
    towers = {kind: "audio" if kind == "audio" else "vision" for kind in family.modalities}
    frozen = {kind: tower for kind, tower in towers.items() if tower not in training}
    if not frozen:
        remedy = "Keep LoRA off it" if architecture.lora else "Add --freeze vision"
        raise UserError(f"--tower-cache-gib needs a frozen tower, and this one trains. {remedy}, or remove the flag.")
    if "projector" in training and args.use_torch_fsdp2:
        raise UserError(
            "--tower-cache-gib with a projector that trains runs the tower once for each new item, and FSDP's ranks "
            "must run it equally often. Add the projector to --freeze, or use --use-distributed-optimizer."
        )
    skipped = {*frozen.values(), "projector"} - training
    for name, module in skeleton.named_modules() if not architecture.draft else ():  # A draft's target never drops.
        if family.component_of(name) in skipped and _drops(module):
            raise UserError(
                f"--tower-cache-gib: {name} has dropout, so its result differs each time. "
                "Set that to 0 in the model's config.json, or remove the flag."
            )
    return frozenset(frozen), "projector" in training


def _drops(module: nn.Module) -> bool:
    drops = "drop" in type(module).__name__.lower()
    return any(isinstance(x, float) and x > 0 for name, x in vars(module).items() if drops or "drop" in name)
