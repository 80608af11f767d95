"""Gives stock layers the run's kernels, and makes them keep less. The arithmetic stays theirs."""

import functools
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from megamm.families.decoder_plan import DecoderPlan
from megamm.kernels.choice import Fp8, active
from megamm.kernels.engine import FP8_MULTIPLE, EngineLinear
from megamm.kernels.fusion import fused
from megamm.kernels.linear import linear
from megamm.models.stock_fusion import fuse_norms_and_rope

# Only element-wise work is repeated: recomputation stops at the last saved tensor, before any matmul.
_cheap_again = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def adapt_decoder_layer(layer: nn.Module, plan: DecoderPlan, in_place: bool, lean: bool) -> None:
    """If `lean`, the norms keep only their input, and the MLP only its two projections: a third less in all."""
    kernels = active()
    fuse_norms_and_rope(layer, kernels.fixed_shapes)
    if lean and not kernels.compiled:  # A compiled norm keeps no more than that anyway.
        for norm in (module for name, module in layer.named_children() if name.endswith("norm")):
            norm.forward = functools.partial(_cheap_again, norm.forward)
    if len(plan.mlp_inputs) == 2 and plan.experts_of(layer) is None and not plan.inferred:
        mlp = layer.get_submodule(plan.mlp)
        gate, up, act, down = map(mlp.get_submodule, (*plan.mlp_inputs, plan.mlp_activation, plan.mlp_output))
        if not (kernels.engine_linear and kernels.fp8):  # Recomputation would repeat Transformer Engine's matmul.
            _use_linear_kernels(down, in_place, kernels.fp8)
        tokens = None if kernels.fixed_shapes else 1
        gating = functools.partial(fused(None, tokens, tokens)(_gate), act)
        mlp.forward = functools.partial(_gated_mlp, gate, up, gating, down, lean and "forward" in vars(down))
    _use_linear_kernels(layer, in_place, kernels.fp8, kernels.engine_linear)


def adapt_whole(root: nn.Module) -> None:
    """For a tower or a draft, whose shapes vary and whose gradients reach Megatron's buffer through its hooks."""
    fuse_norms_and_rope(root, fixed_shapes=False)
    if active().cpu_matmul != "blas":
        _use_linear_kernels(root, in_place=False)


def _use_linear_kernels(root: nn.Module, in_place: bool, fp8: Fp8 | None = None, engine: bool = False) -> None:
    """For the linear layers that have no forward of ours yet."""
    for module in root.modules():
        if not (type(module) is nn.Linear or hasattr(module, "adds_bias")) or "forward" in vars(module):
            continue
        needs_padding = fp8 and any(size % FP8_MULTIPLE for size in module.get_parameter("weight").shape)
        run: Any = functools.partial(linear, in_place=in_place, fp8=fp8)
        if engine and not needs_padding:  # Only torch's FP8 pads.
            run = EngineLinear(in_place, fp8)
        vars(module)["forward"] = functools.partial(_linear, module, run)


def _linear(module: Any, run: Any, x: torch.Tensor) -> torch.Tensor:
    return run(x, module.weight, module.bias if getattr(module, "adds_bias", True) else module.bias * 0)


def _gate(act: nn.Module, gates: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return act(gates) * values


def _gated_mlp(gate: Any, up: Any, gating: Any, down: nn.Module, lean: bool, x: torch.Tensor) -> torch.Tensor:
    def finish(gates: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return down(gating(gates, values))

    if not (lean and torch.is_grad_enabled()):
        return finish(gate(x), up(x))
    drops = any(getattr(adapter, "dropout", 0) for adapter in down.children())
    return _cheap_again(finish, gate(x), up(x), preserve_rng_state=drops)
