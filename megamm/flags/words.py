"""Reads a command line to its end. A flag that is unknown, or has a bad value, is left out and gets a refusal."""

import argparse
import contextlib
import enum
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from megamm.config.refusals import Refusal, raise_any
from megamm.errors import UserError
from megamm.flags.parsing import flags_named_in

# Also with one dash, as argparse would read -hf-model as -h, or with the long dash that an editor makes of two.
_MEANT_AS_FLAG = re.compile(r"--[^=]*|[-\N{EN DASH}\N{EM DASH}][A-Za-z][\w-]*(?==|$)")


def without_unknown_flags(words: Sequence[str], check_name: Callable[[str], None]) -> tuple[list[str], list[Refusal]]:
    kept, refusals = [], []
    for flag, written in by_flag(words):
        try:
            if flag:
                check_name(flag)
            kept += written
        except UserError as error:
            refusals.append(Refusal(str(error)))
    return kept, refusals


def parse_past_errors(
    parser: argparse.ArgumentParser, words: list[str], earlier: Sequence[Refusal]
) -> tuple[argparse.Namespace, list[str], list[Refusal]]:
    """Returns the values, the words that gave them, and all refusals so far. Raises if no flag can be left out."""
    refusals = list(earlier)
    with contextlib.suppress(UserError):
        return parser.parse_args(words), words, refusals
    while True:
        try:
            args, stray = parser.parse_known_args(words)
            break
        except UserError as error:
            typed = by_flag(words)
            named = (name for name in flags_named_in(str(error)) if name in parser._option_string_actions)
            action = parser._option_string_actions.get(next(named, ""))
            spellings = action.option_strings if action else []
            refusals.append(Refusal(str(error), to_change=tuple(spellings)))
            if not any(flag in spellings for flag, _ in typed):
                raise_any(refusals)
            words = [word for flag, written in typed if flag not in spellings for word in written]
    if stray:
        refusals.append(Refusal(f"unrecognized arguments: {' '.join(stray)}. {_after_which(words, stray[0])}"))
    return args, words, refusals


def refuse_what_cannot_be_converted(actions: Iterable[argparse.Action]) -> None:
    """Megatron's converters for names and for patterns of layers raise errors that argparse lets through."""
    for action in actions:
        if names := [choice.name for choice in action.choices or () if isinstance(choice, enum.Enum)]:
            action.type = functools.partial(_converted, action.type, f"one of {', '.join(names)}")
            if action.dest == "exit_signal":  # The choices would be shown as numbers, which are not taken.
                action.choices = None
        elif action.dest.endswith("_freq"):
            action.type = functools.partial(_converted, action.type, "a number, or a pattern such as [0]+[1]*3")


def _converted(convert: Any, wanted: str, text: str) -> Any:
    try:
        return convert(text)
    except (SyntaxError, LookupError, ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"{text} is not {wanted}") from None


def _after_which(words: Sequence[str], stray: str) -> str:
    """Names the flag that a stray word follows, unless that word stands in several places."""
    flags = [flag for flag, written in by_flag(words) if stray in written]
    if len(flags) == 1 and flags[0]:
        return f"{flags[0]} takes fewer values. Remove them, or quote a value that has spaces."
    return "Remove them, or quote a value that has spaces."


def by_flag(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Returns each flag with its words. Any that come before the first flag are under the name ""."""
    groups: list[tuple[str, list[str]]] = [("", [])]
    for word in words:
        if found := _MEANT_AS_FLAG.match(word):
            groups.append((found[0], []))
        groups[-1][1].append(word)
    return groups
