"""Which parameters train, at what rate, and with or without weight decay."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from megamm.config import Config
from megamm.errors import UserError
from megamm.families.mixtures import find_mixtures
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
    if config.muon.skips_routers and not find_mixtures(architecture.skeleton):
        raise UserError("--moe-router-skip-muon needs a mixture of experts, and this model has none. Remove it.")
    if unmatched := [pattern for pattern in config.optimizer.no_weight_decay if not _matching(architecture, pattern)]:
        owner = type(architecture.skeleton.get_submodule(names[-2].rpartition(".")[0])).__name__
        raise UserError(
            f"--no-weight-decay {' '.join(unmatched)} matches no parameter and no class of a module that has any. "
            f"Names look like {names[-2]}, and classes like {owner}."
        )
    decoupled = _decoupled(config, architecture)
    if config.optimizer.decoupled_lr is not None and not any(architecture.trains(name, frozen) for name in decoupled):
        raise UserError("--decoupled-lr sets a rate for the embedding and the head, which do not train. Remove it.")


def group_overrides(
    config: Config, architecture: Architecture, late_parts: Mapping[str, int]
) -> dict[ParamKey, dict[str, Any]]:
    """Returns rules beside Megatron's own, which takes the decay off biases and one-dimensional parameters.

    `late_parts` has the optimizer's steps before each of those parts began to train.
    """
    flags, decoupled = config.optimizer, _decoupled(config, architecture)
    undecayed = {name for pattern in flags.no_weight_decay for name in _matching(architecture, pattern)}
    overrides: dict[ParamKey, dict[str, Any]] = {}

    def override(label: str, applies: Callable[[str], bool], **settings: Any) -> None:
        overrides[ParamKey(predicate=ParamPredicate(label, lambda p: applies(p.hf_name)))] = settings

    def is_in(component: str) -> Callable[[str], bool]:
        return lambda name: architecture.family.component_of(name) == component and name not in decoupled

    if flags.has_adam:
        override("fused", lambda name: True, fused=True)  # torch's AdamW reads this from each group
    override("muon", matrices_of(config, architecture).__contains__, **{MUON_GROUP: True})
    override("no decay", undecayed.__contains__, wd_mult=0.0)
    override("decoupled", decoupled.__contains__, max_lr=flags.decoupled_lr, min_lr=flags.decoupled_floor)
    for component, rate in dict(flags.component_lr).items():
        floor = flags.min_lr * rate / flags.lr if flags.lr else 0.0  # the schedule keeps its shape
        override(component, is_in(component), max_lr=rate, min_lr=floor)
    for part, steps in late_parts.items():
        names = {name for name, _ in architecture.skeleton.named_parameters() if architecture.part_of(name) == part}
        override(f"late {part}", names.__contains__, missed_steps=steps)
    return overrides


def _matching(architecture: Architecture, pattern: str) -> set[str]:
    """Returns the parameters whose names match, and all those within a module of that class or of a subclass."""
    model = architecture.skeleton
    of_class = (module for module in model.modules() if any(kind.__name__ == pattern for kind in type(module).__mro__))
    by_name = {name for name, _ in model.named_parameters() if pattern in name or fnmatch.fnmatchcase(name, pattern)}
    return by_name | _names_within(model, of_class)


def _decoupled(config: Config, architecture: Architecture) -> set[str]:
    """Returns the parameters that follow --decoupled-lr."""
    if config.optimizer.decoupled_lr is None:
        return set()
    model = architecture.skeleton
    return _names_within(model, map(model.get_submodule, (*architecture.token_tables, architecture.head)))


def _names_within(model: nn.Module, modules: Iterable[nn.Module]) -> set[str]:
    """A tied parameter has only the first of its names."""
    within = {parameter for module in modules for parameter in module.parameters()}
    return {name for name, parameter in model.named_parameters() if parameter in within}
