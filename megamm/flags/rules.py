"""Refuses flags that are missing, out of range, or would have no effect beside the others."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from megamm.config import Config
from megamm.config.refusals import Refusal, raise_any
from megamm.config.rules import Condition, NoEffect, Range
from megamm.config.section import Flag, Section
from megamm.errors import UserError
from megamm.flags.taken.anyway import not_what_megamm_does
from megamm.objectives.tasks import tasks

NO_MODEL = "--hf-model is required, unless --load holds a checkpoint."


def check_flags(config: Config) -> None:
    """Refuses flags that break a rule of their own. A `Review` also looks past bad values, and at the model."""
    raise_any([*config.refusals, *bad_values(config), *map(missing, missing_flags(config))])
    raise_any(map(Refusal, broken_rules(config)))


def check_rules(root: Section, given: Collection[str] = ()) -> None:
    """Does the same for the flags of a command that takes none of training's."""
    raise_any([*_out_of_range(root, given), *map(missing, _missing(root))])
    raise_any(map(Refusal, _broken(root, given)))


def bad_values(config: Config) -> Iterator[Refusal]:
    return _out_of_range(_without_other_tasks(config), config.given)


def missing_flags(config: Config) -> list[Flag]:
    return _missing(_without_other_tasks(config))


def missing(flag: Flag) -> Refusal:
    return Refusal(f"{flag.name} is required.", to_change=(flag.name,))


def broken_rules(config: Config) -> Iterator[str]:
    """Yields what is wrong with flags beside each other. No value may be out of range or missing."""
    own, others, refused = tasks()[config.task].flags, _other_tasks(config), set()
    for name in sorted(config.given):
        owners = [task for kind, task in others.items() if name in kind.FLAGS]
        if refusal := own.CHANGES.refusal(name) or (owners and f"needs --task {owners[0]}"):
            refused.add(name)
            yield f"{name} {refusal}."
    yield from _broken(_without_other_tasks(config), config.given - refused)
    yield from not_what_megamm_does(config)


def _other_tasks(config: Config) -> dict[type[Section], str]:
    own, present = tasks()[config.task].flags, set(map(type, config.added))
    return {task.flags: name for name, task in tasks().items() if task.flags is not own and task.flags in present}


def _without_other_tasks(config: Config) -> Config:
    others = _other_tasks(config)
    return replace(config, added=tuple(section for section in config.added if type(section) not in others))


def _out_of_range(root: Section, given: Collection[str]) -> Iterator[Refusal]:
    for flag, value in root.settings():
        if value is not None and (value != flag.default or flag.name in given):
            for rule in flag.rules:
                if isinstance(rule, Range) and not rule.holds(value):
                    yield Refusal(_refusal(flag.name, rule, value), to_change=(flag.name,))
                    break


def _missing(root: Section) -> list[Flag]:
    return [flag for flag, value in root.settings() if value is None and flag.required]


def _broken(root: Any, given: Collection[str]) -> Iterator[str]:
    for section in root.sections():
        try:
            yield from section.problems(root)
        except UserError as error:
            yield str(error)
    for flag, value in root.settings():
        if flag.name in given:  # A default that nobody has typed breaks no rule.
            for rule in flag.rules:
                if isinstance(rule, Condition) and not rule.holds(root):
                    yield _refusal(flag.name, rule, value)


def _refusal(name: str, rule: Range | Condition, value: Any) -> str:
    text = rule.refusal.format(" ".join(map(str, value)) if isinstance(value, tuple) else value)
    if isinstance(rule, Condition) and ". " not in rule.refusal:  # It has no remedy of its own.
        text += ". Change that, or remove this flag"
    return f"{name} {text}."


def idle_flags(config: Config, has_held_out: bool) -> list[str]:
    """Returns a notice for each flag that does nothing beside the others, but that scripts rely on being accepted."""
    rules = [(flag.name, rule) for flag, _ in config.settings() for rule in flag.rules if isinstance(rule, NoEffect)]
    if not has_held_out:
        rules.append(("--eval-iters", NoEffect("without a validation or a test set", lambda c: not c.steps.eval_iters)))
    idle = ((name, rule.where) for name, rule in rules if name in config.given and not rule.unless(config))
    return [f"{name} has no effect {where}" for name, where in idle]
