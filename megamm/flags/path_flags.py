"""Gives every flag for a path the same rules: it is not empty, may start with `~`, and only some take URLs."""

import argparse
import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

from megamm.data.sources.local_paths import local_path, path_or_url
from megamm.errors import UserError
from megamm.storage import as_path, is_url, redact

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
        elif flag == "--train-stages":  # Its value is logged. A stage reads its own flags from the command line.
            action.type = functools.partial(_without_secrets, action.type)


def _checked(flag: str, convert: Any, text: str) -> Any:
    takes_urls = convert is as_path or flag in _TAKE_URLS
    try:
        return convert(path_or_url(flag, text) if takes_urls else local_path(flag, text))
    except UserError as error:
        if flag == "--hf-model" and is_url(text):
            raise UserError(f"{error} Training takes a model's URL as --pretrained-checkpoint.") from None
        raise


def _without_secrets(convert: Any, text: str) -> Any:
    def public(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: public(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(public, value))
        return redact(value) if isinstance(value, str) else value

    return public(convert(text))
