"""Builds a rank's stage for an objective, with its reference's. Their weights are zeros until they are loaded."""

import dataclasses
from typing import Any

import torch

from megamm.config import Config
from megamm.config.parallel import RecomputeFlags
from megamm.families.family import COMPONENTS
from megamm.models.architecture import Architecture
from megamm.models.build import build_stage
from megamm.models.layers.routing import Routing
from megamm.models.own_forward.build import build_own_forward_stage
from megamm.models.own_forward.stage import OwnForwardStage
from megamm.models.reference import ReferenceStage
from megamm.models.stage import Stage
from megamm.objectives.objective import Objective
from megamm.parallel.layout import Axis, Layout
from megamm.training.kernels.setup import padding_multiple
from megamm.training.setup.layout_rules import layers_of_chunk


def stage_for(
    config: Config,
    objective: Objective,
    stages: list[int],
    chunk: int,
    device: torch.device,
    groups: Any,
    mcore: Any,
    only_towers: bool = False,
) -> Stage:
    """Builds that chunk of the pipeline. `groups` are Megatron's process groups, and `mcore` its TransformerConfig.

    With `only_towers` it builds, in place of the chunk, its rank's copy of the towers.
    """
    model, reference, layout = objective.architecture, objective.reference, layout_of(config, groups)

    def new[S: Stage](kind: type[S], architecture: Architecture, hf: Any) -> S:
        if only_towers:
            copy = kind(mcore, hf, architecture, range(0), False, False, groups, layout)
            copy.holds_towers = True
            return copy
        layers = layers_of_chunk(stages, chunk, architecture.sizes.layers)
        return kind(mcore, hf, architecture, layers, chunk == 0, chunk == len(stages) - 1, groups, layout)

    def for_objective[S: Stage](kind: type[S]) -> S:
        stage = new(kind, model, model.build())
        stage.needs, stage.score = objective.needs, objective.scores
        if "aux_loss" in objective.coefficients:
            others = groups.tp_cp if model.sizes.splits_sequence else groups.cp  # the ranks that route other tokens
            stage.routing = Routing(model.mixtures, objective.coefficients, layout, others, device)
        return stage

    if model.family.own_forward:
        build_own_forward_stage(own := for_objective(OwnForwardStage), config, device)
        return own
    build_stage(stage := for_objective(Stage), config, device, model.sizes.vocabulary)
    if reference is None:
        return stage

    if reference.start is None:  # It runs the stage's own modules, with their adapters off.
        beside = new(ReferenceStage, model, stage.hf)
        beside.vocabulary, beside.shares_inputs = stage.vocabulary, reference.shares_inputs
    else:
        beside = new(ReferenceStage, reference.architecture, reference.architecture.build()).eval()
        build_stage(beside, _frozen(config), device, reference.vocabulary_to_cut(model))
    stage.run_beside(beside)
    return stage


def _frozen(config: Config) -> Config:
    """Returns the configuration of a model that has no backward pass."""
    config = config.with_values(freeze=COMPONENTS, tp_regather=False, torch_fsdp2_reshard_after_forward=True)
    return dataclasses.replace(config, recompute=RecomputeFlags())


def layout_of(config: Config, groups: Any) -> Layout:
    axes = {name: getattr(groups, name) for name in ("tp", "cp", "pp", "dp", "ep")}
    return Layout(
        **{name: Axis(group.rank(), group.size()) for name, group in axes.items()},
        sequence_parallel=config.parallel.sequence_parallel and config.parallel.tp > 1,
        cp_comm_type=config.parallel.cp_comm_type,
        fsdp=config.sharding.fsdp,
        fsdp_replicas=config.sharding.replicas,
        expert_replicas=config.sharding.expert_replicas,
        pad_to=padding_multiple(config),
    )
