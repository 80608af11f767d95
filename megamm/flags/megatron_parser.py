"""Megatron's parser, and a stand-in for it that needs no import of Megatron or torch.

The stand-in is built from a table of Megatron's flags, which `python -m tools.megatron_flags` writes.
"""

import argparse
import contextlib
import enum
import importlib
import json
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NoReturn

TABLE = Path(__file__).with_name("megatron_flags.json")
TYPES = {"int": int, "float": float, "str": str}

_stands_in = ContextVar("stands_in", default=False)


class OnlyMegatronKnows(Exception):
    """The stand-in has met a flag that Megatron reads with code of its own."""


@contextlib.contextmanager
def stand_in() -> Iterator[None]:
    """Within the block, flags are read without Megatron. That serves for help and refusals, but not for a run."""
    token = _stands_in.set(True)
    try:
        yield
    finally:
        _stands_in.reset(token)


def is_first_reading() -> bool:
    """Says whether the flags are being read within `stand_in`, and so will be read again if they pass."""
    return _stands_in.get()


def parse_args(extend: Callable[[argparse.ArgumentParser], argparse.ArgumentParser]) -> argparse.Namespace:
    if _stands_in.get():
        args = extend(_parser_from_table()).parse_args()
        args.rank, args.world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        return args
    importlib.import_module("megamm.compat.megatron_import")
    return importlib.import_module("megatron.training.arguments").parse_args(extend)


def _parser_from_table() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for title, rows in json.loads(TABLE.read_text()):
        group = parser.add_argument_group(title)
        for names, row in rows.items():
            group.add_argument(*names.split(), **_options(row))
    return parser


def _options(row: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `add_argument`, which a row holds as they are, but for the type."""
    kind = row.get("type")
    if "const" in row and "nargs" not in row:
        return row | {"action": "store_const"}
    if isinstance(kind, dict):  # an enumeration, whose members are given by name
        make_enum: Any = enum.Enum
        members = make_enum(kind["name"], kind["members"])
        return row | {"type": lambda name: members[name], "choices": [members[name] for name in row["choices"]]}
    return row | {"type": _not_known if kind == "own" else TYPES.get(kind or "")}


def _not_known(text: str) -> NoReturn:
    raise OnlyMegatronKnows
