"""Carries out the judge's decisions in Megatron's loop, stores them, and tells the user."""

import math
from typing import Any, TextIO

import torch

from megamm.checkpoint.bucket_series import series_at
from megamm.checkpoint.manifest import is_checkpoint
from megamm.checkpoint.megatron_checkpoint import Checkpoint
from megamm.checkpoint.series import Retention
from megamm.compat.held_update import GuardedSteps
from megamm.errors import UserError
from megamm.parallel.agreement import errors_end_the_run, errors_shared, gather_lists
from megamm.storage import AnyPath, as_path
from megamm.training.care.decisions import Decision, Decisions
from megamm.training.care.history import History
from megamm.training.care.judge import LISTED, Judge
from megamm.training.care.memory import Memory, Totals
from megamm.training.saved_state import RunState
from megamm.training.saving import Saver
from megamm.training.watching.metrics import Metrics
from megamm.training.watching.not_finite import name_rows, rows_of_step

from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_run_config


class Caretaker(Callback):
    """It must follow the metrics and the saver among the callbacks.

    A rollback loads an earlier checkpoint's weights and optimizer into the living run. The count of steps and the place
    in the data stay, which passes over the rows in between, and the step ends with a checkpoint of that.
    """

    def __init__(self, state: RunState, metrics: Metrics, saver: Saver, fields: dict[str, Any], log: TextIO) -> None:
        """`fields` are those of the run's manifests. Every rank must call it."""
        config, resumed = state.config, state.resumed
        self._config, self._job, self._group = config, state.job, state.group
        self._state, self._metrics, self._saver, self._log = state, metrics, saver, log
        self._listed, self._memory = set(config.care.listed_steps), Memory(config, fields)
        save = config.checkpoints.save
        self._decisions = Decisions(as_path(save), self._memory.run) if save and self._job.rank == 0 else None
        found = []
        with errors_shared(self._group):
            if self._job.rank == 0:
                found = [(self._first_history(), self._stored_decisions())]
            totals = self._memory.totals_in(resumed) if resumed else Totals()
        ((history, stored),) = gather_lists(found, self._group)
        self._judge = Judge(config, history, totals, stored)
        self._abandoned = range(0)
        allows = self._allows if config.care.guards_updates else None
        self.guard = GuardedSteps(lambda: self._step in self._listed, allows)
        metrics.additions.append(self._end_step)
        saver.further_fields.append(lambda: self._memory.as_field(self._judge.history, self._judge.totals))
        saver.retention = lambda: Retention(self._judge.needed_checkpoints(saver.steps_done), self._abandoned)

    def on_train_start(self, context: CallbackContext) -> None:
        self._megatron = get_run_config()
        self._save_interval = self._megatron.checkpoint.save_interval

    def on_train_step_start(self, context: CallbackContext) -> None:
        self._step = context.train_state.iteration + 1
        self._skip = (LISTED, "--iterations-to-skip lists it") if self._step in self._listed else None

    def on_train_step_end(self, context: CallbackContext) -> None:
        decision, judge = self._decision, self._judge
        if decision.gave_up:  # Not an agreed error: these weights must not be saved.
            raise UserError(f"the run gives up: {self._trouble}. {judge.remedy()}{self._named_rows}")
        must_save = judge.needs_first_checkpoint
        if decision.rolled_back_to is not None:
            self._roll_back(decision.rolled_back_to)
            must_save = True
        if judge.max_rollbacks and (must_save or self._step % self._save_interval == 0):
            judge.history.newest_checkpoint = self._step
        self._megatron.checkpoint.save_interval = 1 if must_save else self._save_interval
        if self._step == self._megatron.train.train_iters:
            self._sum_up(context.scheduler.get_lr({}))

    def _sum_up(self, rate: float) -> None:
        totals = self._judge.totals
        if self._judge.history.bad_steps > 1:
            self._job.say(f"notice: this was the last step, and {self._trouble}.")
        if totals != Totals():
            self._job.say(
                f"notice: after {totals.skipped_steps} skipped step(s) and {totals.rollbacks} rollback(s), the "
                f"learning rate's schedule ends at its step {self._state.schedule_steps}, with {rate:.3g}. To make up "
                "for them, resume with a higher --train-iters, and keep the schedule's length with --lr-decay-iters."
            )

    def _allows(self, losses: dict[str, torch.Tensor]) -> bool:
        self._skip = self._judge.reason_to_skip(self._step, *self._metrics.norm_and_loss(losses))
        return self._skip is None

    def _end_step(self, line: dict[str, Any]) -> dict[str, Any]:
        """Takes the step's decision, and returns its fields for the metrics."""
        judge, step, (skipped, why) = self._judge, self._step, self._skip or (None, "")
        is_last = step == self._megatron.train.train_iters
        decision = self._decision = judge.decide(step, skipped, line["grad_norm"], line["loss"], is_last)
        self._trouble = self._describe_trouble(line["loss"])
        if decision != Decision(step):
            self._report(decision, why, line)
        if decision.rolled_back_to is not None:
            judge.totals.rollbacks += 1
        decided = {"skipped": skipped, "rolled_back_to": decision.rolled_back_to}
        return vars(judge.totals) | {key: value for key, value in decided.items() if value is not None}

    def _describe_trouble(self, loss: float | None) -> str:
        history = self._judge.history
        if not history.bad_steps:
            return "the run did so before it resumed"
        text = f"by step {self._step}, skips and high losses outnumber ordinary steps by {history.bad_steps}"
        if self._skip or loss is None or (usual := history.usual_loss(self._config.care.max_bad_steps)) is None:
            return text
        return f"{text} (the loss is {loss:.4g}, and was at most {usual:.4g})"

    def _report(self, decision: Decision, why: str, line: dict[str, Any]) -> None:
        """Names the step's rows, and stores the decision before anything that follows from it is saved."""
        loader = self._state.loader
        blamed = [] if math.isfinite(line["loss"] or 0) else self._metrics.row_losses.not_finite()
        self._named_rows = name_rows(self._step, loader, blamed, self._log)
        if decision.skipped:
            self._job.say(f"step {self._step} is skipped: {why}.{self._named_rows}")
        if decision != Decision(self._step, LISTED):
            with errors_end_the_run(self._group):
                if self._decisions:
                    is_only_a_skip = decision == Decision(self._step, decision.skipped)
                    self._decisions.store(decision, why if is_only_a_skip else self._trouble, rows_of_step(loader))

    def _roll_back(self, target: int) -> None:
        self._job.say(
            f"rolling back to step {target}, and passing over the rows of steps {target + 1} to {self._step}: "
            f"{self._trouble}."
        )
        self._saver.wait()
        with errors_end_the_run(self._group):
            if (folder := self._folder_of(target)) is None:
                raise UserError(
                    f"the run must go back to the checkpoint of step {target}, which is gone from --save "
                    f"{self._config.checkpoints.save}. Restore it, or change --max-rollbacks and resume."
                )
            checkpoint = Checkpoint(folder)
            checkpoint.verify(self._job.rank, self._job.size)
        with errors_end_the_run(self._group):
            self._state.go_back_to(checkpoint)
        self._judge.history = self._memory.history_in(checkpoint)
        self._judge.history.start_from(self._step)
        self._abandoned = range(target + 1, self._step)

    def _first_history(self) -> History:
        if (resumed := self._state.resumed) is None:
            return History()
        history, flags = self._memory.history_in(resumed), self._config.checkpoints
        if not self._config.care.max_rollbacks or flags.no_save_optim or flags.no_load_optim:
            history.good_checkpoint = history.newest_checkpoint = None
        elif any(step and not self._folder_of(step) for step in (history.good_checkpoint, history.newest_checkpoint)):
            self._job.say(f"notice: earlier checkpoints are gone, so no rollback goes beyond step {resumed.iteration}")
            history.good_checkpoint = history.newest_checkpoint = resumed.iteration
        return history

    def _stored_decisions(self) -> list[Decision]:
        stored, notices = self._decisions.to_repeat(self._saver.steps_done) if self._decisions else ([], [])
        for notice in notices:
            self._job.say(f"notice: {notice}")
        return stored

    def _folder_of(self, step: int) -> AnyPath | None:
        """Looks in --save, and in --load, which may be another folder."""
        resumed = self._state.resumed
        folders = [series_at(as_path(self._config.checkpoints.save or "")).folder(step)]
        if resumed:
            folders += [resumed.folder if resumed.iteration == step else series_at(resumed.folder.parent).folder(step)]
        return next(filter(is_checkpoint, folders), None)
