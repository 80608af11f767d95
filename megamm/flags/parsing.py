"""Puts the flags of sections into an argparse parser."""

import argparse
import json
import re
from collections.abc import Sequence
from types import UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin

from megamm.config.section import Changes, Flag, Section
from megamm.errors import UserError
from megamm.flags.path_flags import check_path_flags


def parse_command[S: Section](defaults: S, parser: argparse.ArgumentParser, argv: Sequence[str]) -> S:
    """Parses the flags of a command that does not take those of training."""
    add_flags(parser, defaults.sections())
    apply_changes(parser, defaults.CHANGES)
    check_path_flags(parser)
    return defaults.read(vars(parser.parse_args(argv)))


def add_flags(parser: argparse.ArgumentParser, sections: Sequence[Section], whole_help: bool = True) -> None:
    """Adopts those that Megatron's parser has. The sections' topics take the place of its groups in --help."""
    topics: dict[str | None, list[Flag]] = {}
    for section in sections:
        topics.setdefault(section.TOPIC, []).extend(section.FLAGS.values())
    del parser._action_groups[2:]
    for topic, flags in topics.items():
        group = parser.add_argument_group(topic) if topic else parser._optionals
        for flag in sorted(flags, key=lambda flag: flag.is_megatrons and not flag.is_main):
            if flag.is_megatrons and (action := parser._option_string_actions.get(flag.name)):
                group._group_actions.append(action)
                action.metavar, action.type = flag.metavar, flag.parse or action.type
                action.help = flag.help if whole_help or flag.is_main else argparse.SUPPRESS
                if flag.type is not bool and flag.frozen(action.default) != flag.default:
                    parser.set_defaults(**{flag.dest: thawed(flag.default)})
            else:
                group.add_argument(flag.name, dest=flag.dest, help=flag.help, **_how_to_parse(flag))


def apply_changes(parser: argparse.ArgumentParser, changes: Changes) -> None:
    for name, action in parser._option_string_actions.items():
        action.help = argparse.SUPPRESS if changes.refusal(name) else changes.help.get(name, action.help)
        if name in changes.defaults:
            action.default = changes.defaults[name]
    parser.usage, parser.description = changes.usage or parser.usage, changes.description or parser.description


def _how_to_parse(flag: Flag) -> dict[str, Any]:
    """Returns the arguments of `add_argument` that follow from a field's type."""
    if flag.type is bool:
        return {"action": "store_false" if flag.default else "store_true"}
    kind = get_args(flag.type)[0] if get_origin(flag.type) in (UnionType, Union) else flag.type
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    options = {"metavar": flag.metavar, "default": thawed(flag.default), "required": flag.required}
    options["choices"] = flag.choices
    if get_origin(kind) is tuple:
        kind = get_args(kind)[0]
        options |= {"nargs": "+", "action": "extend" if flag.extend else "store"}
    if get_origin(kind) is Literal:
        kind, options["choices"] = type(get_args(kind)[0]), get_args(kind)
    return options | {"type": flag.parse or (json_object if get_origin(kind) is dict else kind)}


def thawed(value: Any) -> Any:
    """Returns a field's value as a parser would give it."""
    return list(value) if isinstance(value, tuple) else value


def flags_named_in(message: str) -> list[str]:
    return re.findall(r"(?<![\w-])--\w[\w-]*", message)


def refuse(message: str) -> NoReturn:
    raise UserError(f"{message}. See --help.")


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text} is not a JSON object, such as '{{\"do_resize\": false}}'")
    return value
