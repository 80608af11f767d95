"""The attention block on a joined QKV matmul, with all that lies between that and the attention as one region.

Models differ there: in their norms of Q and K, their RoPE and their output gate. So the region is the stock `forward`,
run without its projections and with an attention function that only takes note of its arguments.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface

from megamm.families.decoder_plan import DecoderPlan
from megamm.kernels.choice import active
from megamm.kernels.fusion import fused
from megamm.models.layers.joined import JoinedProjections
from megamm.models.layers.stock_eager import forward_with_eager_rope

from megatron.core.utils import ensure_params_ready

_NOTING = "megamm_noting"


def join_attention(attention: Any, projections: JoinedProjections, plan: DecoderPlan) -> None:
    AttentionInterface.register(_NOTING, _note_arguments)
    block = _Block(attention, projections, plan)
    attention.forward = block.forward


class _Block:
    def __init__(self, attention: Any, projections: JoinedProjections, plan: DecoderPlan) -> None:
        self.attention, self.projections, self.plan = attention, projections, plan
        self.config = copy.copy(attention.config)
        self.config._attn_implementation = _NOTING
        self.is_compiled = active().compiled
        self.stock = type(attention).forward if self.is_compiled else forward_with_eager_rope(attention)
        linears = (*projections.names, plan.attention_output)
        self.norms = {name: module for name, module in attention.named_children() if name not in linears}

    def forward(
        self, hidden_states: torch.Tensor, *, position_embeddings: tuple[torch.Tensor, ...], packing: Any, **_: Any
    ) -> tuple[torch.Tensor, None]:
        attention, projected = self.attention, self.projections(hidden_states)  # [1, S, V + K + Q]
        ensure_params_ready(parameter for norm in self.norms.values() for parameter in norm.parameters())
        heads, options, gate = _heads(self, projected, *position_embeddings)
        attend = AttentionInterface()[attention.config._attn_implementation]
        query, key, value = (x.transpose(1, 2) for x in heads)
        attended = attend(attention, query, key, value, None, packing=packing, **options)[0].flatten(2)
        output = attention.get_submodule(self.plan.attention_output)
        return output(attended if gate is None else attended * gate), None


@fused(None, 1, -2, -2, padded=True)
def _heads(
    block: _Block, projected: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[tuple[torch.Tensor, ...], dict[str, Any], torch.Tensor | None]:
    """Returns Q, K and V, each [1, S, heads, head_dim]; the attention's options; and its output's gate, if any."""
    module = _WithoutProjections(block, projected)
    gate, _ = block.stock(module, projected, position_embeddings=(cos, sin), attention_mask=None)
    # In the layout of the attention's gradients, which torch would otherwise copy before the backward region.
    query, key, value = (x.transpose(1, 2) for x in module.heads)
    # As a view, V would keep all of `projected` alive, and its gradient would be padded and added outside the region.
    heads = (query.contiguous(), key.contiguous(), value.clone(memory_format=torch.contiguous_format))
    return heads, module.options, gate if block.plan.gated_query else None


class _WithoutProjections:
    """Stands for the attention module in its stock `forward`. The norms run without their hooks."""

    heads: tuple[torch.Tensor, ...]
    options: dict[str, Any]

    def __init__(self, block: _Block, projected: torch.Tensor) -> None:
        self._attention, self.config, self.is_gated = block.attention, block.config, block.plan.gated_query
        self._parts: dict[str, Callable[..., Any]] = {block.plan.attention_output: lambda attended: attended}
        for name, columns in zip(block.projections.names, projected.split(block.projections.widths, -1), strict=True):
            self._parts[name] = functools.partial(_given, columns)
        for name, norm in block.norms.items():
            self._parts[name] = functools.partial(_normalized, norm) if block.is_compiled else norm.forward

    def __getattr__(self, name: str) -> Any:
        return self._parts[name] if name in self._parts else getattr(self._attention, name)


def _given(columns: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
    return columns


def _normalized(norm: Any, heads: torch.Tensor) -> torch.Tensor:
    """Normalises rows in the order of memory. In another, the kernels would divide by the tokens, and transpose."""
    if heads.ndim == 4 and heads.stride(1) < heads.stride(2):
        return type(norm).forward(norm, heads.transpose(1, 2)).transpose(1, 2)
    return type(norm).forward(norm, heads)


def _note_arguments(
    module: _WithoutProjections,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Answers with ones where the stock code goes on to gate them, which makes its result the gate itself."""
    module.heads, module.options = (query, key, value), options
    make = query.new_ones if module.is_gated else query.new_empty
    return make(query.transpose(1, 2).shape), None
