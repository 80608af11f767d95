"""Saves the whole model's gradients as the optimizer saw them, whatever the layout."""

from collections.abc import Container
from pathlib import Path
from typing import Any

import torch.distributed as dist
from safetensors.torch import save_file

from megamm.parallel.agreement import gather_lists, host_group
from megamm.parallel.pieces import piece_of
from megamm.parallel.transfer import gather_tensors

from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback, CallbackContext


class GradientRecorder(Callback):
    """Writes gradients<step>.safetensors, after clipping, under the stock model's parameter names."""

    def __init__(self, folder: Path, steps: Container[int]) -> None:
        self._folder, self._steps = folder, steps

    def on_train_start(self, context: CallbackContext) -> None:
        self._group = host_group()

    def on_train_step_end(self, context: CallbackContext) -> None:
        step = context.train_state.iteration + 1
        if step not in self._steps:
            return
        pieces = {}
        for model in context.model:
            _complete_gradients(model)
            stage = unwrap_model(model)
            for name, parameter in stage.hf.named_parameters():
                if parameter.requires_grad and stage.answers_for(name):
                    pieces[name] = piece_of(parameter.main_grad, stage.cuts.get(name))
        names = sorted(set(gather_lists(list(pieces), self._group)))
        if tensors := list(gather_tensors(pieces, names, self._group)):
            save_file(dict(zip(names, tensors, strict=True)), self._folder / f"gradients{step}.safetensors")


def _complete_gradients(model: Any) -> None:
    """Under the distributed optimizer, each rank has only its own part of each bucket reduced."""
    if model.ddp_config.use_distributed_optimizer:
        for buffer in (*model.buffers, *model.expert_parallel_buffers):
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                parts = list(bucket.grad_data.chunk(group.size()))
                dist.all_gather(parts, parts[group.rank()].clone(), group=group)
