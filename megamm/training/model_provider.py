"""Builds and loads the stages that Megatron asks for."""

import dataclasses
import functools
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from megamm.checkpoint.optimizer_state import OptimizerState, Pieces
from megamm.checkpoint.run_weights import RunWeights
from megamm.compat.skipped_gradients import reduce_after_backward
from megamm.families.family import COMPONENTS
from megamm.models.architecture import Architecture
from megamm.models.build import ModelOptions, build_stage
from megamm.models.distilling import Student, teach
from megamm.models.draft.stage import TargetStage
from megamm.models.recompute import Recompute
from megamm.models.scoring import Objective
from megamm.models.stage import Stage
from megamm.parallel.layout import Axis, Layout
from megamm.parallel.transfer import fill, fill_from_rank_0
from megamm.training.kernel_setup import padding_multiple, set_up_kernels
from megamm.training.model_setup import compute_dtype

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training.callbacks import Callback, CallbackContext


def current_layout(args: Namespace) -> Layout:
    """Valid once Megatron has built its process groups."""
    groups = ProcessGroupCollection.use_mpu_process_groups()
    axes = (groups.tp, groups.cp, groups.pp, groups.dp, groups.ep)
    tp, cp, pp, dp, ep = (Axis(group.rank(), group.size()) for group in axes)
    return Layout(
        tp,
        cp,
        pp,
        dp,
        ep,
        sequence_parallel=args.sequence_parallel and tp.size > 1,
        cp_comm_type=args.cp_comm_type[0],
        fsdp=args.use_torch_fsdp2,
        fsdp_replicas=args.num_distributed_optimizer_instances,
        pad_to=padding_multiple(args),
    )


@dataclass(frozen=True)
class Model:
    """A model, and where its values come from."""

    architecture: Architecture
    weights: RunWeights


class ModelProvider(Callback):
    def __init__(
        self,
        args: Namespace,
        model: Model,
        teacher: Model | None,
        objective: Objective,
        layers: list[int],
        device: torch.device,
        group: dist.ProcessGroup,
    ) -> None:
        set_up_kernels(args, device, model.architecture.sizes.hidden)
        self.stages: list[Stage] = []
        self.architecture, self.objective = model.architecture, objective
        self._args, self._model, self._teacher, self._layers, self._group = args, model, teacher, layers, group
        self._options = ModelOptions(
            architecture=model.architecture,
            device=device,
            dtype=compute_dtype(args),
            frozen=frozenset(args.freeze),
            recompute=_recompute(args),
            reshard_after_forward=args.torch_fsdp2_reshard_after_forward,
            overlaps_reduction=args.overlap_grad_reduce,
            score=objective,
            balance_coefficient=objective.coefficients.get("aux_loss"),
            vocabulary=model.architecture.sizes.vocabulary,
            stage_class=TargetStage if model.architecture.draft else Student if teacher else Stage,
        )

    @functools.cached_property
    def layout(self) -> Layout:
        return current_layout(self._args)

    def __call__(
        self,
        pre_process: bool,
        post_process: bool,
        config: Any,
        pg_collection: Any,
        vp_stage: int | None = None,
    ) -> Stage:
        chunk = (vp_stage or 0) * self.layout.pp.size + self.layout.pp.rank

        def build(model: Model, options: ModelOptions) -> Stage:
            """A teacher's layers are divided in the student's proportions."""
            depth, whole = model.architecture.sizes.layers, sum(self._layers)
            layers = range(*(sum(self._layers[:edge]) * depth // whole for edge in (chunk, chunk + 1)))
            stage = build_stage(options, config, pg_collection, self.layout, layers, pre_process, post_process)
            self._load(model.weights, stage.pieces())
            return stage

        self.stages.append(stage := build(self._model, self._options))
        if self._teacher and isinstance(stage, Student):
            stage.learn_from(build(self._teacher, self._options_of_teacher(self._teacher)))
        return stage

    def _options_of_teacher(self, teacher: Model) -> ModelOptions:
        return dataclasses.replace(
            self._options,
            architecture=teacher.architecture,
            frozen=frozenset(COMPONENTS),
            recompute=Recompute(),
            reshard_after_forward=True,
            score=teach,
            balance_coefficient=None,
            stage_class=Stage,
        )

    def on_data_init_start(self, context: CallbackContext) -> None:
        for model, stage in zip(context.model, self.stages, strict=True):
            reduce_after_backward(model, stage.tower_parameters)
        self.optimizer = OptimizerState(context.optimizer, self.stages)
        if self._args.bf16:  # Megatron made the masters from rounded weights.
            self._load(self._model.weights, self.optimizer.masters_to_load())

    def _load(self, weights: RunWeights, pieces: Pieces) -> None:
        if self._args.broadcast_weights:
            fill_from_rank_0(weights.to_load(pieces), weights.read, self._group)
        else:
            fill(weights.to_load(pieces), weights.read)


def _recompute(args: Namespace) -> Recompute:
    if args.recompute_granularity == "full":
        return Recompute(args.recompute_method or "uniform", args.recompute_num_layers or 1)
    if args.recompute_granularity == "selective" or args.recompute_activations:
        return Recompute(modules=tuple(args.recompute_modules or ["core_attn"]))
    return Recompute()
