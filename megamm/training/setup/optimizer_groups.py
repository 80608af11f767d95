"""Which parameters train, at what rate, and with or without weight decay."""

import fnmatch
from collections.abc import Callable, Mapping
from typing import Any

from megamm.config import Config
from megamm.errors import UserError
from megamm.models.architecture import Architecture
from megamm.training.optimizers.setup import MUON_GROUP, matrices_of

from megatron.core.optimizer import ParamKey, ParamPredicate


def check_components(config: Config, architecture: Architecture) -> None:
    names = [name for name, _ in architecture.skeleton.named_parameters()]
    frozen, rates = config.optimizer.freeze, dict(config.optimizer.component_lr)
    present = dict.fromkeys(map(architecture.family.component_of, names))
    for flag, components in (("--freeze", frozen), ("--component-lr", rates)):
        if absent := set(components) - present.keys():
            raise UserError(f"{flag} {min(absent)}: the model has no such part. It has: {', '.join(present)}.")
    if not any(architecture.trains(name, frozen) for name in names):
        raise UserError(f"--freeze {' '.join(frozen)} leaves nothing to train. Take one off the list.")
    if both := rates.keys() & set(frozen):
        raise UserError(f"--component-lr sets a rate for {min(both)}, which --freeze stops. Remove one.")
    trained = {architecture.family.component_of(name) for name in names if architecture.trains(name, frozen)}
    if idle := rates.keys() - trained:
        raise UserError(
            f"--component-lr sets a rate for {min(idle)}, which has no adapter and does not train. Remove it."
        )
    if config.optimizer.name == "muon" and not matrices_of(config, architecture):
        raise UserError("--optimizer muon has no matrix to update among the parameters that train. Use adam.")
    for pattern in config.optimizer.no_weight_decay:
        if not any(_matches(name, pattern) for name in names):
            raise UserError(f"--no-weight-decay {pattern} matches no parameter. Names look like {names[-2]}.")


def group_overrides(
    config: Config, architecture: Architecture, late_parts: Mapping[str, int]
) -> dict[ParamKey, dict[str, Any]]:
    """Returns rules beside Megatron's own, which takes the decay off biases and one-dimensional parameters.

    `late_parts` has the optimizer's steps before each of those parts began to train.
    """
    flags = config.optimizer
    overrides: dict[ParamKey, dict[str, Any]] = {}

    def override(label: str, applies: Callable[[str], bool], **settings: Any) -> None:
        overrides[ParamKey(predicate=ParamPredicate(label, lambda p: applies(p.hf_name)))] = settings

    def is_in(component: str) -> Callable[[str], bool]:
        return lambda name: architecture.family.component_of(name) == component

    if flags.has_adam:
        override("fused", lambda name: True, fused=True)  # torch's AdamW reads this from each group
    override("muon", matrices_of(config, architecture).__contains__, **{MUON_GROUP: True})
    override("no decay", lambda name: any(_matches(name, p) for p in flags.no_weight_decay), wd_mult=0.0)
    for component, rate in dict(flags.component_lr).items():
        floor = flags.min_lr * rate / flags.lr if flags.lr else 0.0  # the schedule keeps its shape
        override(component, is_in(component), max_lr=rate, min_lr=floor)
    for part, steps in late_parts.items():
        names = {name for name, _ in architecture.skeleton.named_parameters() if architecture.part_of(name) == part}
        override(f"late {part}", names.__contains__, missed_steps=steps)
    return overrides


def _matches(name: str, pattern: str) -> bool:
    return pattern in name or fnmatch.fnmatchcase(name, pattern)
