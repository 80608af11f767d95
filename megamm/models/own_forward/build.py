"""Cuts a stage of a model that trains through its own `forward` down to this rank's part."""

import functools

import torch
from torch import nn
from transformers import PreTrainedModel

from megamm.compat.stock_kernels import use_torch_linear_attention
from megamm.config import Config
from megamm.models.layers.experts import prepare_experts
from megamm.models.lora.adapter import apply_adapters
from megamm.models.lora.token_rows import apply_rows
from megamm.models.offload.layers import offload_activations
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
    _apply_lora(stage)
    layers = [stage.hf_layers[number] for number in stage.layers]
    in_runs = {layer for run in config.recompute.runs(layers) for layer in run}
    for layer in layers:
        _prepare_layer(stage, layer, sharder, config, layer in in_runs)
    if config.recompute.is_full:
        for block in stage.trained_tower_blocks():
            block.forward = functools.partial(recomputed, block.forward)
    offload_activations(stage, layers, config, device)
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
    model, dtype, hf = stage.architecture, stage.config.params_dtype, stage.hf
    for name, parameter in hf.named_parameters():
        parameter.requires_grad = model.trains(name, config.optimizer.freeze)
    for name, tensor in (*hf.named_parameters(), *hf.named_buffers()) if config.bf16 else ():
        # Under FSDP the fp32 shards are the master weights, and are cast as they are gathered.
        is_master = stage.layout.fsdp and tensor.requires_grad
        if tensor.dtype == torch.float32 and not is_master and name not in model.in_fp32:
            tensor.data = tensor.data.to(dtype)
    for module in hf.modules():  # as from_pretrained does
        if isinstance(module, PreTrainedModel):
            module.config.dtype = dtype


def _shard_experts(stage: OwnForwardStage, sharder: TensorSharder, config: Config) -> None:
    """Tensor-parallel ranks route the same tokens, and each then sends a part of them to the experts."""
    family, groups = stage.architecture.family, stage.pg_collection
    sharing = groups.tp if stage.layout.tp.size > 1 else None
    sharder.cuts |= prepare_experts(
        stage.hf, family, groups.ep, stage.layout, config.routers.dtype, sharing, config.overlap
    )
    stage.expert_parameters = {name for name, parameter in stage.hf.named_parameters() if parameter in sharder.cuts}
    for mixture in stage.architecture.mixtures if sharing else ():
        sharder.sum_gradients_of(stage.hf.get_submodule(mixture.path))


def _hollow_out_other_stages(stage: OwnForwardStage) -> None:
    """Leaves a tensor without memory for each of theirs. The modules stay, as `forward` reads their attributes."""
    model, in_layers = stage.architecture, f"{stage.architecture.layers}."

    def is_held(name: str) -> bool:
        if any(name in names for names in model.shared_slots):
            return stage.pre_process
        if name.startswith(in_layers):
            return int(name.removeprefix(in_layers).partition(".")[0]) in stage.layers
        if name.startswith(f"{model.head}."):
            return stage.post_process and not (model.is_tied and name == f"{model.head}.weight")
        return stage.pre_process or (stage.post_process and name.startswith(f"{model.head_table}."))

    for name, tensor in stage.hf.state_dict(keep_vars=True).items():
        if not is_held(name):
            path, _, leaf = name.rpartition(".")
            delattr(module := stage.hf.get_submodule(path), leaf)
            vars(module)[leaf] = torch.zeros((), dtype=tensor.dtype, device=stage.device).expand(tensor.shape)


def _apply_lora(stage: OwnForwardStage) -> None:
    if lora := stage.architecture.lora:
        apply_adapters(stage.hf)
        for path, ids in lora.token_rows.items():
            apply_rows(stage.hf.get_submodule(path), ids, stage.vocabulary)


def _prepare_layer(
    stage: OwnForwardStage, layer: nn.Module, sharder: TensorSharder, config: Config, recomputes: bool
) -> None:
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
        take_packs(layer, reaches_all=config.sharding.overlap_grad_reduce)


def _allocate(stage: OwnForwardStage, layers: list[nn.Module], sharder: TensorSharder, config: Config) -> None:
    device, names = stage.device, {parameter: name for name, parameter in stage.hf.named_parameters()}
    stage.cuts = {names[parameter]: cut for parameter, cut in sharder.cuts.items() if parameter in names}
    summed = {names[parameter] for parameter in sharder.summed}
    if stage.layout.fsdp:
        in_fp32 = {x for x, name in names.items() if config.bf16 and name in stage.architecture.in_fp32}
        shard_stage(stage, config.sharding, device, layers if stage.architecture.layers_are_apart else [], in_fp32)

    def placed(tensor: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.to(device)

    slots = stage.hf.named_parameters(remove_duplicate=False)
    twins = {name: names[parameter] for name, parameter in slots if names.get(parameter, name) != name}
    stage._apply(placed)
    for name, first in twins.items():  # A tensor that two modules share stays one.
        path, _, leaf = name.rpartition(".")
        setattr(stage.hf.get_submodule(path), leaf, stage.hf.get_parameter(first))
    stage.placed = True
    _describe_to_megatron(stage, summed)


def _describe_to_megatron(stage: OwnForwardStage, summed: set[str]) -> None:
    """Sets the attributes by which Megatron reduces gradients, and counts each value once in their norm.

    A GPU's attention sums its gradients in no fixed order, so the tensor-parallel ranks' copies of a tower would drift
    apart unless those were averaged. The tables need none of that: their gradients are those of shared sums.
    """
    tables = {f"{path}.weight" for path in stage.architecture.token_tables}
    for name, parameter in stage.hf.named_parameters():
        vars(parameter).update(
            hf_name=name,
            tensor_model_parallel=name in stage.cuts,
            sum_gradients_across_tp_domain=name in summed,
            average_gradients_across_tp_domain=not (name in stage.cuts or name in summed or name in tables),
            allreduce=name not in stage.expert_parameters,
        )
    if stage.share_embeddings_and_output_weights and stage.pre_process != stage.post_process:
        vars(stage.head_parameter).update(shared_embedding=True, shared=stage.post_process)
