"""Gives stock layers the run's kernels, and makes them keep less. The arithmetic stays theirs."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from megamm.families.decoder_plan import DecoderPlan
from megamm.families.mixtures import find_mixtures
from megamm.kernels.choice import Fp8, active
from megamm.kernels.engine import FP8_MULTIPLE, EngineLinear
from megamm.kernels.linear import linear
from megamm.models.layers.attention_block import join_attention
from megamm.models.layers.joined import JoinedProjections, can_join
from megamm.models.layers.mlp import adapt_mlp
from megamm.models.layers.stock_eager import replace_plain_norms
from megamm.models.layers.stock_fusion import fuse_norms_and_rope
from megamm.models.recompute import recompute_elementwise


def adapt_decoder_layer(
    layer: nn.Module, plan: DecoderPlan, known: bool, in_place: bool, lean: bool
) -> list[JoinedProjections]:
    """Returns the projections that now run as one. `known` says that the tests hold this class of layer to plain HF.

    If `lean`, the norms keep only their input, and the MLP only its two projections: a third less in all.
    """
    kernels, joined = active(), []

    def join(block: nn.Module, names: Sequence[str]) -> JoinedProjections | None:
        if len(names) == 1 or kernels.engine_linear or not can_join(block, names):
            return None
        joined.append(JoinedProjections(block, names, in_place, kernels.fp8))
        return joined[-1]

    fuse_norms_and_rope(layer, kernels.fixed_shapes)
    replaced = replace_plain_norms(layer) if known and not kernels.compiled else []
    if lean and not kernels.compiled:  # A compiled norm keeps no more than that anyway, and nor does a replaced one.
        for name, norm in layer.named_children():
            if name.endswith("norm") and norm not in replaced:
                norm.forward = functools.partial(recompute_elementwise, norm.forward)
    if known and plan.linear_attention_of(layer) is None:
        attention = layer.get_submodule(plan.attention)
        if projections := join(attention, (plan.query, *plan.key_value)):
            join_attention(attention, projections, plan)
    routers = {module for one in find_mixtures(layer) if one.router for module in one.router.modules()}
    linears = [module for module in _linear_layers(layer) if module not in routers]  # No choice is made in FP8.
    if (known or len(plan.mlp_inputs) == 2) and plan.experts_of(layer) is None and not plan.inferred:
        mlp = layer.get_submodule(plan.mlp)
        down = mlp.get_submodule(plan.mlp_output)
        # Recomputation stops before our own matmul, but would repeat Transformer Engine's.
        has_our_matmul = down in linears and not (kernels.engine_linear and kernels.fp8)
        if has_our_matmul:
            linears.remove(down)
            _use_linear_kernel(down, in_place, kernels.fp8)
        adapt_mlp(mlp, plan, join(mlp, plan.mlp_inputs), lean and has_our_matmul)
    for module in linears:
        _use_linear_kernel(module, in_place, kernels.fp8, kernels.engine_linear)
    return joined


def adapt_whole(root: nn.Module) -> None:
    """Adapts a tower or a draft, whose shapes vary and whose gradients reach Megatron's buffer through its hooks."""
    fuse_norms_and_rope(root, fixed_shapes=False)
    if active().cpu_matmul != "blas":
        for module in _linear_layers(root):
            _use_linear_kernel(module, in_place=False)


def _linear_layers(root: nn.Module) -> list[nn.Module]:
    return [module for module in root.modules() if type(module) is nn.Linear or hasattr(module, "adds_bias")]


def _use_linear_kernel(module: Any, in_place: bool, fp8: Fp8 | None = None, engine: bool = False) -> None:
    needs_padding = fp8 and any(size % FP8_MULTIPLE for size in module.weight.shape)
    run: Any = functools.partial(linear, in_place=in_place, fp8=fp8)
    if engine and not needs_padding:  # Only torch's FP8 pads.
        run = EngineLinear(in_place, fp8)
    module.forward = functools.partial(_linear, module, run)


def _linear(module: Any, run: Any, x: torch.Tensor) -> torch.Tensor:
    return run(x, module.weight, module.bias if getattr(module, "adds_bias", True) else module.bias * 0)
