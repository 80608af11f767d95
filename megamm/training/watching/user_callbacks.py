"""`--callbacks`: builds the user's callbacks from their names."""

import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path

from megamm.errors import UserError

from megatron.training.callbacks import Callback


def load_callbacks(names: Sequence[str]) -> list[Callback]:
    if names:  # Python puts the script's folder there, which need not be the user's.
        sys.path.append(str(Path.cwd()))
    return [_load(name) for name in names]


def _load(name: str) -> Callback:
    try:
        found = pkgutil.resolve_name(name)
        callback = found() if isinstance(found, type) and issubclass(found, Callback) else None
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(
            f"--callbacks {name}: {error}. Give module:Class, with a module in the working folder or on PYTHONPATH, "
            "and a class that takes no arguments."
        ) from None
    if callback is None:
        raise UserError(f"--callbacks {name} is not a subclass of megatron.training.callbacks.Callback. Name one.")
    return callback
