"""Moves the routers' balancing biases after each step, by the whole step's counts."""

import torch
import torch.distributed as dist

from megamm.training.model_provider import ModelProvider

from megatron.training.callbacks import Callback, CallbackContext


class BiasUpdate(Callback):
    """It must come before `Metrics`, which takes the counts away."""

    def __init__(self, models: ModelProvider, rate: float) -> None:
        self._models, self._rate = models, rate

    def on_train_step_end(self, context: CallbackContext) -> None:
        if context.skipped_iter:
            return
        watched = [(stage.hf, stage.routing) for stage in self._models.stages if stage.routing]
        dist.all_reduce(counts := torch.stack([routing.counts for _, routing in watched]).sum(0))
        for model, routing in watched:
            routing.move_biases(model, counts, self._rate)
