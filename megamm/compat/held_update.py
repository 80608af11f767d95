"""Lets a step be left out: before it runs, or before its update, once its figures are known.

Megatron's `--iterations-to-skip` cannot take megamm's batches, and leaves out the step's callbacks, save and exit too.
Its `grad_norm_skip_threshold` lets a NaN through, and would wait for the device a second time in each step.
"""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import megatron.training.training as megatron_training
from megatron.core.num_microbatches_calculator import get_current_global_batch_size, get_num_microbatches
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_run_config

_TRAIN_STEP = megatron_training.train_step


class GuardedSteps(Callback):
    """As in Megatron, the schedule stands still in a skipped step. It must be the first of the callbacks."""

    def __init__(self, passes_over: Callable[[], bool], allows: Callable[[dict[str, Any]], bool] | None) -> None:
        """`allows` gets this rank's reduced losses, while the update is held back."""
        self._passes_over, self._allows = passes_over, allows
        self._is_first, self._skipped = True, False

    def on_train_start(self, context: CallbackContext) -> None:
        megatron_training.train_step = self._train_step

    def on_train_step_end(self, context: CallbackContext) -> None:
        context.skipped_iter, self._is_first = self._skipped, False

    def _train_step(self, *args: Any, **options: Any) -> tuple[Any, ...]:
        losses, self._skipped, *rest = self._guarded(*args, **options)
        # Until a step is taken, the loop leaves --overlap-param-gather's hooks off, and validation would fail on that.
        return losses, int(self._skipped and not self._is_first), *rest

    def _guarded(
        self, forward: Any, data: Any, model: Any, optimizer: Any, scheduler: Any, *args: Any, **more: Any
    ) -> Any:
        packs = get_current_global_batch_size()
        if self._passes_over():
            return {}, True, False, False, 0, None, None, 0, packs, get_num_microbatches()
        if self._allows is None:
            losses, _, *rest = _TRAIN_STEP(forward, data, model, optimizer, scheduler, *args, **more)
            return losses, False, *rest
        with mock.patch.object(optimizer, "step_with_ready_grads", held_back := mock.Mock(return_value=False)):
            losses, _, *rest = _TRAIN_STEP(forward, data, model, optimizer, scheduler, *args, **more)
        assert held_back.called, "the optimizer has made its update in some other way"
        if not self._allows(losses):
            return losses, True, *rest
        optimizer.step_with_ready_grads()
        scheduler.step(increment=packs)
        if get_run_config().train.empty_unused_memory_level >= 2:
            torch.cuda.empty_cache()
        return losses, False, *rest
