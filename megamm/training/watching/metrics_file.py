"""Keeps each step in `--metrics-file` once, when a run goes back to its last checkpoint."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from megamm.config import Config
from megamm.errors import UserError
from megamm.storage import is_same_path

from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_run_config

_LINE_START = b'{"iteration": '
_FIRST_STEP = re.compile(_LINE_START + rb'1,.* "loss": ')
_SCORING = re.compile(_LINE_START + rb'.* "(valid|test)_loss": ')


class UndoneLines(Callback):
    """Moves the lines that the run will write again to a file beside the metrics. They may show why it failed."""

    def __init__(self, config: Config, say: Callable[[str], None], is_first_attempt: bool) -> None:
        """What the first attempt of a new run finds in the file is another run's, and stays."""
        resumes_itself = is_same_path(config.checkpoints.save, config.checkpoints.load)
        self._path = config.watching.metrics_file if resumes_itself and config.rank == 0 else None
        self._say, self._is_first_attempt = say, is_first_attempt

    def on_train_start(self, context: CallbackContext) -> None:
        done = context.train_state.iteration
        if (path := self._path) is None or not path.is_file() or (self._is_first_attempt and not done):
            return
        aside = path.with_name(f"{path.name}.undone")
        try:
            count = move_undone_lines(path, aside, done, is_last_step=done >= get_run_config().train.train_iters)
        except OSError as error:
            raise UserError(f"--metrics-file {path} cannot be written ({error.strerror}). Check its folder.") from None
        if count:
            self._say(f"  notice   the last {count} line(s) of {path} will come again, and are now in {aside.name}")


def move_undone_lines(path: Path, aside: Path, steps_done: int, is_last_step: bool) -> int:
    """Returns their number. After the last step, the run scores its held-out sets again."""
    with path.open("rb") as file:
        undone, among_them = list[bytes](), list[bytes]()
        for line in file:
            is_undone = _is_undone(line, steps_done, is_last_step)
            if undone and not is_undone and _SCORING.match(line):  # --skip-train has since scored a checkpoint.
                among_them.append(line)
            elif not is_undone or _FIRST_STEP.match(line):  # What precedes a first step is another run's.
                undone, among_them = [], []
            if is_undone:
                undone.append(line)
        size = file.tell()
    if undone:
        with aside.open("ab") as file:
            file.writelines(line for line in undone if line.endswith(b"\n"))
        os.truncate(path, size - sum(map(len, undone + among_them)))
        with path.open("ab") as file:
            file.writelines(among_them)
    return len(undone)


def _is_undone(line: bytes, steps_done: int, is_last_step: bool) -> bool:
    if not line.endswith(b"\n"):  # A kill or a full disk has cut it.
        return _LINE_START.startswith(line[: len(_LINE_START)])
    try:
        step = int(json.loads(line)["iteration"])
    except (ValueError, KeyError, TypeError):  # not one of ours
        return False
    return step > steps_done or (is_last_step and step == steps_done and bool(_SCORING.match(line)))
