"""The file of `--eval-predictions`."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from megamm.atomic_files import check_writable, write_atomically
from megamm.config import Config
from megamm.errors import UserError

_VERSION = 1
_START = b'{"prediction": '


def prediction_files(config: Config, sets: Collection[str]) -> dict[str, Path]:
    """Returns each held-out set's file. Beside a validation set, the test set has `.test` before the suffix."""
    if (path := config.generation.predictions) is None:
        return {}
    files = dict.fromkeys(sets, path)
    if len(sets) > 1:
        files["test"] = path.with_name(f"{path.stem}.test{path.suffix}")
    return files


def check_replaceable(path: Path, config: Config) -> None:
    """Each evaluation replaces the file, so it must not be one that holds something else."""
    check_writable("--eval-predictions", path.parent)
    outputs = config.watching.metrics_file, config.watching.megatron_log, config.data.skipped_file
    is_free = path.resolve() not in {one.resolve() for one in outputs if one} and (path.is_file() or not path.exists())
    if is_free and path.exists():
        with path.open("rb") as file:
            is_free = file.read(len(_START)) in (b"", _START)
    if not is_free:
        raise UserError(f"--eval-predictions would replace {path}, which holds something else. Choose another file.")


def write_predictions(path: Path, lines: Sequence[dict[str, Any]]) -> None:
    """Each line's first key is `prediction`."""
    try:
        write_atomically(path, "".join(json.dumps(line | {"version": _VERSION}) + "\n" for line in lines))
    except OSError as error:
        raise UserError(f"--eval-predictions {path} cannot be written ({error.strerror}). Choose another.") from None
