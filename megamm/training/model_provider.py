"""Builds and loads the stages that Megatron asks for."""

from typing import Any

import torch
import torch.distributed as dist

from megamm.checkpoint.optimizer_state import Pieces
from megamm.checkpoint.weights.on_top import RunWeights
from megamm.compat.skipped_gradients import reduce_after_backward
from megamm.models.stage import Stage
from megamm.parallel.layout import Layout
from megamm.parallel.transfer import fill, fill_from_rank_0
from megamm.training.kernels.setup import set_up_kernels
from megamm.training.optimizers.setup import set_up_optimizer
from megamm.training.setup.recipe import Recipe
from megamm.training.setup.stage_builder import stage_for
from megamm.training.setup.starting_point import open_weights

from megatron.training.callbacks import Callback, CallbackContext


class ModelProvider(Callback):
    def __init__(self, recipe: Recipe, device: torch.device, group: dist.ProcessGroup) -> None:
        """Opens the starting weights and chooses the kernels. Every rank must call it."""
        config, objective, reference = recipe.config, recipe.objective, recipe.objective.reference
        self._recipe, self._device, self._group = recipe, device, group
        self.architecture, self.objective = objective.architecture, objective
        self.weights = open_weights(recipe.start, self.architecture, config, group, objective.on_top)
        self._reference_weights = None
        if reference and reference.start:
            self._reference_weights = open_weights(reference.start, reference.architecture, config, group)
        set_up_kernels(config, device, [one.architecture for one in (objective, reference) if one], group)
        self.stages: list[Stage] = []

    @property
    def layout(self) -> Layout:
        return self.stages[0].layout

    def __call__(
        self, pre_process: bool, post_process: bool, config: Any, pg_collection: Any, vp_stage: int | None = None
    ) -> Stage:
        """Builds and loads the next stage. Megatron names these arguments, and `config` is its own."""
        recipe, pipeline = self._recipe, pg_collection.pp
        chunk = (vp_stage or 0) * pipeline.size() + pipeline.rank()
        stage = stage_for(recipe.config, self.objective, recipe.stages, chunk, self._device, pg_collection, config)
        self.stages.append(stage)
        self._load(self.weights, stage.pieces())
        if self._reference_weights and stage.reference:
            self._load(self._reference_weights, stage.reference.pieces())
        return stage

    def on_data_init_start(self, context: CallbackContext) -> None:
        if context.optimizer is None:  # under --skip-train, where the model has no gradient buffers either
            return
        for model, stage in zip(context.model, self.stages, strict=True):
            reduce_after_backward(model, stage.tower_parameters)
        self.optimizer = set_up_optimizer(
            self._recipe.config, context.optimizer, self.stages, self._device, self._group
        )
        if self._recipe.config.bf16:  # Megatron made the masters from rounded weights.
            self._load(self.weights, self.optimizer.masters_to_load())

    def _load(self, weights: RunWeights, pieces: Pieces) -> None:
        if self._recipe.config.model.broadcast_weights:
            fill_from_rank_0(weights.to_load(pieces), weights.read, self._group)
        else:
            fill(weights.to_load(pieces), weights.read)
