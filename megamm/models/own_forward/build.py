"""Cuts a stage of a model that trains through its own `forward` down to this rank's part."""

import dataclasses
import functools
import re

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from megamm.compat.stock_kernels import use_torch_linear_attention
from megamm.config import Config
from megamm.families.mixtures import BIAS
from megamm.models.layers.experts import prepare_experts
from megamm.models.lora.adapter import apply_adapters
from megamm.models.own_forward.architecture import OwnForwardArchitecture, keep_score_caps
from megamm.models.own_forward.blocks import Styles, divides, planned_blocks, run_share
from megamm.models.own_forward.context_parallel import TokenSharing
from megamm.models.own_forward.lockstep import take_packs
from megamm.models.own_forward.recompute import recomputed
from megamm.models.own_forward.routers import keep_in_step
from megamm.models.own_forward.rung import TokenCuts, kind_of
from megamm.models.own_forward.stage import OwnForwardStage
from megamm.models.own_forward.tensor_parallel import cut_layer
from megamm.models.sharding import shard_stage
from megamm.parallel.layout import Axis
from megamm.parallel.tensor import TensorSharder


def build_own_forward_stage(stage: OwnForwardStage, config: Config, device: torch.device) -> None:
    """`stage` holds the whole model on the meta device. Only the last line takes memory, for this rank's zeros."""
    stage.device = device
    keep_score_caps(stage.hf)
    if device.type == "cpu":
        stage.hf.set_experts_implementation("eager")  # There the grouped product is no faster, and refuses odd widths.
        use_torch_linear_attention(stage.hf)
    _set_training_and_dtype(stage, config)
    sharder = TensorSharder(stage.pg_collection.tp, sequence_parallel=False)
    if stage.architecture.proven.dispatches_experts:
        _shard_experts(stage, sharder, config)
    _hollow_out_other_stages(stage)
    apply_adapters(stage.hf)
    layers = [stage.hf_layers[number] for number in stage.layers]
    in_runs = {layer for run in config.recompute.runs(layers) for layer in run}
    for layer in layers:
        _prepare_layer(stage, layer, sharder, layer in in_runs)
    if config.recompute.is_full:
        _recompute_towers(stage)
    _allocate(stage, layers, sharder, config)


def shared_blocks(model: OwnForwardArchitecture, layer: nn.Module, ranks: int) -> dict[str, tuple[nn.Module, Styles]]:
    """Returns the layer's outermost blocks of which that many ranks can each compute a share, by their paths."""
    found: dict[str, tuple[nn.Module, Styles]] = {}
    for path, block, styles in planned_blocks(layer, model.config):
        is_inner = any(path.startswith(f"{outer}.") for outer in found)
        if kind_of(path, block) in model.proven.shared_blocks and divides(block, styles, ranks) and not is_inner:
            found[path] = block, styles
    return found


def _set_training_and_dtype(stage: OwnForwardStage, config: Config) -> None:
    dtype, hf = stage.config.params_dtype, stage.hf
    for name, parameter in hf.named_parameters():
        parameter.requires_grad = stage.architecture.trains(name, config.optimizer.freeze)
        # Under FSDP the fp32 shards are the master weights, and are cast as they are gathered.
        if parameter.is_floating_point() and not (stage.layout.fsdp and parameter.requires_grad):
            parameter.data = parameter.data.to(dtype)
    # As from_pretrained does. A buffer that no file holds, such as RoPE's frequencies, keeps its dtype.
    for module in hf.modules():
        if isinstance(module, PreTrainedModel):
            module.config.dtype = dtype
    in_fp32 = "|".join([BIAS.pattern, *(hf._keep_in_fp32_modules_strict or ())])
    for name, buffer in hf.state_dict(keep_vars=True).items():
        if buffer.is_floating_point() and not isinstance(buffer, nn.Parameter) and not re.search(in_fp32, name):
            buffer.data = buffer.data.to(dtype)


def _shard_experts(stage: OwnForwardStage, sharder: TensorSharder, config: Config) -> None:
    """Tensor-parallel ranks route the same tokens, so their experts are copies like any other uncut parameter."""
    layout = dataclasses.replace(stage.layout, tp=Axis())
    sharder.cuts |= prepare_experts(
        stage.hf, stage.architecture.family, stage.pg_collection.ep, layout, config.routers.dtype
    )
    stage.expert_parameters = {name for name, parameter in stage.hf.named_parameters() if parameter in sharder.cuts}


def _hollow_out_other_stages(stage: OwnForwardStage) -> None:
    """Leaves a tensor without memory for each of theirs. The modules stay, as `forward` reads their attributes."""
    model, in_layers = stage.architecture, f"{stage.architecture.layers}."

    def is_held(name: str) -> bool:
        if name.startswith(in_layers):
            return int(name.removeprefix(in_layers).partition(".")[0]) in stage.layers
        if name.startswith(f"{model.head}."):
            return stage.post_process and not (model.is_tied and name == f"{model.head}.weight")
        return stage.pre_process or (stage.post_process and name == f"{model.head_table}.weight")

    for name, tensor in stage.hf.state_dict(keep_vars=True).items():
        if not is_held(name):
            path, _, leaf = name.rpartition(".")
            delattr(module := stage.hf.get_submodule(path), leaf)
            dtype = stage.config.params_dtype if isinstance(tensor, nn.Parameter) else tensor.dtype
            vars(module)[leaf] = torch.zeros((), dtype=dtype, device=stage.device).expand(tensor.shape)


def _prepare_layer(stage: OwnForwardStage, layer: nn.Module, sharder: TensorSharder, recomputes: bool) -> None:
    """Wraps the layer's `forward` from the inside out: tensor, expert and context parallelism, then packs."""
    model, tp, cp = stage.architecture, stage.layout.tp, stage.layout.cp
    cuts = model.proven.token_cuts
    blocks = shared_blocks(model, layer, tp.size) if tp.size > 1 else {}
    mixers = {}
    if cp.size > 1 and isinstance(cuts, TokenCuts):
        found = shared_blocks(model, layer, tp.size * cp.size).items()
        mixers = {path: one for path, one in found if kind_of(path, one[0]) in cuts.mixers}
    if tp.size > 1:
        cut_layer(layer, list(blocks.values()), sharder)
    for path, (block, styles) in (blocks | mixers).items():
        rank, ranks = cp if path in mixers else (0, 1)
        run_share(block, styles, rank, ranks, adds_bias=tp.rank == rank == 0)
    if stage.layout.ep.size > 1:
        keep_in_step(layer, model.sizes.experts_per_token)
    if cp.size > 1:
        assert isinstance(cuts, TokenCuts)
        shared = [block for block, _ in mixers.values()]
        layer.forward = TokenSharing(layer, cuts, shared, stage.pg_collection.cp, recomputes)
    elif recomputes:
        layer.forward = functools.partial(recomputed, layer.forward)
    if model.proven.defers_layers:
        take_packs(layer)


def _recompute_towers(stage: OwnForwardStage) -> None:
    for name, module in stage.hf.named_modules():
        in_tower = stage.architecture.family.component_of(name) != "language"
        is_block = isinstance(module, GradientCheckpointingLayer)
        if in_tower and is_block and any(parameter.requires_grad for parameter in module.parameters()):
            module.forward = functools.partial(recomputed, module.forward)


def _allocate(stage: OwnForwardStage, layers: list[nn.Module], sharder: TensorSharder, config: Config) -> None:
    device, names = stage.device, {parameter: name for name, parameter in stage.hf.named_parameters()}
    stage.cuts = {names[parameter]: cut for parameter, cut in sharder.cuts.items() if parameter in names}
    summed = {names[parameter] for parameter in sharder.summed}
    if stage.layout.fsdp:
        shard_stage(stage, config.sharding, device, layers if stage.architecture.layers_are_apart else [])

    def placed(tensor: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.to(device)

    slots = stage.hf.named_parameters(remove_duplicate=False)
    twins = {name: names[parameter] for name, parameter in slots if names.get(parameter, name) != name}
    stage._apply(placed)
    for name, first in twins.items():  # A tensor that two modules share stays one.
        path, _, leaf = name.rpartition(".")
        setattr(stage.hf.get_submodule(path), leaf, stage.hf.get_parameter(first))
    stage.placed = True
    for name, parameter in stage.hf.named_parameters():
        vars(parameter).update(
            hf_name=name,
            tensor_model_parallel=name in stage.cuts,
            sum_gradients_across_tp_domain=name in summed,
            allreduce=name not in stage.expert_parameters,
        )
    if stage.share_embeddings_and_output_weights and stage.pre_process != stage.post_process:
        vars(stage.head_parameter).update(shared_embedding=True, shared=stage.post_process)
