"""Decides which steps are skipped, and when a run rolls back or gives up. Every rank decides alike."""

import math
from collections.abc import Sequence

from megamm.config import Config
from megamm.training.care.decisions import Decision
from megamm.training.care.history import History
from megamm.training.care.memory import Totals

LISTED, NOT_FINITE, SPIKE = "listed", "not finite", "spike"


class Judge:
    def __init__(self, config: Config, history: History, totals: Totals, stored: Sequence[Decision]) -> None:
        """`stored` are an earlier attempt's decisions. They hold even if another layout's rounding would differ."""
        self._flags, self.history, self.totals = config.care, history, totals
        self._stored = {decision.step: decision for decision in stored}
        self.max_rollbacks = 0 if config.checkpoints.no_save_optim else config.care.max_rollbacks

    def reason_to_skip(self, step: int, norm: float, loss: float | None) -> tuple[str, str] | None:
        """Returns the reason and its explanation. `loss` is None for a step with nothing to learn."""
        flags, usual = self._flags, self.history.usual_norm()
        if not math.isfinite(norm + (loss or 0)):
            return NOT_FINITE, f"it has loss {loss} and gradient norm {norm}"
        if flags.skip_threshold and norm > flags.skip_threshold:
            return SPIKE, f"its gradient norm {norm:.4g} is above --grad-norm-skip-threshold {flags.skip_threshold:g}"
        if flags.skip_factor and usual and norm > flags.skip_factor * usual:
            return SPIKE, f"its gradient norm {norm:.4g} is {norm / usual:.1f} times the usual {usual:.4g}"
        if (stored := self._stored.get(step)) and stored.skipped:
            return stored.skipped, f"it was skipped before the run resumed ({stored.skipped}), as decisions/ records"
        return None

    def decide(self, step: int, skipped: str | None, norm: float, loss: float | None, is_last: bool) -> Decision:
        """Adds a step that has ended to the history, and says what follows it."""
        flags, history = self._flags, self.history
        if skipped:
            self.totals.skipped_steps += 1
        if skipped == SPIKE and loss is not None:
            history.add_spike(norm, loss, flags.max_bad_steps, flags.loss_rise)
        elif skipped and skipped != LISTED:
            history.add_skipped()
        elif not skipped and loss is not None:
            history.add_taken(norm, loss, flags.max_bad_steps, flags.loss_rise if self.max_rollbacks else math.inf)
        if stored := self._rollbacks_from(step):
            return Decision(step, skipped, stored[0].rolled_back_to if stored[0].step == step else None)
        if is_last and history.bad_steps and not history.norms:  # A short run has skipped all its steps.
            return Decision(step, skipped, gave_up=True)
        if history.bad_steps < flags.max_bad_steps:
            return Decision(step, skipped)
        if self.totals.rollbacks < self.max_rollbacks and history.good_checkpoint is not None:
            return Decision(step, skipped, history.good_checkpoint)
        return Decision(step, skipped, gave_up=True)

    @property
    def needs_first_checkpoint(self) -> bool:
        """Whether a rise could soon be found, with nothing to go back to."""
        history = self.history
        is_due = len(history.losses) + 1 >= self._flags.max_bad_steps and not history.bad_steps
        return bool(self.max_rollbacks) and history.newest_checkpoint is None and is_due

    def needed_checkpoints(self, steps_done: int) -> set[int]:
        stored = (decision.rolled_back_to for decision in self._rollbacks_from(steps_done + 1))
        return {step for step in (self.history.good_checkpoint, self.history.newest_checkpoint, *stored) if step}

    def remedy(self) -> str:
        """Says what to do about a run that has given up."""
        good, done = self.history.good_checkpoint, self.totals.rollbacks
        if not self.max_rollbacks:
            return "Lower --lr, check these rows and the limits on the norm, or let it go back with --max-rollbacks."
        if good is None:
            return "There is no checkpoint from before that. Lower --lr, or check the model's weights and these rows."
        return (
            f"It has rolled back {done} time(s). Lower --lr or check the data, and raise --max-rollbacks to go back to "
            f"step {good}. If the rise is as it should be, raise --rollback-loss-rise or --grad-norm-skip-factor."
        )

    def _rollbacks_from(self, step: int) -> list[Decision]:
        return [one for one in self._stored.values() if one.step >= step and one.rolled_back_to is not None]
