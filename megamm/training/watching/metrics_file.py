"""Keeps each step in `--metrics-file` once, when a run goes back to its last checkpoint."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from megamm.config import Config
from megamm.errors import UserError
from megamm.storage import as_path

from megatron.training.callbacks import Callback, CallbackContext

_LINE_START = b'{"iteration": '


class UndoneLines(Callback):
    """Moves the lines that the run will write again to a file beside the metrics. They may show why it failed."""

    def __init__(self, config: Config, steps: int, say: Callable[[str], None]) -> None:
        save, load = config.checkpoints.save, config.checkpoints.load
        resumes_itself = save and load and as_path(save).resolve() == as_path(load).resolve()
        self._path = config.watching.metrics_file if resumes_itself and config.rank == 0 else None
        self._steps, self._say = steps, say

    def on_train_start(self, context: CallbackContext) -> None:
        if (path := self._path) is None or not path.is_file():
            return
        aside, done = path.with_name(f"{path.name}.undone"), context.train_state.iteration
        try:
            count = move_undone_lines(path, aside, done, is_last_step=done >= self._steps)
        except OSError as error:
            raise UserError(f"--metrics-file {path} cannot be written ({error.strerror}). Check its folder.") from None
        if count:
            self._say(f"  notice   the last {count} line(s) of {path} will come again, and are now in {aside.name}")


def move_undone_lines(path: Path, aside: Path, steps_done: int, is_last_step: bool) -> int:
    """Returns their number. After the last step, the run scores its held-out sets again."""
    with path.open("rb") as file:
        undone: list[bytes] = []
        for line in file:
            if _is_undone(line, steps_done, is_last_step):
                undone.append(line)
            else:
                undone.clear()
        size = file.tell()
    if undone:
        with aside.open("ab") as file:
            file.writelines(line for line in undone if line.endswith(b"\n"))
        os.truncate(path, size - sum(map(len, undone)))
    return len(undone)


def _is_undone(line: bytes, steps_done: int, is_last_step: bool) -> bool:
    if not line.endswith(b"\n"):  # A kill or a full disk has cut it.
        return _LINE_START.startswith(line[: len(_LINE_START)])
    try:
        fields = json.loads(line)
        step = int(fields["iteration"])
    except (ValueError, KeyError, TypeError):  # not one of ours
        return False
    is_scoring = "valid_loss" in fields or "test_loss" in fields
    return step > steps_done or (is_last_step and is_scoring and step == steps_done)
