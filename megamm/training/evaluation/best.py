"""Follows the validations: keeps the best step, stops a run that no longer improves, and goes back to the best."""

from collections.abc import Callable

from megamm.checkpoint.megatron_checkpoint import Checkpoint
from megamm.checkpoint.series import BestStep
from megamm.compat.validation import share_validation_with
from megamm.config.evaluation import BEST_FLAGS
from megamm.errors import UserError
from megamm.objectives.objective import Objective
from megamm.parallel.agreement import AgreedError, errors_shared, gather_objects
from megamm.training.evaluation.best_weights import BestWeights, find_elsewhere
from megamm.training.evaluation.criterion import never_reported, read_criterion
from megamm.training.evaluation.standing import Standing, resumed_standing
from megamm.training.feed import Feed
from megamm.training.saved_state import RunState
from megamm.training.saving import Saver
from megamm.training.watching.metrics import Metrics

from megatron.training.callbacks import Callback, CallbackContext


class Selection(Callback):
    """It must follow the metrics and the feed among the callbacks."""

    def __init__(
        self, state: RunState, objective: Objective, feed: Feed, metrics: Metrics, saver: Saver, has_own_loss: bool
    ) -> None:
        """Every rank must call it."""
        config = self._config = state.config
        if not metrics.validates:
            flag = next(flag for flag in BEST_FLAGS if config.value_of(flag))
            raise UserError(f"{flag} needs validation data. Give --valid-data-path, or --split.")
        self._feed, self._metrics, self._saver, self._job = feed, metrics, saver, state.job
        self._criterion = read_criterion(config, objective, feed.loaders["valid"].dataset, has_own_loss)
        self._weights = BestWeights(state, saver, bool(config.checkpoints.export) or "test" in feed.loaders)
        self._standing, self._notices = Standing(), list[str]()
        if self._criterion.is_guessed:
            self._notices.append(f"{self._criterion} is taken for the best. If it is not, give --best-metric-mode")
        if state.resumed:
            with errors_shared(state.group):
                found = self._resume(state.resumed) if self._job.rank == 0 else None
            self._standing = gather_objects(found, state.group)[0] or self._standing
        self._has_gone_back = False
        saver.spared = self._standing.former
        saver.further_fields.append(lambda: self._standing.as_field(self._criterion))
        metrics.set_additions.append(lambda name, _: self._note_on_test() if name == "test" else {})

    @property
    def summary(self) -> list[str]:
        """The lines that follow the run's summary."""
        patience = self._config.best.patience
        stop = f"; it stops after {patience} validation(s) without a better one" if patience else ""
        return [f"  best     the step of {self._criterion}{stop}", *(f"  notice   {text}" for text in self._notices)]

    @property
    def final_step(self) -> int | None:
        """The best step, if the test and the export are to take its weights."""
        return self._standing.step if self._config.best.ends_with_best else None

    @property
    def missed_validation(self) -> bool:
        """Whether the run was stopped between a step and the end of its validation."""
        step, flags = self._saver.steps_done, self._config.steps
        is_due = flags.eval_interval and step % flags.eval_interval == 0 and step >= (flags.start_eval_at or 0)
        return (
            bool(is_due and self._config.best.ends_with_best)
            and self._standing.validated < step < self._feed.steps["train"]
        )

    def on_data_init_start(self, context: CallbackContext) -> None:
        if self._standing.step and not self._standing.elsewhere:
            self._mark(prunes=False)  # A kill may have come between a checkpoint and the file that names it.
        self._stop_if_due(self._saver.steps_done)

    def on_eval_end(self, context: CallbackContext) -> None:
        step, line, standing = context.train_state.iteration, self._metrics.latest, self._standing
        if (metric := self._criterion.metric) not in line and self._criterion.is_unchecked:
            raise AgreedError(str(never_reported(metric, line.keys() - {"iteration"})))
        if self._criterion.improves(line.get(metric), standing.value):
            self._standing = standing.with_best(step, line[metric], line["valid_loss"], validated=step)
            self._weights.keep()
            self._mark()
        elif step > standing.validated:  # A finished run that is started again validates its last step again.
            standing.validated = step
            if self._config.stages.end is None:  # or a stage that has levelled off would end those after it too
                standing.waited += 1
        self._stop_if_due(step)

    def on_test_start(self, context: CallbackContext) -> None:
        self.go_back_to_best()

    def go_back_to_best(self) -> None:
        """Gives the model the best step's weights, once training is over. Every rank must call it."""
        if not self._has_gone_back and (step := self.final_step) and step != self._saver.steps_done:
            self._has_gone_back = True
            self._weights.restore(step, self._standing.elsewhere)

    def outcome(self) -> str:
        standing, metric = self._standing, self._criterion.metric
        if standing.step is None:
            return f"notice: no validation had a {metric}, so no step is the best, and the run ends with its last"
        return f"the best step is {standing.step}, with {metric} {standing.value:.4f}"

    def _resume(self, resumed: Checkpoint) -> Standing:
        standing, notice = resumed_standing(resumed, self._weights.series, self._criterion)
        if standing.step and not self._weights.are_in_save(standing.step):
            follows = self._config.best.ends_with_best  # Otherwise each --save folder has a best of its own.
            standing.elsewhere = find_elsewhere(resumed, standing.step, standing.elsewhere) if follows else None
            if standing.elsewhere:
                notice = f"the best step so far stays in {standing.elsewhere}"
            else:
                notice = f"the search for the best step starts anew, without the checkpoint of step {standing.step}"
                standing = Standing(validated=resumed.iteration, former=standing.former)
        else:
            standing.elsewhere = None
        if notice:
            self._notices.append(notice.removesuffix("."))
        return standing

    def _mark(self, prunes: bool = True) -> None:
        step, value, loss = self._standing.step, self._standing.value, self._standing.valid_loss
        assert step is not None and value is not None
        if self._weights.series:
            self._saver.mark_best(BestStep(step, self._criterion.metric, value, loss), prunes)

    def _stop_if_due(self, step: int) -> None:
        patience, waited = self._config.best.patience, self._standing.waited
        if patience and waited >= patience and step < self._feed.steps["train"]:
            self._job.say(
                f"stopping early, after step {step} of {self._feed.steps['train']}: {waited} validation(s) have "
                f"brought no better {self._criterion.metric}. A higher --early-stopping-patience would train on"
            )
            self._feed.end_training_at(step)

    def _note_on_test(self) -> dict[str, float]:
        return {"best_step": self.final_step} if self.final_step else {}


class MissedValidation(Callback):
    """Makes up for a validation that a stop has cut short, so that the choice of the best does not depend on stops.

    It must be the last of the callbacks.
    """

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        share_validation_with(self._keep)

    def on_train_start(self, context: CallbackContext) -> None:
        if self._selection.missed_validation:
            self._validate(context.train_state.iteration)

    def _keep(self, validate: Callable[[int], None]) -> None:
        self._validate = validate
