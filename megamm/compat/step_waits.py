"""Takes out the places where Megatron's loop waits for the device around a step, to learn what the host knows."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch

import megatron.training.training as megatron_training
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.timers import Timer
from megatron.training import dist_signal_handler
from megatron.training.global_vars import get_run_config, get_timers

_TRAINING_LOG = megatron_training.training_log
_LOOP_TIMER = "interval-time"


class Logged(NamedTuple):
    """What Megatron's log shows of a step."""

    losses: dict[str, float]  # as the loss_func reports them
    grad_norm: float | None
    learning_rate: float | None  # the largest of all ranks', since a pipeline stage may train nothing


def keep_constants_on_host(optimizer: Any) -> None:
    """Keeps two constants off the device: the loss scale, which is 1 without fp16, and the number of packs a step."""
    scale = torch.ones(())
    optimizer.get_loss_scale = lambda: scale
    megatron_training._get_samples_seen_in_iteration = _packs_a_step


def share_signals_with(gather: Callable[[bool], list[bool]]) -> None:
    """Makes `--exit-signal-handler` use `gather`. Megatron would read one value from the device for each rank."""
    dist_signal_handler.all_gather_item = lambda item, dtype: gather(item)


def log_from_host(latest: Callable[[], Logged]) -> None:
    """Has Megatron log the figures that have been read from the device already. Call it once its timers exist."""

    def training_log(
        losses: Any,
        totals: dict[str, Any],
        learning_rate: Any,
        iteration: int,
        loss_scale: float,
        report_memory: bool,
        skipped: int,
        grad_norm: Any,
        *further: Any,
        **options: Any,
    ) -> bool:
        step = latest()
        losses = {key: torch.tensor(value) for key, value in step.losses.items()}
        arguments = losses, totals, step.learning_rate, iteration, loss_scale, report_memory, skipped, step.grad_norm
        with mock.patch.multiple(
            megatron_training,
            torch=_TorchOnHost(),
            reduce_max_stat_across_model_parallel_group=lambda largest, group: largest,
        ):
            return _TRAINING_LOG(*arguments, *further, **options)

    megatron_training.training_log = training_log
    timers = get_timers()
    timers._timers[_LOOP_TIMER], timers._log_levels[_LOOP_TIMER] = _HostTimer(_LOOP_TIMER), 0


def _packs_a_step(*_: Any) -> int:
    config = get_run_config()
    return get_num_microbatches() * config.train.micro_batch_size * config.get_batch_parallel_size()


class _TorchOnHost:
    """torch as Megatron's logging sees it, so that its running totals are made on the host."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def tensor(self, data: Any, dtype: torch.dtype, device: Any) -> torch.Tensor:
        return torch.tensor(data, dtype=dtype)


class _HostTimer(Timer):
    """It is read after a step's figures have been, when the ranks have just waited for the device and each other."""

    _elapsed: float
    _active_time: float

    def start(self, barrier: bool = False) -> None:
        self._start_time, self._started = time.time(), True

    def stop(self, barrier: bool = False) -> None:
        elapsed = time.time() - self._start_time
        self._elapsed += elapsed
        self._active_time += elapsed
        self._started = False
