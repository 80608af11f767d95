"""Gives a tensor-parallel block its gather with its first projections, and its scatter with its last one.

The block keeps its code. The first projections have their results before it calls them, and the last one returns only
this rank's rows, already summed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from megamm.errors import UserError
from megamm.families.decoder_plan import DecoderPlan
from megamm.kernels.choice import active
from megamm.models.layers.joined import JoinedProjections
from megamm.models.layers.reshaped import is_reshaped
from megamm.parallel.overlapped_linear import Matmuls, Operands, Regather, gather_and_project, project_and_scatter

_DELTA_NET_INPUTS = ("in_proj_qkv", "in_proj_b", "in_proj_a", "in_proj_z")


def overlap_blocks(
    layer: nn.Module, plan: DecoderPlan, joined: Sequence[JoinedProjections], how: Matmuls, regathers: Sequence[bool]
) -> None:
    """Takes the place of a `Region` around each of the layer's cut blocks. `regathers` is for the mixer and the MLP."""
    if active().engine_linear:
        raise UserError("--tp-comm-overlap runs torch's matmuls. Remove it, or give --transformer-impl local.")
    inputs: Sequence[str]
    if (mixer := plan.linear_attention_of(layer)) is not None:
        inputs, output = _DELTA_NET_INPUTS, "out_proj"
    else:
        mixer, output = layer.get_submodule(plan.attention), plan.attention_output
        inputs = (*plan.before_heads, plan.query, *plan.key_value)
    _OverlappedBlock(mixer, inputs, output, joined, how, regathers[0])
    if plan.experts_of(layer) is None:
        _OverlappedBlock(layer.get_submodule(plan.mlp), plan.mlp_inputs, plan.mlp_output, joined, how, regathers[1])


class _OverlappedBlock:
    """It is inside the block's `forward`, so that a recomputation repeats all of it."""

    def __init__(
        self,
        block: nn.Module,
        inputs: Sequence[str],
        output: str,
        joined: Sequence[JoinedProjections],
        how: Matmuls,
        regathers: bool,
    ) -> None:
        self._block, self._stock, self._how, self._regathers = block, block.forward, how, regathers
        self._output: Any = block.get_submodule(output)
        self._inputs = [one for one in joined if one.block is block]
        self._regather: Regather | None = None
        self._scattered: list[torch.Tensor] | None = None  # during a call of the block
        apart = set(inputs).difference(*(one.names for one in self._inputs))
        for name, linear in block.named_children():
            # Latent attention's later projections are narrower, and read no gathered rows.
            if name in apart and isinstance(linear, nn.Linear) and linear.in_features == self._output.out_features:
                self._inputs.append(JoinedProjections(block, [name], how.in_place, how.fp8))
                vars(linear).update(forward=self._inputs[-1], adds_adapter=True)
        vars(self._output).update(forward=self._project_and_scatter, adds_adapter=True)
        block.forward = self._forward

    def _forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        rows = hidden_states.squeeze(0)
        whole, *projected = gather_and_project(rows, [one.operands() for one in self._inputs], self._how)
        for one in reversed(self._inputs):
            one.ahead = whole, projected.pop()
        trains = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self._block.parameters())
        self._regather = regather = Regather(whole, self._how.group) if self._regathers and trains else None
        scattered: list[torch.Tensor] = []
        self._scattered = scattered
        try:
            output = self._stock(whole[None], *args, **kwargs)
        finally:
            self._regather = self._scattered = None
            for one in self._inputs:
                one.ahead = None
        hidden = output[0] if isinstance(output, tuple) else output
        if len(scattered) != 1 or not is_reshaped(hidden, scattered[0]) or hidden.shape != hidden_states.shape:
            raise UserError(
                f"--tp-comm-overlap: {type(self._block).__name__} computes more after its last projection. Remove it."
            )
        if regather is not None:
            hidden = regather.free(hidden, rows)
        return (hidden, *output[1:]) if isinstance(output, tuple) else hidden

    def _project_and_scatter(self, x: torch.Tensor) -> torch.Tensor:
        linear, rows = self._output, x.reshape(-1, x.shape[-1])
        adapter = getattr(linear, "weight_lora", None)
        update = adapter(rows) if adapter is not None and adapter.is_on else None
        bias = linear.bias if linear.bias is None or linear.adds_bias else linear.bias * 0
        own = project_and_scatter(rows, Operands([linear.weight], bias), update, self._how, self._regather)
        if self._scattered is not None:
            self._scattered.append(own)
        return own.view(*x.shape[:-2], *own.shape)
