"""Puts each step's figures together as one line, for the console, `--metrics-file`, the trackers and callbacks."""

import json
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TextIO

import torch
import torch.distributed as dist

from megamm.checkpoint.finite import name_not_finite
from megamm.checkpoint.optimizer_state import Pieces
from megamm.compat.step_waits import Logged
from megamm.config import Config
from megamm.data.batch import Work
from megamm.errors import UserError
from megamm.parallel.agreement import gather_objects
from megamm.training.feed import Feed
from megamm.training.model_provider import ModelProvider
from megamm.training.ranks.job import Job
from megamm.training.reporting import MAIN_LOSS
from megamm.training.setup.data import skipped_file
from megamm.training.setup.model import compute_dtype
from megamm.training.setup.outputs import append_text
from megamm.training.tower_phases import TowerPhases
from megamm.training.watching import console, hardware
from megamm.training.watching.gradient_norms import GradientNorms
from megamm.training.watching.loss_parts import clear_routing, named_losses, routing_tally, with_parts
from megamm.training.watching.not_finite import explain_held_out_loss, explain_not_finite
from megamm.training.watching.params_norm import params_norm
from megamm.training.watching.row_losses import RowLosses, SourceSums
from megamm.training.watching.trackers import Trackers

from megatron.core.optimizer_param_scheduler import get_canonical_lr_for_logging
from megatron.training.callbacks import Callback, CallbackContext

_DECISIONS = {"skipped", "rolled_back_to", "slow_rank"}  # Trackers get a line with one of these at any step.


class _Figures(NamedTuple):
    """What this rank has read from the device."""

    squares: torch.Tensor  # of the parts' gradient norms
    row_sums: torch.Tensor
    tally: torch.Tensor  # the routers'
    losses: dict[str, float]  # as the loss_func reports them

    @property
    def grad_norm(self) -> float:
        return float(self.squares.sum().sqrt().float())


class _Rank(NamedTuple):
    """What one rank tells the others at the end of a step."""

    losses: dict[str, float]  # Only the last pipeline stage has any.
    sources: SourceSums
    seconds: float
    waited: float
    peak_memory: int
    peak_flops: float
    next_lr: float | None
    is_saving: bool
    tower_bytes: int
    repeated_rows: int


class Metrics(Callback):
    """Reports each step. It must precede the feed among the callbacks, so that a step's time includes its data.

    The device idles from when a step's figures are read until the next step's first kernel. So they are read in one
    copy, and the ranks then talk in one collective.
    """

    def __init__(
        self,
        config: Config,
        job: Job,
        group: dist.ProcessGroup,
        feed: Feed,
        flops: Callable[[Work], float],
        models: ModelProvider,
        trackers: Trackers,
        log: TextIO,
        towers: TowerPhases | None,
    ) -> None:
        self._towers = towers
        self._config, self._job, self._group, self._feed, self._flops = config, job, group, feed, flops
        self._models, self._trackers, self._log, self._train = models, trackers, log, feed.loaders["train"]
        self._norms = GradientNorms(models, config.optimizer.freeze)
        self.row_losses = RowLosses(models, self._train.dataset, group)
        self.callbacks = [trackers, self._norms, self.row_losses, self]
        self.additions: list[Callable[[dict[str, Any]], dict[str, Any]]] = []  # Each adds fields to a step's line.
        self.set_additions: list[Callable[[str, int], dict[str, float]]] = []  # The same, of a held-out set at a step.
        self.validates = "valid" in feed.loaders
        self.latest: dict[str, Any] = {}  # the last line, on every rank
        self.logged = Logged({}, 0.0, None)  # of the last step, for Megatron's own log
        self.is_saving: Callable[[], bool] = lambda: False  # whether this rank is writing in the background
        self.any_saving = False  # whether any was, at the end of the last step
        self._recent_seconds: deque[float] = deque(maxlen=50)
        self._peak_flops = job.size * hardware.peak_flops(job.device, compute_dtype(config.bf16))

    def on_train_step_start(self, context: CallbackContext) -> None:
        self._started = time.perf_counter()
        self._lr = context.scheduler.get_lr({})  # after the step, the scheduler has the next one's
        self._figures: _Figures | None = None

    def norm_and_loss(self, losses: dict[str, torch.Tensor]) -> tuple[float, float | None]:
        """Reads the step's figures early, for a decision about its update. Every rank must call it."""
        figures = self._read(losses)
        norms, by_rank = zip(
            *gather_objects((figures.grad_norm, figures.losses.get(MAIN_LOSS)), self._group), strict=True
        )
        return float(torch.tensor(norms).max()), by_rank[self._reporter] if self._train.work.weight else None

    def on_train_step_end(self, context: CallbackContext) -> None:
        iteration = context.train_state.iteration + 1
        if iteration in self._config.care.listed_steps:  # Nothing has run.
            self.logged = Logged({}, None, self._lr)
            line = {"iteration": iteration, "loss": None, "grad_norm": None, "lr": self._lr, **self._contents()}
        else:
            line = self._measured_line(iteration, context)
        for addition in self.additions:
            line |= addition(line)
        if context.skipped_iter:  # JSON has no NaN.
            line |= {key: None for key, value in line.items() if isinstance(value, float) and not math.isfinite(value)}
        self._publish(line, context)
        if iteration % self._config.watching.tracker_interval == 0:
            self._trackers.log(line, context.loss_dict)
        elif _DECISIONS & line.keys():
            self._trackers.log(line, ())
        if not context.skipped_iter:
            self._show(line)

    def _read(self, losses: dict[str, torch.Tensor]) -> _Figures:
        if self._figures is None:
            self._train.prepare_step()  # while the device still works
            on_device = [self._norms.squares, self.row_losses.sums(), routing_tally(self._models), *losses.values()]
            squares, sums, tally, *values = hardware.read_together(on_device, self._job.device)
            self._figures = _Figures(squares, sums, tally, dict(zip(losses, map(float, values), strict=True)))
        return self._figures

    def _measured_line(self, iteration: int, context: CallbackContext) -> dict[str, Any]:
        squares, sums, tally, reported = figures = self._read(context.loss_dict)
        clear_routing(self._models)
        ranks = gather_objects(self._own_part(reported, self.row_losses.source_sums(sums), context), self._group)

        context.grad_norm = figures.grad_norm
        next_lr = max((rank.next_lr for rank in ranks if rank.next_lr is not None), default=None)
        self.logged = Logged(reported, context.grad_norm, next_lr)
        self.any_saving = any(rank.is_saving for rank in ranks)
        losses = with_parts(named_losses(ranks[self._reporter].losses), tally, self._models)
        line: dict[str, Any] = {
            "iteration": iteration,
            **losses,
            "grad_norm": context.grad_norm,
            "lr": self._lr,
            **self._contents(),
            **self._costs(ranks),
            **self._norms.by_part(squares),
            **self.row_losses.by_source(rank.sources for rank in ranks),
        }
        if self._config.watching.log_params_norm:
            line["params_norm"] = params_norm(self._models, self._group)
        line |= {key: None for key, value in losses.items() if key != "loss" and math.isnan(value)}
        if not self._train.work.weight:
            line |= dict.fromkeys(losses)
        elif not (context.skipped_iter or math.isfinite(line["loss"] + line["grad_norm"])):
            # Not an agreed error: these weights must not be saved.
            raise UserError(explain_not_finite(line, self._train, self.row_losses, self._log))
        return line

    def on_eval_end(self, context: CallbackContext) -> None:
        self._report_set("valid", context)

    def on_test_end(self, context: CallbackContext) -> None:
        self._report_set("test", context)

    @property
    def _reporter(self) -> int:
        """The rank whose losses stand in every rank's line."""
        return self._job.size - 1 if self._models.layout.pp.size > 1 else 0

    def _own_part(self, losses: dict[str, float], sources: SourceSums, context: CallbackContext) -> _Rank:
        return _Rank(
            losses,
            sources,
            seconds=time.perf_counter() - self._started,
            waited=self._train.waited,
            peak_memory=hardware.peak_memory(self._job.device),
            peak_flops=self._peak_flops,
            next_lr=get_canonical_lr_for_logging(context.optimizer.param_groups),
            is_saving=self.is_saving(),
            tower_bytes=self._towers.kept_bytes if self._towers else 0,
            repeated_rows=self._towers.repeated_rows if self._towers else 0,
        )

    def _costs(self, ranks: list[_Rank]) -> dict[str, Any]:
        """Returns time and memory by the largest of the ranks' measurements, so that all have the same line."""
        work, seconds = self._train.work, max(rank.seconds for rank in ranks)
        towers = {
            "tower_memory_bytes": max(rank.tower_bytes for rank in ranks),
            "towers_recomputed": sum(rank.repeated_rows for rank in ranks) / (work.media_tokens or 1),
        }
        return {
            "seconds": seconds,
            "data_wait_seconds": max(rank.waited for rank in ranks),
            "tokens_per_s": work.tokens / seconds,
            "mfu": self._flops(work) / seconds / max(rank.peak_flops for rank in ranks),
            "peak_memory_bytes": max(rank.peak_memory for rank in ranks),
            **(towers if self._towers else {}),
        }

    def _contents(self) -> dict[str, Any]:
        work, counts = self._train.work, self._train.skipped_rows.counts
        room = sum(1 for pack in self._train.packs if pack) * self._config.data.seq_length
        left_out = {"skipped_rows": counts.skipped, "truncated_rows": counts.truncated}
        return {
            "samples": int(work.samples),
            "tokens": int(work.tokens),
            "supervised_tokens": int(work.supervised_tokens),
            "tokens_per_sample": work.tokens / work.samples if work.samples else None,
            "pack_fill": work.tokens / room if room else None,
            **(left_out if skipped_file(self._config) else {}),
        }

    def _report_set(self, name: str, context: CallbackContext) -> None:
        iteration = context.train_state.iteration
        reported = {key: float(value) for key, value in context.total_loss_dict.items()}
        losses = named_losses(gather_objects(reported, self._group)[self._reporter])
        for key in losses:  # Megatron reports 0 where every sample was skipped.
            source = key.partition("loss/")[2]
            if not (source in self._feed.scored if source else self._feed.scored):
                losses[key] = math.nan
            elif key == "loss" and not math.isfinite(losses[key]):
                parameters = dict(self._models.architecture.skeleton.named_parameters())
                held = {name: x for name, x in self._weights(context).items() if name in parameters}
                fault = name_not_finite(held, self._group)
                # Not an agreed error either, or saving these weights could prune a sound checkpoint.
                raise UserError(explain_held_out_loss(name, iteration, losses[key], fault))
        dataset = self._feed.loaders[name].dataset
        if dataset.weights and len(dataset.sources) > 1:
            losses["loss"] = dataset.weighted_mean([losses[f"loss/{source.name}"] for source in dataset.sources])
        losses = with_parts(losses, routing_tally(self._models).cpu(), self._models)
        clear_routing(self._models)
        for addition in self.set_additions:
            losses |= addition(name, iteration)
        losses = {f"{name}_{key}": value for key, value in losses.items()}
        line = {"iteration": iteration, **{key: None if math.isnan(x) else x for key, x in losses.items()}}
        self._publish(line, context)
        self._trackers.log(line, ())
        self._job.say(console.evaluation_text(iteration, losses))

    def _weights(self, context: CallbackContext) -> Pieces:
        if context.optimizer is None:
            return {name: held for stage in self._models.stages for name, held in stage.pieces().items()}
        return self._models.optimizer.weights_to_save()

    def _publish(self, line: dict[str, Any], context: CallbackContext) -> None:
        self.latest, context.user_state["metrics"] = line, dict(line)
        if self._job.rank == 0 and self._config.watching.metrics_file is not None:
            append_text("--metrics-file", self._config.watching.metrics_file, json.dumps(line) + "\n")

    def _show(self, line: dict[str, Any]) -> None:
        iteration, steps, recent = line["iteration"], self._feed.steps["train"], self._recent_seconds
        recent.append(line["seconds"])
        if line["loss"] is None:
            self._job.say(console.idle_step_text(line, steps))
        elif iteration % self._config.watching.log_interval == 0 or iteration == steps:
            self._job.say(console.step_text(line, steps, sum(recent) / len(recent), self._models.objective.shown))
