"""A rank's stages on the meta device, built as a training run builds them."""

import copy
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import nn

from megamm.commands.plan.layouts import Candidate
from megamm.commands.plan.meta_device import META
from megamm.commands.plan.workload import Workload
from megamm.models.architecture import Architecture
from megamm.models.distilling import Distillation, Student
from megamm.models.draft.scoring import DraftObjective
from megamm.models.scoring import Objective
from megamm.models.stage import Stage
from megamm.parallel.pipeline import drop_modules
from megamm.training import model_provider
from megamm.training.megatron_config import configure_megatron, set_connection_limit
from megamm.training.model_setup import loss_coefficients


def megatron_config(workload: Workload, layout: Candidate) -> Any:
    """Megatron validates the flags on the way."""
    set_connection_limit(layout.args)
    run = configure_megatron(layout.args, workload.sizes, layout.stages, train_iters=10**9, eval_iters=0)
    return run.model.transformer


def build_chunks(workload: Workload, layout: Candidate, config: Any, groups: Any) -> dict[int, Stage]:
    """The current rank's, by their place in the pipeline."""
    no_weights: Any = SimpleNamespace(to_load=lambda pieces: {}, read=None)
    model = model_provider.Model(workload.model, no_weights)
    teacher = model_provider.Model(workload.teacher, no_weights) if workload.teacher else None
    args, last = copy.copy(layout.args), len(layout.stages) - 1
    args.broadcast_weights = False
    objective = _objective(workload, args)
    skeletons = {id(one): one.skeleton for one in (workload.model, workload.teacher) if one}
    with (
        mock.patch.object(Architecture, "build", lambda one: _copy_of(skeletons[id(one)], {})),
        # The kernels stay those that run anywhere: this machine need not have what the cluster has.
        mock.patch.object(model_provider, "set_up_kernels", lambda *_: None),
    ):
        provider = model_provider.ModelProvider(args, model, teacher, objective, layout.stages, META, groups.pp)
        return {
            chunk: provider(chunk == 0, chunk == last, config, groups, vp_stage)
            for vp_stage, chunk in enumerate(layout.chunks_of(groups.pp.rank()))
        }


def with_teacher(stage: Stage) -> list[Stage]:
    return [stage, stage.teacher] if isinstance(stage, Student) else [stage]


def keep_one_layer_of_each_kind(stage: Stage) -> dict[int, int]:
    """The others would only repeat its work. Returns, for each of the stage's layers, the one that stands for it."""
    path, first = stage.architecture.family.decoder, dict[Hashable, int]()
    decoder = stage.hf.get_submodule(path)
    types = getattr(decoder.config, "layer_types", None)

    def kind(index: int) -> Hashable:
        parameters = decoder.layers[index].named_parameters()
        return types and types[index], *((name, x.shape, x.requires_grad) for name, x in parameters)

    kept = {index: first.setdefault(kind(index), index) for index in stage.share.layers}
    drop_modules(stage.hf, [f"{path}.layers.{index}" for index, other in kept.items() if index != other])
    return kept


def give_gradient_buffers(stage: nn.Module) -> None:
    """As Megatron's data-parallel wrapper would."""
    for parameter in stage.parameters():
        if parameter.requires_grad:
            vars(parameter)["main_grad"] = torch.empty(parameter.shape, device=META)


def _objective(workload: Workload, args: Any) -> Objective:
    shared = min(model.sizes.vocabulary for model in (workload.model, workload.teacher) if model)
    distillation = Distillation(args.kd_ratio, args.kd_temperature, args.kd_loss, shared)
    if args.drafting:
        return DraftObjective({}, distillation if args.kd_ratio else None)
    return Objective(loss_coefficients(args, workload.model), distillation if workload.teacher else None)


def _copy_of(module: nn.Module, parameters: dict[int, nn.Parameter]) -> nn.Module:
    """Building or deep-copying the stock model for each of a hundred ranks would take minutes. Ties are kept."""
    twin = object.__new__(type(module))
    vars(twin).update({name: x.copy() if isinstance(x, dict | set) else x for name, x in vars(module).items()})
    for name, x in module._parameters.items():
        if x is not None:
            twin._parameters[name] = parameters.setdefault(id(x), nn.Parameter(x.detach()))
    twin._modules = {name: None if x is None else _copy_of(x, parameters) for name, x in module._modules.items()}
    return twin
