"""Builds this rank's `Stage`. The order below is the order in which the parallelisms nest."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from megamm.families.decoder_plan import DecoderPlan
from megamm.families.family import Family
from megamm.families.skeleton import DecoderSizes, build_skeleton
from megamm.models.attention import use_packed_attention
from megamm.models.lean import accumulate_in_place, keep_fewer_activations, return_freed_memory
from megamm.models.recompute import Recompute, recompute_together
from megamm.models.stage import Stage
from megamm.parallel.fsdp import shard_fully
from megamm.parallel.layout import Layout
from megamm.parallel.pipeline import drop_modules
from megamm.parallel.tensor import TensorSharder

from megatron.core.process_groups_config import ProcessGroupCollection


@dataclass(frozen=True)
class ModelOptions:
    hf_config: Any
    family: Family
    plan: DecoderPlan
    device: torch.device
    dtype: torch.dtype
    frozen: frozenset[str]
    recompute: Recompute
    reshard_after_forward: bool
    overlaps_reduction: bool


def build_stage(
    options: ModelOptions,
    config: Any,
    groups: ProcessGroupCollection,
    layout: Layout,
    layers: range,
    pre_process: bool,
    post_process: bool,
) -> Stage:
    """Nothing takes memory before the last step, and then only this rank's pieces, as zeros."""
    family, sizes = options.family, DecoderSizes.of(options.hf_config)
    hf = build_skeleton(options.hf_config)
    decoder, embedding = hf.get_submodule(family.decoder), hf.get_input_embeddings()
    embedding_path = next(path for path, module in hf.named_modules() if module is embedding)
    tied = hf.get_submodule(family.head).weight is embedding.weight
    use_packed_attention(decoder)

    absent = [f"{family.decoder}.layers.{index}" for index in range(sizes.layers) if index not in layers]
    if not pre_process:
        absent += [path for paths in family.components.values() for path in paths]
    if not post_process:
        absent.append(f"{family.decoder}.norm")
    # A tied head is the embedding, so the last stage keeps that instead.
    ends = {embedding_path: pre_process or (tied and post_process), family.head: post_process and not tied}
    drop_modules(hf, absent + [path for path, kept in ends.items() if not kept])
    _set_training_and_dtype(hf, options, layout)

    own_layers = [decoder.layers[index] for index in layers]
    # In place needs a buffer of the weights' dtype, and hides gradients from the hooks that start a reduction.
    in_place = options.dtype == torch.float32 and not layout.fsdp and not options.overlaps_reduction
    recomputed = _apply_recompute(hf, own_layers, options)

    sharder = TensorSharder(groups.tp, layout.sequence_parallel)
    vocabulary = range(sizes.vocabulary)
    if layout.tp.size > 1:
        for layer in own_layers:
            sharder.shard_layer(layer, options.plan, sizes, recomputed=layer in recomputed)
        for path in (path for path, kept in ends.items() if kept):
            vocabulary = sharder.shard_vocabulary(hf.get_submodule(path))
        if layout.sequence_parallel:
            sharder.summed.update(decoder.norm.parameters())
    if "mlp" not in options.recompute.modules:
        for layer in (layer for layer in own_layers if layer not in recomputed):
            _make_lean(layer, options.plan, in_place)
    if options.device.type == "cpu":
        return_freed_memory(own_layers)
        embedding.sparse = in_place  # or each micro-batch fills a table of zeros
    cuts = {name: sharder.cuts[p] for name, p in hf.named_parameters() if p in sharder.cuts}
    summed = {name for name, p in hf.named_parameters() if p in sharder.summed}

    stage = Stage(
        config,
        hf,
        family,
        groups,
        layout,
        pre_process=pre_process,
        post_process=post_process,
        embedding_path=embedding_path,
        tied=tied,
        vocabulary=vocabulary,
        cuts=cuts,
        recompute_attention="core_attn" in options.recompute.modules,
        accumulates_in_place=in_place,
    )
    if layout.fsdp:
        shard_fully(stage, groups, layout, options.device, options.dtype, options.reshard_after_forward)
    _materialize(stage, options.device)
    _describe_to_megatron(stage, summed)
    return stage


def _set_training_and_dtype(hf: nn.Module, options: ModelOptions, layout: Layout) -> None:
    for name, parameter in hf.named_parameters():
        parameter.requires_grad = options.family.component_of(name) not in options.frozen
        # Under FSDP the fp32 shards are the master weights, and are cast as they are gathered.
        if not (layout.fsdp and parameter.requires_grad):
            parameter.data = parameter.data.to(options.dtype)


def _apply_recompute(hf: nn.Module, layers: list[nn.Module], options: ModelOptions) -> set[nn.Module]:
    """Returns the decoder layers that are recomputed whole."""
    groups = options.recompute.groups(layers)
    for group in groups:
        recompute_together(group)
    if options.recompute.method is not None:
        for name, module in hf.named_modules():
            in_tower = options.family.component_of(name) not in ("language", *options.frozen)
            if in_tower and isinstance(module, GradientCheckpointingLayer):
                recompute_together([module])
    if "mlp" in options.recompute.modules:
        for layer in layers:
            recompute_together([layer.get_submodule(options.plan.mlp)])
    return {layer for group in groups for layer in group}


def _make_lean(layer: nn.Module, plan: DecoderPlan, in_place: bool) -> None:
    keep_fewer_activations(layer, plan)
    # The blocks' output projections stay as they are, for tensor parallelism and for the recomputation to stop at.
    inputs = [f"{plan.attention}.{name}" for name in (plan.query, *plan.key_value)]
    inputs += [f"{plan.mlp}.{name}" for name in plan.mlp_inputs]
    for linear in map(layer.get_submodule, inputs):
        if in_place and linear.get_parameter("weight").requires_grad:
            accumulate_in_place(linear)


def _materialize(stage: Stage, device: torch.device) -> None:
    stage._apply(lambda tensor: torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.to(device))
    stage.placed = True


def _describe_to_megatron(stage: Stage, summed: set[str]) -> None:
    """Megatron reads these attributes to reduce gradients, and to count each value once in their norm."""
    for name, parameter in stage.hf.named_parameters():
        in_tower = stage.family.component_of(name) != "language"  # each TP rank runs it on other media
        vars(parameter).update(
            hf_name=name,
            tensor_model_parallel=name in stage.cuts,
            sum_gradients_across_tp_domain=in_tower or name in summed,
        )
    if stage.share_embeddings_and_output_weights and stage.pre_process != stage.post_process:
        vars(stage.head_weight).update(shared_embedding=True, shared=stage.post_process)
