"""Answers the signal of `--exit-signal-handler` where Megatron would not: in its set-up, a save or a validation."""

import contextlib
import signal
import time
from collections.abc import Iterable, Iterator
from typing import NoReturn

import torch.distributed as dist

from megamm.compat.saving import exit_after_save_if, has_own_signal
from megamm.config import Config
from megamm.errors import UserError
from megamm.launcher.reports import Event, report
from megamm.parallel.agreement import AgreedError, gather_objects
from megamm.training.ranks.job import Job
from megamm.training.saving import Saver

from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_run_config, get_signal_handler

_PATIENCE_SECONDS = 20  # with a validation, once the signal has come
_OVERDUE = "a signal has come."


def stop_signals(config: Config) -> list[int]:
    """Returns the signals on which the run saves and stops. The first is the one that Megatron listens for."""
    if not config.checkpoints.exit_on_signal:
        return []
    return list(dict.fromkeys([signal.Signals[config.checkpoints.exit_signal or "SIGTERM"], signal.SIGTERM]))


class Stopping(Callback):
    """It must precede the feed among the callbacks, so that it can end a validation between two steps."""

    def __init__(self, config: Config, job: Job, group: dist.ProcessGroup, saver: Saver) -> None:
        self._saves, self._job, self._group, self._saver = bool(config.checkpoints.save), job, group, saver
        self._signals = list(job.stop_signal.numbers)
        self._deadline: float | None = None

    def on_setup_start(self, context: CallbackContext) -> None:
        if self._signals:
            self._megatrons_handler = signal.getsignal(self._signals[0])
            self._job.stop_signal.listen(self._signals)
            exit_after_save_if(self._came_during_save)

    def on_train_start(self, context: CallbackContext) -> None:
        for number in self._signals:
            signal.signal(number, self._megatrons_handler)
        if self._job.stop_signal.has_come:  # and some code has swallowed the interruption
            signal.raise_signal(self._signals[0])
        report(Event.TRAINING)

    def on_eval_step_start(self, context: CallbackContext) -> None:
        if self._signals and any(gather_objects(self._is_overdue(), self._group)):
            self._save_and_leave()

    def on_test_step_start(self, context: CallbackContext) -> None:
        self.on_eval_step_start(context)

    def until_overdue[T](self, prompts: Iterable[T]) -> Iterator[T]:
        """Ends a generation through its prompts, whose errors the engine shares. Use it within `cutting_short`."""
        for prompt in prompts:
            if self._signals and self._is_overdue():
                raise UserError(_OVERDUE)
            yield prompt

    @contextlib.contextmanager
    def cutting_short(self) -> Iterator[None]:
        try:
            yield
        except AgreedError as error:
            if str(error) != _OVERDUE:
                raise
            self._save_and_leave()

    def _is_overdue(self) -> bool:
        """Says whether this rank has had the signal, and has since waited long enough."""
        if self._deadline is None and has_own_signal():
            self._deadline = time.monotonic() + _PATIENCE_SECONDS
        return self._deadline is not None and time.monotonic() >= self._deadline

    def _save_and_leave(self) -> NoReturn:
        self._job.say(f"notice: the scoring after step {self._saver.steps_done} is cut short by the signal.")
        if self._saves:
            self._saver.save(self._saver.steps_done)
        raise SystemExit(0)  # as Megatron's loop leaves

    def _came_during_save(self) -> bool:
        has_steps_left = self._saver.steps_done < get_run_config().train.train_iters
        return self._saver.has_saved_this_step and has_steps_left and any(get_signal_handler().signals_received())
