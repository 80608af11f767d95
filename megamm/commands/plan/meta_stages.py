"""A rank's stages on the meta device, built as a training run builds them."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import nn

from megamm.commands.plan.layouts import Candidate
from megamm.commands.plan.meta_device import META, fake_rank
from megamm.commands.plan.own_forward import run_one_layer_of_each_kind
from megamm.commands.plan.workload import Workload
from megamm.models.architecture import Architecture
from megamm.models.own_forward.architecture import OwnForwardArchitecture
from megamm.models.own_forward.stage import OwnForwardStage
from megamm.models.stage import Stage
from megamm.parallel.pipeline import drop_modules
from megamm.training.setup.megatron_config import configure_megatron, set_connection_limit
from megamm.training.setup.stage_builder import stage_for


def megatron_config(workload: Workload, layout: Candidate) -> Any:
    """Returns Megatron's TransformerConfig. Megatron validates the flags on the way."""
    # Under a schedule of batch sizes, Megatron would count through all these steps one by one.
    config = layout.config.with_values(global_batch_size=layout.config.global_batch_size, step_batch_size_schedule=None)
    set_connection_limit(config)
    run = configure_megatron(config, workload.sizes, layout.stages, train_iters=10**9, eval_iters=0)
    return run.model.transformer


@contextlib.contextmanager
def fake_stage(
    workload: Workload, layout: Candidate, megatron: Any, rank: int, chunk: int, only_towers: bool = False
) -> Iterator[Stage]:
    """Yields that rank's stage at place `chunk` in the pipeline. Meanwhile this process is that rank."""
    objective = dataclasses.replace(workload.objective, architecture=_Copied.of(workload.model, layout, chunk))
    if reference := objective.reference:
        copied = _Copied.of(reference.architecture, layout, chunk)
        objective = dataclasses.replace(objective, reference=reference._replace(architecture=copied))
    with fake_rank(rank, layout.config.world_size, megatron) as groups:
        yield stage_for(layout.config, objective, layout.stages, chunk, META, groups, megatron, only_towers)


def with_reference(stage: Stage) -> list[Stage]:
    """Returns the stage, and its reference model's if that has weights of its own."""
    return [stage, stage.reference] if stage.reference and stage.reference.hf is not stage.hf else [stage]


def prepare_to_run(stage: Stage) -> list[dict[int, int]]:
    """Gives the stage gradient buffers, as Megatron's data-parallel wrapper would, and drops the layers that repeat.

    Returns, for each of `with_reference(stage)`, the layer that stands for each of its layers.
    """
    kept = []
    if not isinstance(stage, OwnForwardStage):
        kept = list(map(_keep_one_layer_of_each_kind, with_reference(stage)))
    elif stage.architecture.proven.defers_layers:  # Its `forward` counts on all of them.
        run_one_layer_of_each_kind(stage.hf_layers)
    for parameter in stage.parameters():
        if parameter.requires_grad:
            vars(parameter)["main_grad"] = torch.empty(parameter.shape, device=META)
    return kept


def _keep_one_layer_of_each_kind(stage: Stage) -> dict[int, int]:
    path, first = stage.architecture.family.decoder, dict[Hashable, int]()
    decoder = stage.hf.get_submodule(path)
    types = getattr(decoder.config, "layer_types", None)

    def kind(index: int) -> Hashable:
        parameters = decoder.layers[index].named_parameters()
        return types and types[index], *((name, x.shape, x.requires_grad) for name, x in parameters)

    kept = {index: first.setdefault(kind(index), index) for index in stage.layers}
    drop_modules(stage.hf, [f"{path}.layers.{index}" for index, other in kept.items() if index != other])
    return kept


class _Copied(Architecture):
    """Copies its skeleton, as building or deep-copying the model for each of a hundred ranks would take minutes."""

    unused: set[nn.Module]  # The chunk drops these layers, so they need no copy.

    @classmethod
    def of(cls, model: Architecture, layout: Candidate, chunk: int) -> "_Copied":
        layers = model.skeleton.get_submodule(model.layers)
        unused = set(layers) - {layers[index] for index in layout.layers_of(chunk, model.sizes.layers)}
        twin = object.__new__(cls)
        if model.family.own_forward:  # It empties those layers, and so needs copies of them too.
            twin, unused = object.__new__(_CopiedOwnForward), set()
        vars(twin).update(vars(model), skeleton=model.skeleton, unused=unused)
        return twin

    def build(self) -> Any:
        return _copy_of(self.skeleton, {}, self.unused)


class _CopiedOwnForward(_Copied, OwnForwardArchitecture):
    """The same, for a model that trains through its own `forward`."""


def _copy_of(module: nn.Module, parameters: dict[int, nn.Parameter], unused: set[nn.Module]) -> nn.Module:
    """Returns a copy of the module, in which tied parameters stay tied."""
    twin = object.__new__(type(module))
    vars(twin).update({name: x.copy() if isinstance(x, dict | set) else x for name, x in vars(module).items()})
    for name, x in module._parameters.items():
        if x is not None:
            twin._parameters[name] = parameters.setdefault(id(x), nn.Parameter(x.detach(), x.requires_grad))
    twin._modules = {
        name: x if x is None or x in unused else _copy_of(x, parameters, unused) for name, x in module._modules.items()
    }
    return twin
