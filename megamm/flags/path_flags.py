"""Gives every flag for a path the same rules: it is not empty, may start with `~`, and only some take URLs."""

import argparse
import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

from megamm.data.sources.local_paths import local_path, path_or_url
from megamm.storage import as_path

_METAVARS = ("PATH", "DIR", "FILE", "NAME_OR_DIR", "FILE_OR_TEXT")
# A flag of megamm's own takes URLs if `as_path` parses it. These keep their text, as they do in Megatron.
_TAKE_URLS: tuple[str, ...] = ("--data-path", "--train-data-path", "--valid-data-path", "--test-data-path")
_TAKE_URLS += ("--save", "--load", "--pretrained-checkpoint")


def check_path_flags(parser: argparse.ArgumentParser, exempt: Collection[str] = ()) -> None:
    """Makes each flag whose type or metavar says path check its value. Call it once all flags are added.

    `exempt` lists flags whose text may mean something else, such as a script's own.
    """
    for action in parser._actions:
        flag = action.option_strings[0] if action.option_strings else action.dest
        if action.type in (Path, as_path) or (action.metavar in _METAVARS and flag not in exempt):
            action.type = functools.partial(_checked, flag, action.type or str)
            if action.nargs == "*":  # An unset shell variable leaves the flag without a value.
                action.nargs = "+"


def _checked(flag: str, convert: Any, text: str) -> Any:
    takes_urls = convert is as_path or flag in _TAKE_URLS
    return convert(path_or_url(flag, text) if takes_urls else local_path(flag, text))
