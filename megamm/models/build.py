"""Cuts a stage of the stock model down to this rank's part, and gives it the run's kernels."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from megamm.config import Config
from megamm.config.parallel import RecomputeFlags
from megamm.families.decoders import norms_of
from megamm.kernels.choice import active
from megamm.models.layers.attention import use_packed_attention
from megamm.models.layers.experts import prepare_experts
from megamm.models.layers.kernels import adapt_decoder_layer
from megamm.models.layers.linear_attention import keep_samples_apart
from megamm.models.layers.residual import fuse_residuals, sum_before
from megamm.models.layers.rope import fix_frequencies
from megamm.models.layers.tp_overlap import overlap_blocks
from megamm.models.lora.adapter import apply_adapters
from megamm.models.lora.token_rows import apply_rows
from megamm.models.offload.layers import offload_activations
from megamm.models.packing import follow_packing, skip_unscored_rows
from megamm.models.recompute import recompute_together
from megamm.models.sharding import shard_stage
from megamm.models.stage import Stage
from megamm.models.towers.kernels import adapt_tower
from megamm.parallel.overlapped_linear import Matmuls
from megamm.parallel.pipeline import drop_modules
from megamm.parallel.tensor import TensorSharder


def build_stage(stage: Stage, config: Config, device: torch.device, vocabulary: int) -> None:
    """Makes the cuts in the order in which they nest. Only the last line takes memory, for this rank's zeros.

    `stage` holds the whole model on the meta device. Its token ids are split as `vocabulary` ids would be.
    """
    _drop_other_stages(stage)  # pipeline parallelism
    _set_training_and_dtype(stage, config.optimizer.freeze)
    fused = _fuse_residuals(stage)
    _run_on_packs(stage)  # context parallelism
    sharder = TensorSharder(stage.pg_collection.tp, stage.layout.sequence_parallel)
    _shard_experts(stage, sharder, config)  # expert parallelism
    if stage.layout.tp.size > 1:
        _shard_tensors(stage, sharder, config, vocabulary)  # tensor and sequence parallelism
    joined = _use_kernels(stage, config, device, fused)
    if _overlaps_tensors(stage, config):
        _overlap_tensors(stage, config, joined)
    _recompute(stage, config.recompute)
    offload_activations(stage, _layers(stage)[: len(stage.layers)], config, device)
    for addition in stage.additions:
        addition.parallelize(stage.hf.get_submodule(addition.path), sharder, config.recompute)
    _apply_lora(stage)
    _allocate(stage, sharder, config, device, joined)  # with FSDP, if asked for


def ends_accumulate_in_place(config: Config, device_type: str) -> bool:
    """Says whether the head and the embedding add their gradients straight into Megatron's buffer.

    The two may be one tensor, which no hook of a reduction can be told to pass over.
    """
    is_reduced_by_hooks = config.sharding.fsdp or config.sharding.overlap_grad_reduce
    adds_bf16_to_fp32 = device_type == "cpu" and not config.sharding.reduce_in_bf16  # token by token, in the embedding
    return not is_reduced_by_hooks and (adds_bf16_to_fp32 or not config.bf16)


def _added_stacks(stage: Stage) -> list[Any]:
    """Returns the added modules that are stock decoders, such as that of multi-token prediction."""
    return [stage.hf.get_submodule(addition.path) for addition in stage.additions if addition.layers]


def _layers(stage: Stage) -> list[nn.Module]:
    """Returns the stage's decoder layers, then those of its added stacks."""
    added = [layer for stack in _added_stacks(stage) for layer in stack.layers]
    return [*(stage.hf_decoder.layers[index] for index in stage.layers), *added]


def _tables(stage: Stage) -> set[str]:
    """Returns the paths of the embedding and of the head, where the stage holds them."""
    model = stage.architecture
    ends = ((model.embedding, stage.pre_process), (model.head_table, stage.post_process))
    return {path for path, is_held in ends if is_held}


def _recomputed_runs(stage: Stage, flags: RecomputeFlags) -> list[Sequence[nn.Module]]:
    if not flags.is_full:
        return []
    layers, own = _layers(stage), len(stage.layers)
    return [*flags.runs(layers[:own]), *([layer] for layer in layers[own:])]


def _recomputed_layers(stage: Stage, flags: RecomputeFlags) -> set[nn.Module]:
    return {layer for run in _recomputed_runs(stage, flags) for layer in run}


def _drop_other_stages(stage: Stage) -> None:
    model, family = stage.architecture, stage.architecture.family
    paths = [*({model.embedding, model.head} - _tables(stage))]
    paths += [f"{family.decoder}.layers.{index}" for index in range(model.sizes.layers) if index not in stage.layers]
    if not stage.holds_towers:
        paths += [path for component in family.components.values() for path in component]
    if not stage.post_process:
        paths += [f"{family.decoder}.norm", *(addition.path for addition in model.additions)]
    drop_modules(stage.hf, paths)


def _set_training_and_dtype(stage: Stage, frozen: Collection[str]) -> None:
    for name, parameter in stage.hf.named_parameters():
        parameter.requires_grad = stage.architecture.trains(name, frozen)
        # Under FSDP the fp32 shards are the master weights, and are cast as they are gathered.
        if not (stage.layout.fsdp and parameter.requires_grad):
            parameter.data = parameter.data.to(stage.config.params_dtype)


def _fuse_residuals(stage: Stage) -> Collection[nn.Module]:
    """Returns the layers whose structure is known, and whose additions now run with their norms."""
    plan = stage.architecture.plan
    known = {layer: norms for layer in _layers(stage) if (norms := norms_of(layer, plan, stage.hf_decoder.config))}
    for layer, norms in known.items():
        fuse_residuals(layer, plan, norms)
    for stack in (stage.hf_decoder, *_added_stacks(stage)):
        sum_before(stack.norm)
    return known


def _run_on_packs(stage: Stage) -> None:
    """Keeps a pack's samples apart, and hands the packing to each block that needs it."""
    plan = stage.architecture.plan
    fix_frequencies(stage.hf_decoder)
    for stack in (stage.hf_decoder, *_added_stacks(stage)):
        use_packed_attention(stack)
    for index, layer in enumerate(_layers(stage), stage.layers.start):
        blocks = []
        if (net := plan.linear_attention_of(layer)) is not None:
            keep_samples_apart(net)
            blocks.append(net)
        elif plan.inferred:  # Some layers hand none of their keyword arguments on.
            blocks.append(layer.get_submodule(plan.attention))
        if layer is _layer_with_few_rows(stage):
            blocks.append(layer.get_submodule(plan.mlp))
        follow_packing(layer, index, blocks)


def _layer_with_few_rows(stage: Stage) -> nn.Module | None:
    """Returns the last layer, if only the head reads its output and its MLP takes any number of rows."""
    model, kernels = stage.architecture, active()
    if not (stage.post_process and stage.layers) or model.added_layers or model.plan.inferred:
        return None
    # Under sequence parallelism, every rank would keep a copy of the gathered rows.
    if stage.layout.sequence_parallel or kernels.fixed_shapes or kernels.fp8 or kernels.engine_linear:
        return None
    last = stage.hf_decoder.layers[stage.layers[-1]]
    return last if model.plan.experts_of(last) is None else None


def _shard_experts(stage: Stage, sharder: TensorSharder, config: Config) -> None:
    family, group = stage.architecture.family, stage.pg_collection.ep
    sharder.cuts |= prepare_experts(stage.hf, family, group, stage.layout, config.routers.dtype, overlap=config.overlap)
    stage.expert_parameters = {name for name, parameter in stage.hf.named_parameters() if parameter in sharder.cuts}


def _shard_tensors(stage: Stage, sharder: TensorSharder, config: Config, vocabulary: int) -> None:
    model = stage.architecture
    recomputed = _recomputed_layers(stage, config.recompute)
    for layer in _layers(stage):
        if _overlaps_tensors(stage, config):  # The transfers are added once the kernels are known.
            sharder.cut_blocks(layer, model.plan, model.sizes)
            sharder.sum_gradients_of(layer)
            continue
        regathers = config.kernels.tp_regather and layer not in recomputed  # A recomputed one keeps no input anyway.
        sharder.shard_layer(layer, model.plan, model.sizes, regathers)
    for path in _tables(stage).intersection(model.token_tables):
        table = stage.hf.get_submodule(path)
        stage.vocabulary = sharder.shard_vocabulary(table, vocabulary)
        sharder.sum_gradients_of(table)  # the rows of added tokens, under LoRA
    if stage.layout.sequence_parallel:
        for module in (stage.hf_decoder.norm, *_added_stacks(stage)):
            sharder.sum_gradients_of(module)


def _overlaps_tensors(stage: Stage, config: Config) -> bool:
    return config.overlap.tp and stage.layout.sequence_parallel


def _overlap_tensors(stage: Stage, config: Config, joined: list[Any]) -> None:
    how = Matmuls(stage.pg_collection.tp, in_place=not stage.layout.fsdp, fp8=active().fp8)
    recomputed = _recomputed_layers(stage, config.recompute)
    for layer in _layers(stage):
        of_mixer = config.kernels.tp_regather and layer not in recomputed  # A recomputed block keeps no gathered rows.
        of_mlp = of_mixer and "mlp" not in config.recompute.selected
        overlap_blocks(layer, stage.architecture.plan, joined, how, regathers=(of_mixer, of_mlp))


def _use_kernels(stage: Stage, config: Config, device: torch.device, fused: Collection[nn.Module]) -> list[Any]:
    """Returns the projections that now run as one matmul, whose weights must lie side by side."""
    model, family, joined = stage.architecture, stage.architecture.family, []
    recomputed = _recomputed_layers(stage, config.recompute)
    for layer in _layers(stage):
        lean = layer not in recomputed and "mlp" not in config.recompute.selected
        joined += adapt_decoder_layer(layer, model.plan, layer in fused, in_place=not stage.layout.fsdp, lean=lean)
    if (last := _layer_with_few_rows(stage)) is not None:
        skip_unscored_rows(last.get_submodule(model.plan.mlp))
    if stage.holds_towers and not family.inferred:
        for path in (*family.components.get("vision", ()), *family.components.get("audio", ())):
            adapt_tower(stage.hf.get_submodule(path))
    stage.accumulates_in_place = ends_accumulate_in_place(config, device.type)
    if device.type == "cpu":
        vars(stage.hf_embedding)["sparse"] = stage.accumulates_in_place  # or each micro-batch fills a table of zeros
    return joined


def _recompute(stage: Stage, flags: RecomputeFlags) -> None:
    if flags.is_full:
        for block in stage.trained_tower_blocks():
            recompute_together([block])
    for run in _recomputed_runs(stage, flags):
        recompute_together(run)
    if "mlp" in flags.selected:
        for layer in _layers(stage):
            recompute_together([layer.get_submodule(stage.architecture.plan.mlp)])
    stage.recompute_attention = "core_attn" in flags.selected


def _apply_lora(stage: Stage) -> None:
    if lora := stage.architecture.lora:
        apply_adapters(stage.hf)
        for path in _tables(stage).intersection(lora.token_rows):
            apply_rows(stage.hf.get_submodule(path), lora.token_rows[path], stage.vocabulary)


def _allocate(stage: Stage, sharder: TensorSharder, config: Config, device: torch.device, joined: list[Any]) -> None:
    names = {parameter: name for name, parameter in stage.hf.named_parameters()}  # before the parameters are replaced
    stage.cuts = {names[parameter]: cut for parameter, cut in sharder.cuts.items()}
    if stage.layout.fsdp:
        shard_stage(stage, config.sharding, device)
    else:
        for projections in joined:
            projections.allocate(device)
    stage._apply(lambda tensor: torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.to(device))
    stage.placed = True
    _describe_to_megatron(stage, {names[parameter] for parameter in sharder.summed})


def _describe_to_megatron(stage: Stage, summed: set[str]) -> None:
    """Sets the attributes by which Megatron reduces gradients, and counts each value once in their norm."""
    for name, parameter in stage.hf.named_parameters():
        in_tower = stage.architecture.family.component_of(name) != "language"  # each TP rank runs it on other media
        vars(parameter).update(
            hf_name=name,
            tensor_model_parallel=name in stage.cuts,
            sum_gradients_across_tp_domain=in_tower or name in summed,
            allreduce=name not in stage.expert_parameters,
        )
    if stage.share_embeddings_and_output_weights and stage.pre_process != stage.post_process:
        vars(stage.head_parameter).update(shared_embedding=True, shared=stage.post_process)
