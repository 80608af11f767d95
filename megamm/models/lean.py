"""Makes stock layers keep and move less, with the same arithmetic."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from megamm.families.decoder_plan import DecoderPlan

# Only element-wise work is repeated: recomputation stops at the last saved tensor, before any matmul.
_cheap_again = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def make_lean(layer: nn.Module, plan: DecoderPlan, in_place: bool) -> None:
    """The norms keep only their input, and the MLP only its two projections: a third less in all."""
    for norm in (module for name, module in layer.named_children() if name.endswith("norm")):
        norm.forward = functools.partial(_cheap_again, norm.forward)
    if len(plan.mlp_inputs) == 2 and plan.experts_of(layer) is None and not plan.inferred:
        mlp = layer.get_submodule(plan.mlp)
        gate, up, act, down = map(mlp.get_submodule, (*plan.mlp_inputs, plan.mlp_activation, plan.mlp_output))
        mlp.forward = functools.partial(_gated_mlp, gate, up, act, down)
    # The blocks' output projections stay as they are, for tensor parallelism and for the recomputation to stop at.
    inputs = {f"{plan.attention}.{name}" for name in (plan.query, *plan.key_value)}
    inputs |= {f"{plan.mlp}.{name}" for name in plan.mlp_inputs}
    for name, linear in layer.named_modules():
        if in_place and name in inputs and type(linear) is nn.Linear and linear.weight.requires_grad:
            _accumulate_in_place(linear)


def _gated_mlp(gate: nn.Module, up: nn.Module, act: nn.Module, down: nn.Module, x: torch.Tensor) -> torch.Tensor:
    drops = any(getattr(adapter, "dropout", 0) for adapter in down.children())
    return _cheap_again(lambda gates, values: down(act(gates) * values), gate(x), up(x), preserve_rng_state=drops)


def return_freed_memory(layers: Sequence[nn.Module]) -> None:
    """For a CPU. glibc seldom reuses the holes between saved activations, which nearly doubles their footprint."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):

        def after_layer(*_: Any) -> None:
            trim(0)

        for layer in layers[7::8]:  # seldom, as the pages must be faulted in again
            layer.register_forward_hook(after_layer)


def _accumulate_in_place(linear: nn.Module) -> None:
    """The matmul adds the weight's gradient to Megatron's buffer itself, so it never exists as a tensor."""
    linear.forward = lambda x: _AccumulatingLinear.apply(x, linear.weight, linear.bias)


class _AccumulatingLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: Any, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.main_grad = weight.main_grad
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.flatten(0, -2)
        ctx.main_grad.addmm_(rows.T, x.flatten(0, -2))
        return (
            grad @ weight if ctx.needs_input_grad[0] else None,
            None,
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )
