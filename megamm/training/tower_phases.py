"""With the towers on all stages, runs them before and after Megatron's schedule, which then runs as for text."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from megamm.compat.skipped_gradients import reduce_when_finalized
from megamm.data.loader.loader import Loader
from megamm.models.reference import ReferenceStage
from megamm.models.stage import Stage
from megamm.models.towers.all_stages import SharedTowers
from megamm.models.towers.kept import Allowance
from megamm.parallel import tower_copies
from megamm.training.model_provider import ModelProvider
from megamm.training.setup.recipe import Recipe
from megamm.training.setup.stage_builder import stage_for

from megatron.core.utils import ensure_params_ready
from megatron.training.callbacks import Callback, CallbackContext


class TowerPhases(Callback):
    """It must follow the feed among the callbacks."""

    def __init__(self, recipe: Recipe, models: ModelProvider, loaders: dict[str, Loader], device: torch.device) -> None:
        self._recipe, self._models, self._loaders, self._device = recipe, models, loaders, device
        self.kept_bytes = self.repeated_rows = 0  # on this rank, in the latest step

    def on_data_init_start(self, context: CallbackContext) -> None:
        config, first_chunk = self._recipe.config, self._models.stages[0]
        group = self._pipeline = first_chunk.pg_collection.pp
        if config.towers.are_balanced:
            timeout = timedelta(minutes=config.sharding.timeout_minutes)
            group = tower_copies.across_stages_and_replicas(first_chunk.layout, timeout)
        if not first_chunk.pre_process:
            first_chunk.hold_towers_in(self._copy_beside(first_chunk))
        stage = self._stage = first_chunk.tower_copy or first_chunk
        self._trained = [parameter for parameter in stage.tower_parameters if parameter.requires_grad]
        if context.optimizer is None:
            self._trained = []
        elif stage.pre_process:
            reduce_when_finalized(context.model[0], self._trained)
        else:
            dtype = torch.bfloat16 if config.sharding.reduce_in_bf16 else torch.float32
            tower_copies.give_gradient_buffers(self._trained, dtype)
        self._towers = SharedTowers(stage, group, self._device)
        self._of_reference = SharedTowers(stage.reference, group, self._device) if stage.reference else None
        self._unsent = _tower_tensors(stage)  # what the copies lack
        if stage.reference and stage.reference.hf is not stage.hf:
            self._unsent += _tower_tensors(stage.reference)

    def on_train_start(self, context: CallbackContext) -> None:
        megatron = self._models.stages[0].config
        megatron.finalize_model_grads_func = functools.partial(self._backward, megatron.finalize_model_grads_func)

    def on_train_step_start(self, context: CallbackContext) -> None:
        if context.train_state.iteration + 1 not in self._recipe.config.care.listed_steps:
            self._forward(self._loaders["train"])

    def on_train_step_end(self, context: CallbackContext) -> None:
        self._unsent = self._unsent or list(self._trained)

    def on_eval_step_start(self, context: CallbackContext) -> None:
        self._forward(self._loaders["valid"])

    def on_test_start(self, context: CallbackContext) -> None:
        self._unsent = self._unsent or list(self._trained)  # The run may have gone back to its best step.

    def on_test_step_start(self, context: CallbackContext) -> None:
        self._forward(self._loaders["test"])

    def update_copies(self) -> None:
        """Sends the later stages the weights that have changed. Every rank must call it."""
        tower_copies.broadcast_weights(self._unsent, self._pipeline)
        self._unsent = []

    def _copy_beside(self, chunk: Stage) -> Stage:
        recipe, groups = self._recipe, chunk.pg_collection
        place = recipe.stages, groups.pp.rank(), self._device, groups, chunk.config
        return stage_for(recipe.config, recipe.objective, *place, only_towers=True)

    def _forward(self, loader: Loader) -> None:
        stage, shares, allowance = self._stage, loader.shares, Allowance(self._recipe.config.towers.memory_bytes)
        # Replicas may have no media, and must not differ in the order of overlapped parameter gathers.
        ensure_params_ready(self._trained)
        if shares:
            self.update_copies()
        if not stage.pre_process:
            stage.train(self._models.stages[0].training)
        reference = self._recipe.objective.reference
        of_reference = shares.get(1 if reference and reference.encoder else 0)  # or it takes the model's batch
        if isinstance(stage.reference, ReferenceStage) and not stage.reference.shares_inputs and of_reference:
            assert self._of_reference is not None
            with torch.no_grad(), stage.reference.without_adapters():
                self._of_reference.forward(of_reference, allowance)
        if 0 in shares:
            self._towers.forward(shares[0], allowance)
        self.kept_bytes, self.repeated_rows = allowance.used, self._towers.rows_to_repeat

    def _backward(self, finalize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Stands in for Megatron's `finalize_model_grads`, which each schedule calls after its last backward pass."""
        if self._trained and 0 in self._loaders["train"].shares:
            self._towers.backward()
            tower_copies.reduce_gradients(self._trained, self._pipeline)
        finalize(*args, **kwargs)


def _tower_tensors(stage: Stage) -> list[torch.Tensor]:
    """Returns the parameters of the towers and the projector, and those of their buffers that are loaded."""
    component_of = stage.architecture.family.component_of
    return [x for name, x in stage.hf.state_dict(keep_vars=True).items() if component_of(name) != "language"]
