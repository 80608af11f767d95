"""The files that a run writes, tried before it starts so that no run is lost to a bad path."""

import io
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, TextIO

from megamm.atomic_files import check_writable
from megamm.checkpoint.export.folder import check_destination
from megamm.errors import UserError
from megamm.storage import as_path, is_url
from megamm.training.setup.recipe import Recipe


def open_outputs(recipe: Recipe) -> TextIO:
    """Tries each output, and returns the file for Megatron's own."""
    config, resumed = recipe.config, recipe.start.resumed
    if config.rank > 0:
        return Path(os.devnull).open("w")
    folders = {"--save": config.checkpoints.local_save, "--tensorboard-dir": config.watching.tensorboard_dir}
    for flag, folder in folders.items():
        if folder is not None:
            check_writable(flag, Path(folder))
    if config.checkpoints.export is not None:
        read = [folder for start in recipe.starts for folder in start.folders]
        read += [as_path(x) for x in (config.checkpoints.load, config.checkpoints.pretrained) if x and _is_model_url(x)]
        if (on_top := recipe.objective.on_top) and on_top.store:
            read.append(on_top.store.folder)
        check_destination("--export-hf", config.checkpoints.export, read, resumed.origin if resumed else None)
    if config.watching.metrics_file is not None:
        append_text("--metrics-file", config.watching.metrics_file, "")
    beside = (Path(folder) / "megatron.log" for folder in folders.values() if folder is not None)
    path = config.watching.megatron_log or next(beside, None)
    if path is None:
        descriptor, name = tempfile.mkstemp(prefix="megatron-", suffix=".log")
        os.close(descriptor)
        path = Path(name)
    append_text("--megatron-log", path, "")
    return io.TextIOWrapper(io.BufferedWriter(_ExpendableLog(str(path), "a")), errors="backslashreplace")


def _is_model_url(given: str) -> bool:
    return is_url(given) and (as_path(given) / "config.json").exists()


class _ExpendableLog(io.FileIO):
    """Takes no more once a write has failed. As without a tracker, training goes on."""

    has_failed = False

    def write(self, data: Any) -> int:
        if not self.has_failed:
            try:
                return super().write(data)
            except OSError as error:
                self.has_failed = True
                notice = f"notice: --megatron-log {self.name} cannot be written ({error.strerror}), and ends here."
                print(notice, file=sys.stderr, flush=True)
        return len(data)


def append_text(flag: str, path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write(text)
    except OSError as error:
        raise UserError(f"{flag} {path} cannot be written ({error.strerror}). Choose another path.") from None
