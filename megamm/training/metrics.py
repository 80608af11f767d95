"""Puts each step's figures together as one line, for the console, `--metrics-file`, the trackers and callbacks."""

import json
import math
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from typing import Any, TextIO

import torch
import torch.distributed as dist

from megamm.data.batch import Work
from megamm.errors import UserError
from megamm.training import hardware
from megamm.training.data_setup import skipped_file
from megamm.training.feed import Feed
from megamm.training.job import Job
from megamm.training.model_provider import ModelProvider
from megamm.training.model_setup import compute_dtype
from megamm.training.outputs import append_text
from megamm.training.watching import console
from megamm.training.watching.gradient_norms import GradientNorms
from megamm.training.watching.loss_parts import shared_losses, with_parts
from megamm.training.watching.not_finite import explain_not_finite
from megamm.training.watching.row_losses import RowLosses
from megamm.training.watching.trackers import Trackers

from megatron.training.callbacks import Callback, CallbackContext


class Metrics(Callback):
    """Must come before the feed among the callbacks, so that a step's time includes waiting for data."""

    def __init__(
        self,
        args: Namespace,
        job: Job,
        group: dist.ProcessGroup,
        feed: Feed,
        flops: Callable[[Work], float],
        models: ModelProvider,
        trackers: Trackers,
        log: TextIO,
    ) -> None:
        self._args, self._job, self._group, self._feed, self._flops = args, job, group, feed, flops
        self._models, self._trackers, self._log, self._train = models, trackers, log, feed.loaders["train"]
        self._norms, self._row_losses = (
            GradientNorms(models, args.freeze),
            RowLosses(models, self._train.dataset, group),
        )
        self.callbacks = [trackers, self._norms, self._row_losses, self]
        self.validates = "valid" in feed.loaders
        self.latest: dict[str, Any] = {}  # the last line, on every rank
        self._recent_seconds: deque[float] = deque(maxlen=50)
        self._peak_flops = job.size * hardware.peak_flops(job.device, compute_dtype(args))

    def on_train_step_start(self, context: CallbackContext) -> None:
        self._started = time.perf_counter()
        self._lr = context.scheduler.get_lr({})  # after the step, the scheduler has the next one's

    def on_train_step_end(self, context: CallbackContext) -> None:
        iteration, costs = context.train_state.iteration + 1, self._costs()
        losses = with_parts(shared_losses(context.loss_dict, self._models, self._group), self._models, self._group)
        line: dict[str, Any] = {
            "iteration": iteration,
            **losses,
            "grad_norm": float(context.grad_norm or 0),
            "lr": self._lr,
            **self._contents(),
            **costs,
            **self._norms.latest(),
            **self._row_losses.by_source(),
        }
        line |= {key: None for key, value in losses.items() if key != "loss" and math.isnan(value)}
        if not self._train.work.weight:
            line |= dict.fromkeys(losses)
        elif not math.isfinite(line["loss"] + line["grad_norm"]):
            # Not an agreed error: these weights must not be saved.
            raise UserError(explain_not_finite(line, self._train, self._row_losses, self._log))
        self._publish(line, context)
        if iteration % self._args.tensorboard_log_interval == 0:
            self._trackers.log(line, context.loss_dict)
        self._show(line)

    def on_eval_end(self, context: CallbackContext) -> None:
        self._report_set("valid", context)

    def on_test_end(self, context: CallbackContext) -> None:
        self._report_set("test", context)

    def _costs(self) -> dict[str, Any]:
        """From the largest of the ranks' measurements, so that all have the same line."""
        device, work = self._job.device, self._train.work
        hardware.synchronize(device)
        own = [time.perf_counter() - self._started, self._train.waited, hardware.peak_memory(device), self._peak_flops]
        dist.all_reduce(largest := torch.tensor(own, dtype=torch.float64), dist.ReduceOp.MAX, group=self._group)
        seconds, waited, memory, peak_flops = largest.tolist()
        return {
            "seconds": seconds,
            "data_wait_seconds": waited,
            "tokens_per_s": work.tokens / seconds,
            "mfu": self._flops(work) / seconds / peak_flops,
            "peak_memory_bytes": int(memory),
        }

    def _contents(self) -> dict[str, Any]:
        work, counts = self._train.work, self._train.ledger.counts
        room = sum(1 for pack in self._train.packs if pack) * self._args.seq_length
        left_out = {"skipped_rows": counts.skipped, "truncated_rows": counts.truncated}
        return {
            "samples": int(work.samples),
            "tokens": int(work.tokens),
            "supervised_tokens": int(work.supervised_tokens),
            "tokens_per_sample": work.tokens / work.samples if work.samples else None,
            "pack_fill": work.tokens / room if room else None,
            **(left_out if skipped_file(self._args) else {}),
        }

    def _report_set(self, name: str, context: CallbackContext) -> None:
        iteration = context.train_state.iteration
        losses = shared_losses(context.total_loss_dict, self._models, self._group)
        for key in losses:  # Megatron reports 0 where every sample was skipped.
            source = key.partition("loss/")[2]
            if not (source in self._feed.scored if source else self._feed.scored):
                losses[key] = math.nan
        dataset = self._feed.loaders[name].dataset
        if dataset.weights and len(dataset.sources) > 1:
            parts = [losses[f"loss/{source.name}"] for source in dataset.sources]
            losses["loss"] = math.sumprod(dataset.weights, parts)
        losses = {f"{name}_{key}": value for key, value in with_parts(losses, self._models, self._group).items()}
        line = {"iteration": iteration, **{key: None if math.isnan(x) else x for key, x in losses.items()}}
        self._publish(line, context)
        self._trackers.log(line, ())
        self._job.say(console.evaluation_text(iteration, losses))

    def _publish(self, line: dict[str, Any], context: CallbackContext) -> None:
        self.latest, context.user_state["metrics"] = line, dict(line)
        if self._job.rank == 0 and self._args.metrics_file is not None:
            append_text("--metrics-file", self._args.metrics_file, json.dumps(line) + "\n")

    def _show(self, line: dict[str, Any]) -> None:
        iteration, steps, recent = line["iteration"], self._feed.steps["train"], self._recent_seconds
        recent.append(line["seconds"])
        if line["loss"] is None:
            self._job.say(console.idle_step_text(line, steps))
        elif iteration % self._args.log_interval == 0 or iteration == steps:
            self._job.say(console.step_text(line, steps, sum(recent) / len(recent)))
