"""Keeps the host ahead of the device, so that a step's only wait is the one that reads its figures."""

import functools
from collections.abc import Callable

import torch.distributed as dist

from megamm.compat import pipeline_prefetch, pipeline_shapes, step_waits
from megamm.kernels.device_memory import forget_device_memory
from megamm.parallel.agreement import gather_objects

from megatron.training.callbacks import Callback, CallbackContext


class FewerWaits(Callback):
    def __init__(self, group: dist.ProcessGroup, logged: Callable[[], step_waits.Logged]) -> None:
        """`group` is a gloo group of all ranks, and `logged` gives the figures of the step that has just ended."""
        self._group, self._logged = group, logged

    def on_data_init_start(self, context: CallbackContext) -> None:
        if context.optimizer is not None:
            step_waits.keep_constants_on_host(context.optimizer)
        step_waits.log_from_host(self._logged)
        step_waits.share_signals_with(functools.partial(gather_objects, group=self._group))
        pipeline_shapes.send_shapes_over(self._group)
        pipeline_prefetch.receive_ahead()

    def on_train_step_start(self, context: CallbackContext) -> None:
        forget_device_memory()

    def on_eval_start(self, context: CallbackContext) -> None:
        forget_device_memory()

    def on_test_start(self, context: CallbackContext) -> None:
        forget_device_memory()
