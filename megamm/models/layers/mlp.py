"""The gated MLP, with its activation and its product as one region, of which the result need not be kept."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.activations import SiLUActivation

from megamm.families.decoder_plan import DecoderPlan
from megamm.kernels.choice import active
from megamm.kernels.eager.gating import silu_gate
from megamm.kernels.fusion import fused
from megamm.models.layers.joined import JoinedProjections
from megamm.models.recompute import recompute_elementwise

from megatron.core.utils import ensure_params_ready


def adapt_mlp(mlp: nn.Module, plan: DecoderPlan, joined: JoinedProjections | None, lean: bool) -> None:
    """Gives the MLP that forward pass. If `lean`, the backward pass computes the input of the last matmul again."""
    activation, down = mlp.get_submodule(plan.mlp_activation), mlp.get_submodule(plan.mlp_output)
    projections: list[Callable[..., torch.Tensor]] = [mlp.get_submodule(name) for name in plan.mlp_inputs]
    gate_is_first = True
    if joined is not None:
        projections, gate_is_first = [joined], joined.names[0] == plan.mlp_inputs[0]
    mlp.forward = functools.partial(_forward, projections, gate_is_first, activation, down, lean)


def _forward(
    projections: list[Any], gate_is_first: bool, activation: nn.Module, down: nn.Module, lean: bool, x: torch.Tensor
) -> torch.Tensor:
    def finish(*projected: torch.Tensor) -> torch.Tensor:
        ensure_params_ready(activation.parameters())  # The region runs it without its hooks.
        if len(projected) == 1 and type(activation) in (nn.SiLU, SiLUActivation) and not active().compiled:
            return down(silu_gate(projected[0], gate_is_first))
        return down(_gate(activation, gate_is_first, *projected))

    projected = [project(x) for project in projections]
    if not (lean and torch.is_grad_enabled()):
        return finish(*projected)
    drops = any(getattr(adapter, "dropout", 0) for adapter in down.children())
    return recompute_elementwise(finish, *projected, preserve_rng_state=drops)


@fused(None, None, 1, 1, padded=True)
def _gate(activation: nn.Module, gate_is_first: bool, *projected: torch.Tensor) -> torch.Tensor:
    """Returns activation(gate) * up, from two tensors [1, S, I] or one [1, S, 2 * I]."""
    first, second = projected if len(projected) == 2 else projected[0].chunk(2, -1)
    gates, values = (first, second) if gate_is_first else (second, first)
    return type(activation).forward(activation, gates) * values
