"""The gradient norm of each component that trains."""

from collections.abc import Collection

import torch

from megamm.compat.part_norms import PartNorms
from megamm.training.model_provider import ModelProvider

from megatron.training.callbacks import Callback, CallbackContext


class GradientNorms(Callback):
    def __init__(self, models: ModelProvider, frozen: Collection[str]) -> None:
        self._models, architecture = models, models.architecture
        self._parts = sorted(set(map(architecture.part_of, architecture.trained(frozen))))

    def on_data_init_start(self, context: CallbackContext) -> None:
        if context.optimizer is None:
            return
        part_of = {
            parameter: self._parts.index(stage.architecture.part_of(name))
            for stage in self._models.stages
            for name, parameter in stage.hf.named_parameters()
            if parameter.requires_grad
        }
        self._norms = PartNorms(context.optimizer, part_of, len(self._parts))

    @property
    def squares(self) -> torch.Tensor:
        """The square of each component's norm in the latest step, on the device."""
        return self._norms.squares

    def by_part(self, squares: torch.Tensor) -> dict[str, float]:
        return {f"grad_norm/{part}": norm for part, norm in zip(self._parts, squares.sqrt().tolist(), strict=True)}
