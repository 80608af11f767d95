"""Writes checkpoints, in the background under `--async-save`, and keeps the last and the best."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

from megamm.checkpoint.bucket_series import series_at
from megamm.checkpoint.finite import name_not_finite
from megamm.checkpoint.megatron_checkpoint import prepare_checkpoint
from megamm.checkpoint.series import BestStep, Retention
from megamm.config import Config
from megamm.errors import UserError
from megamm.launcher.reports import Event, report
from megamm.parallel.agreement import AgreedError, host_group
from megamm.parallel.pieces import Piece
from megamm.storage import as_path
from megamm.training.saved_state import RunState
from megamm.training.watching.metrics import Metrics

from megatron.training.callbacks import Callback, CallbackContext


class Saver(Callback):
    """Writes the run's checkpoints. It must follow the metrics among the callbacks."""

    def __init__(
        self, config: Config, state: RunState, metrics: Metrics, describe: Callable[[Path], None], **fields: Any
    ) -> None:
        """`fields` go into every manifest."""
        self._flags, self._state, self._metrics = config.checkpoints, state, metrics
        self._describe, self._fields = describe, fields
        self.further_fields: list[Callable[[], dict[str, Any]]] = []  # which change from step to step
        self.retention: Callable[[], Retention] = Retention
        self.spared: list[int] = []  # steps that are never pruned
        self._series, self._job = series_at(as_path(config.checkpoints.save or "")), state.job
        # Its own, as it may be used beside a training step.
        self._group = host_group(timedelta(minutes=config.sharding.timeout_minutes))
        self._writer = ThreadPoolExecutor(1)
        self._pending: list[Future] = []
        metrics.is_saving = lambda: not all(future.done() for future in self._pending)
        self._when_saved: list[Callable[[], None]] = []
        self.was_stopped = False
        self._is_training = False  # until then a resumed state is only partly restored
        self.steps_done = state.resumed.iteration if state.resumed else 0
        here = state.resumed and state.resumed.folder.resolve() == self._series.folder(self.steps_done).resolve()
        self._saved = self.steps_done if here else 0

    @property
    def has_saved_this_step(self) -> bool:
        return self._saved == self.steps_done

    def save(self, iteration: int, *args: Any, on_saved: Callable[[], None] | None = None, **kwargs: Any) -> None:
        """Takes the arguments of Megatron's `save_checkpoint`."""
        self.wait()
        if iteration != self._saved:
            self._write(iteration)
        if on_saved:
            self._when_saved.append(on_saved)
        if not self._flags.async_save:
            self.wait()

    def _write(self, iteration: int) -> None:
        state = self._state
        pieces = state.pieces()
        buffers = {entry.key for entry in state.models.weights.entries if entry.is_buffer}
        if fault := name_not_finite({key: x for key, x in pieces.items() if key not in buffers}, self._group):
            raise UserError(
                f"step {iteration} is not saved: {fault}. Earlier checkpoints are intact. "
                "Lower --lr, or check the model's weights."
            )
        self._saved = iteration
        if self._flags.async_save:  # Training goes on to change the tensors.
            pieces = {key: list(map(_copied_to_host, held)) for key, held in pieces.items()}
        fields, entries = self._fields | state.fields(), state.models.weights.entries
        for further in self.further_fields:
            fields |= further()
        write = prepare_checkpoint(self._series, iteration, pieces, self._describe, entries, fields, self._group)

        def write_and_report() -> None:
            write()
            report(Event.SAVED)

        self._in_turn(write_and_report)
        self._then_on_rank_0(lambda: self._job.say(f"saved {self._series.folder(iteration)}"))

    @contextlib.contextmanager
    def saving_if_stopped(self) -> Iterator[None]:
        """Surrounds `pretrain()`. It finishes a write in the background, and saves first if bad data ends the run."""
        try:
            yield
        except SystemExit as stop:  # how Megatron leaves after --exit-interval or a signal, having saved
            if stop.code:
                raise
            self.was_stopped = True
        except AgreedError as error:
            if not (self._flags.save and self._is_training and self.steps_done):
                raise
            try:
                self.save(self.steps_done)
                self.wait()
            except UserError as failure:
                raise UserError(f"{error}\nThe run could not be saved: {failure}") from None
            raise UserError(f"{error}\nThe run is saved up to step {self.steps_done}.") from None
        self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, []
        for future in pending:
            future.result()
        while self._when_saved:
            self._when_saved.pop()()

    def on_train_start(self, context: CallbackContext) -> None:
        self._is_training = True

    def on_train_step_end(self, context: CallbackContext) -> None:
        self.steps_done += 1
        if not self._metrics.any_saving:  # All ranks must tell their callbacks at the same step.
            self.wait()  # raises if a write in the background failed

    def mark_best(self, best: BestStep, prunes: bool = True) -> None:
        """Names a checkpoint as the best, once it is written."""
        self._then_on_rank_0(lambda: self._series.mark_best(best), prunes)

    def _then_on_rank_0(self, action: Callable[[], None], prunes: bool = True) -> None:
        """Runs `action` once the write before it has succeeded."""
        earlier, latest, keep = list(self._pending), self._saved, self._flags.keep_last
        keep = keep or (1 if self._flags.retain_interval else None)
        retention = self.retention()._replace(is_retained=self._is_retained)

        def run() -> None:
            for future in earlier:
                future.result()
            try:
                action()
                if prunes and keep is not None:
                    self._series.prune(latest, keep, retention)
            except OSError as error:
                raise UserError(f"--save {self._series.root} cannot be updated ({error}). Check it.") from None

        if self._job.rank == 0:
            self._in_turn(run)

    def _is_retained(self, iteration: int) -> bool:
        """As in Megatron, --save-retain-interval alone leaves what is older than the checkpoint that was resumed."""
        if iteration in self.spared:
            return True
        if not (interval := self._flags.retain_interval):
            return False
        resumed = self._state.resumed.iteration if self._state.resumed else 0
        return iteration % interval == 0 or (self._flags.keep_last is None and iteration < resumed)

    def _in_turn(self, action: Callable[[], None]) -> None:
        if self._flags.async_save:
            self._pending.append(self._writer.submit(action))
        else:
            action()


def _copied_to_host(piece: Piece) -> Piece:
    return dataclasses.replace(piece, data=piece.data.to("cpu", copy=True))
