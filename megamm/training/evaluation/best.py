"""Follows the validations: keeps the best step, stops a run that no longer improves, and goes back to the best."""

from collections.abc import Callable

import torch

from megamm.checkpoint.bucket_series import series_at
from megamm.checkpoint.manifest import is_checkpoint
from megamm.checkpoint.megatron_checkpoint import Checkpoint
from megamm.checkpoint.series import BestStep
from megamm.compat.validation import share_validation_with
from megamm.config.evaluation import BEST_FLAGS
from megamm.errors import UserError
from megamm.objectives.objective import Objective
from megamm.parallel.agreement import AgreedError, errors_shared, gather_objects
from megamm.storage import as_path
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
        self._state, self._feed, self._metrics, self._saver, self._job = state, feed, metrics, saver, state.job
        self._criterion = read_criterion(config, objective, feed.loaders["valid"].dataset, has_own_loss)
        self._series = series_at(as_path(config.checkpoints.save)) if config.checkpoints.save else None
        self._standing, self._notices = Standing(), list[str]()
        if self._criterion.is_guessed:
            self._notices.append(f"{self._criterion} is taken for the best. If it is not, give --best-metric-mode")
        if state.resumed:
            with errors_shared(state.group):
                found = self._resume(state.resumed) if self._job.rank == 0 else None
            self._standing = gather_objects(found, state.group)[0] or self._standing
        self._in_memory: list[torch.Tensor] | None = None  # this rank's part of the best weights, if there is no --save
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
        if self._series and self._standing.step and not self._standing.elsewhere:
            self._mark(prunes=False)  # A kill may have come between a checkpoint and the file that names it.
        self._stop_if_due(self._saver.steps_done)

    def on_eval_end(self, context: CallbackContext) -> None:
        step, line, standing = context.train_state.iteration, self._metrics.latest, self._standing
        if (metric := self._criterion.metric) not in line and self._criterion.is_unchecked:
            raise AgreedError(str(never_reported(metric, line.keys() - {"iteration"})))
        if self._criterion.improves(line.get(metric), standing.value):
            self._standing = standing.with_best(step, line[metric], line["valid_loss"], validated=step)
            self._keep()
        elif step > standing.validated:  # A finished run that is started again validates its last step again.
            standing.validated = step
            if self._config.stages.end is None:  # or a stage that has levelled off would end those after it too
                standing.waited += 1
        self._stop_if_due(step)

    def on_test_start(self, context: CallbackContext) -> None:
        self.go_back_to_best()

    def go_back_to_best(self) -> None:
        """Gives the model the best step's weights, once training is over. Every rank must call it."""
        step, state = self.final_step, self._state
        if self._has_gone_back or step is None or step == self._saver.steps_done:
            return
        self._has_gone_back = True
        if self._series:  # so that a signal has nothing left to save
            self._saver.save(self._saver.steps_done)
            self._saver.wait()
        if self._in_memory is not None:
            for tensor, kept in zip(self._weights(), self._in_memory, strict=True):
                tensor.copy_(kept)
            return
        try:
            with errors_shared(state.group):
                checkpoint = self._best_checkpoint(step)
                checkpoint.verify(self._job.rank, self._job.size)
            with errors_shared(state.group):
                state.take_weights_from(checkpoint)
        except AgreedError as error:  # The weights may be a mix of two steps', and must not be saved.
            raise UserError(str(error)) from None

    def outcome(self) -> str:
        standing, metric = self._standing, self._criterion.metric
        if standing.step is None:
            return f"notice: no validation had a {metric}, so no step is the best, and the run ends with its last"
        return f"the best step is {standing.step}, with {metric} {standing.value:.4f}"

    def _resume(self, resumed: Checkpoint) -> Standing:
        standing, notice = resumed_standing(resumed, self._series, self._criterion)
        if standing.step and not self._is_in_save(standing.step):
            standing.elsewhere = self._find_elsewhere(resumed, standing.step, standing.elsewhere)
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

    def _is_in_save(self, step: int) -> bool:
        return self._series is not None and is_checkpoint(self._series.folder(step))

    def _find_elsewhere(self, resumed: Checkpoint, step: int, last_seen: str | None) -> str | None:
        """Under `--keep-best-checkpoint` alone, each `--save` folder has a best of its own."""
        if not self._config.best.ends_with_best:
            return None
        beside = resumed.folder if resumed.iteration == step else series_at(resumed.folder.parent).folder(step)
        folders = [beside, *([as_path(last_seen)] if last_seen else [])]
        return next((str(folder.resolve()) for folder in folders if is_checkpoint(folder)), None)

    def _best_checkpoint(self, step: int) -> Checkpoint:
        if self._standing.elsewhere:
            return Checkpoint(as_path(self._standing.elsewhere))
        assert self._series is not None
        return Checkpoint(self._series.folder(step))

    def _keep(self) -> None:
        if self._series:
            self._saver.save(self._saver.steps_done)
            self._mark()
        elif self._config.checkpoints.export or "test" in self._feed.loaders:
            self._in_memory = None  # or there would be two copies at once
            self._in_memory = [tensor.to("cpu", copy=True) for tensor in self._weights()]

    def _mark(self, prunes: bool = True) -> None:
        step, value, loss = self._standing.step, self._standing.value, self._standing.valid_loss
        assert step is not None and value is not None
        self._saver.mark_best(BestStep(step, self._criterion.metric, value, loss), prunes)

    def _weights(self) -> list[torch.Tensor]:
        """Returns this rank's tensors that training changes: parameters, their masters, and buffers."""
        models, stages = self._state.models, self._state.models.stages
        frozen = {name for stage in stages for name, x in stage.hf.named_parameters() if not x.requires_grad}
        held = [*(stage.pieces() for stage in stages), models.optimizer.masters_to_load()]
        return [piece.data for pieces in held for name in pieces if name not in frozen for piece in pieces[name]]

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
