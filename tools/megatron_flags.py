"""Writes the table of the installed Megatron's flags. Run it after an upgrade: python -m tools.megatron_flags"""

import argparse
import enum
import json
from typing import Any

from megamm.compat import megatron_import  # noqa: F401
from megamm.flags.megatron_parser import TABLE, TYPES

from megatron.training.arguments import add_megatron_arguments


def table() -> str:
    """Returns JSON with a flag on each line. Only switches have a default there, as megamm sets the others'."""
    groups = []
    for group in add_megatron_arguments(argparse.ArgumentParser(add_help=False))._action_groups:
        rows = [f'"{" ".join(one.option_strings)}": {json.dumps(_row(one))}' for one in group._group_actions]
        if rows:
            groups.append(f"[{json.dumps(group.title)}, {{\n" + ",\n".join(rows) + "\n}]")
    return "[\n" + ",\n".join(groups) + "\n]\n"


def _row(action: argparse.Action) -> dict[str, Any]:
    row: dict[str, Any] = {}
    if action.dest != action.option_strings[0][2:].replace("-", "_"):
        row["dest"] = action.dest
    if action.nargs == 0:
        return row | {"const": action.const, "default": action.default}
    if action.nargs is not None:
        row["nargs"] = action.nargs
    if action.const is not None:
        row["const"] = action.const
    choices = list(action.choices or ())
    if choices and isinstance(choices[0], enum.Enum):
        kind = type(choices[0])
        members = {name: member.name for name, member in kind.__members__.items()}
        return row | {"type": {"name": kind.__name__, "members": members}, "choices": [one.name for one in choices]}
    if type(action) is not argparse._StoreAction or action.type not in (None, *TYPES.values()):
        return row | {"type": "own"}
    if choices:
        row["choices"] = choices
    if action.type is not None:
        row["type"] = next(name for name, kind in TYPES.items() if kind is action.type)
    return row


if __name__ == "__main__":
    TABLE.write_text(table())
