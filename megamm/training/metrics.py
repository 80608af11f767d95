"""Reports each step: a line on the console, a JSON line in `--metrics-file`, and TensorBoard scalars."""

import json
import math
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megamm.data.batch import Work
from megamm.errors import UserError
from megamm.models.routing import routing_metrics
from megamm.parallel.agreement import AgreedError
from megamm.training import hardware
from megamm.training.data_setup import skipped_file
from megamm.training.feed import Feed
from megamm.training.job import Job
from megamm.training.model_provider import ModelProvider
from megamm.training.model_setup import compute_dtype
from megamm.training.outputs import append_text
from megamm.training.reporting import MAIN_LOSS

from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_tensorboard_writer

_SHOWN = ("accuracy", "accepted_length", "distill_loss", "aux_loss", "expert_load_max", "mtp_loss_1")
_ROW_COUNTS = ("skipped_rows", "truncated_rows")
_NOT_SCALARS = ("iteration", "grad_norm", "lr")  # Megatron writes the last two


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
    ) -> None:
        self._args, self._job, self._group, self._feed, self._flops = args, job, group, feed, flops
        self._models = models
        self.validates = "valid" in feed.loaders
        self.latest: dict[str, Any] = {}  # the last line, on every rank
        self._recent_seconds: deque[float] = deque(maxlen=50)
        self._peak_flops = job.size * hardware.peak_flops(job.device, compute_dtype(args))

    def on_train_step_start(self, context: CallbackContext) -> None:
        self._started = time.perf_counter()
        self._lr = context.scheduler.get_lr({})  # after the step, the scheduler has the next one's

    def on_train_step_end(self, context: CallbackContext) -> None:
        hardware.synchronize(self._job.device)
        memory = torch.tensor(hardware.peak_memory(self._job.device))
        dist.all_reduce(memory, dist.ReduceOp.MAX, group=self._group)
        seconds, work = time.perf_counter() - self._started, self._feed.loaders["train"].work
        losses = self._with_parts(self._losses(context.loss_dict))
        line: dict[str, Any] = {
            "iteration": context.train_state.iteration + 1,
            **losses,
            "grad_norm": float(context.grad_norm or 0),
            "lr": self._lr,
            "samples": int(work.samples),
            "tokens": int(work.tokens),
            "supervised_tokens": int(work.supervised_tokens),
            "seconds": seconds,
            "tokens_per_s": work.tokens / seconds,
            "mfu": self._flops(work) / seconds / self._peak_flops,
            "peak_memory_bytes": int(memory),
        }
        if skipped_file(self._args):
            counts = self._feed.loaders["train"].ledger.counts
            line |= {"skipped_rows": counts.skipped, "truncated_rows": counts.truncated}
        line |= {key: None for key, value in losses.items() if key != "loss" and math.isnan(value)}
        if not work.weight:
            line |= dict.fromkeys(losses)
        elif not math.isfinite(line["loss"] + line["grad_norm"]):
            raise UserError(  # not agreed: these weights must not be saved
                f"step {line['iteration']} has loss {line['loss']} and gradient norm {line['grad_norm']}. "
                "Lower --lr, or check the model's weights."
            )
        self._recent_seconds.append(seconds)
        self._write(line)
        self._show(line)

    def on_eval_end(self, context: CallbackContext) -> None:
        self._report_set("valid", context)

    def on_test_end(self, context: CallbackContext) -> None:
        self._report_set("test", context)

    def _report_set(self, name: str, context: CallbackContext) -> None:
        iteration = context.train_state.iteration
        losses = self._losses(context.total_loss_dict)
        for key in losses:  # Megatron reports 0 where every sample was skipped.
            source = key.partition("loss/")[2]
            if not (source in self._feed.scored if source else self._feed.scored):
                losses[key] = math.nan
        dataset = self._feed.loaders[name].dataset
        if dataset.weights and len(dataset.sources) > 1:
            parts = [losses[f"loss/{source.name}"] for source in dataset.sources]
            losses["loss"] = math.sumprod(dataset.weights, parts)
        losses = {f"{name}_{key}": value for key, value in self._with_parts(losses).items()}
        self._write({"iteration": iteration, **{key: None if math.isnan(x) else x for key, x in losses.items()}})
        shown = [(key, value) for key, value in losses.items() if "_slot_" not in key]
        self._job.say(f"step {iteration} | " + " | ".join(f"{key} {value:.4f}" for key, value in shown))
        if writer := get_tensorboard_writer():
            writer.flush()

    def _losses(self, reduced: dict[str, torch.Tensor]) -> dict[str, float]:
        """Only the last pipeline stage has them."""
        shared = [{"loss" if key == MAIN_LOSS else key: float(value) for key, value in reduced.items()}]
        if self._args.pipeline_model_parallel_size > 1:
            dist.broadcast_object_list(shared, src=self._job.size - 1, group=self._group)
        if "loss" not in shared[0]:
            raise AgreedError(f"the loss_func must report its loss under {MAIN_LOSS!r}.")
        self._reported = set(reduced)  # which Megatron writes to TensorBoard itself
        return shared[0]

    def _with_parts(self, losses: dict[str, float]) -> dict[str, float]:
        """Adds what the routers of all stages have counted, and makes `loss` the whole of what is minimised."""
        coefficients = self._models.objective.coefficients
        if tallies := [stage.routing.take() for stage in self._models.stages if stage.routing]:
            dist.all_reduce(tally := torch.stack(tallies).sum(0), group=self._group)
            losses = losses | routing_metrics(tally, self._models.architecture.sizes)
        if not coefficients:
            return losses
        # A depth of prediction that no sample is long enough for has no value.
        parts = [weight * losses.get(name, 0) for name, weight in coefficients.items()]
        return {"ce_loss": losses["loss"]} | losses | {"loss": losses["loss"] + float(np.nansum(parts))}

    def _write(self, line: dict[str, Any]) -> None:
        self.latest = line
        if self._job.rank == 0 and self._args.metrics_file is not None:
            append_text("--metrics-file", self._args.metrics_file, json.dumps(line) + "\n")

    def _show(self, line: dict[str, Any]) -> None:
        iteration, total = line["iteration"], self._feed.steps["train"]
        if (writer := get_tensorboard_writer()) and iteration % self._args.tensorboard_log_interval == 0:
            for key, value in line.items():
                if value is not None and key not in (*_NOT_SCALARS, *self._reported):
                    writer.add_scalar(key, value, iteration)
        if line["loss"] is None:
            reason = (
                "no reply is long enough for a block" if line["samples"] else "every sample of this step was skipped"
            )
            self._job.say(f"step {iteration}/{total} | no loss: {reason}")
        elif iteration % self._args.log_interval == 0 or iteration == total:
            left = (total - iteration) * sum(self._recent_seconds) / len(self._recent_seconds)
            self._job.say(
                f"step {iteration:>{len(str(total))}}/{total} | loss {line['loss']:.4f} | "
                + "".join(f"{key} {line[key]:.4f} | " for key in _SHOWN if line.get(key) is not None)
                + f"grad norm {line['grad_norm']:.3f} | lr {line['lr']:.2e} | {line['samples']} samples | "
                + "".join(f"{line[key]:,} {key.replace('_', ' ')} | " for key in _ROW_COUNTS if line.get(key))
                + f"{line['tokens_per_s']:,.0f} tokens/s | MFU {line['mfu']:.0%} | "
                f"{line['peak_memory_bytes'] / 2**30:.1f} GiB | ETA {timedelta(seconds=round(left))}"
            )
