"""Tensor parallelism: cuts the decoder's weights as its `DecoderPlan` says.

Every rank gets the same shapes. A size that TP does not divide is padded at its end with zeros that stay zero.
Equal shapes matter: the distributed optimizer cuts each rank's gradient buffer by position, and gradients
that are summed over TP must fall into the same cut on every rank.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from megamm.errors import UserError
from megamm.families.decoder_plan import DecoderPlan
from megamm.families.skeleton import DecoderSizes
from megamm.parallel.pieces import Cut
from megamm.parallel.regions import Region

from megatron.core.tensor_parallel.mappings import all_gather_last_dim_from_tensor_parallel_region


@dataclass
class TensorSharder:
    """Cuts modules on the meta device and records what it did, by parameter."""

    group: dist.ProcessGroup
    sequence_parallel: bool
    cuts: dict[nn.Parameter, Cut] = field(default_factory=dict)
    summed: set[nn.Parameter] = field(default_factory=set)  # whole on every rank, with part of the gradient

    def shard_layer(self, layer: nn.Module, plan: DecoderPlan, sizes: DecoderSizes, recomputed: bool) -> None:
        _check_plan(layer, plan, sizes)
        attention, mlp = layer.get_submodule(plan.attention), layer.get_submodule(plan.mlp)
        self._shard_attention(attention, plan, sizes)
        width = self._share(sizes.intermediate)
        for name in plan.mlp_inputs:
            self._shard_outputs(mlp.get_submodule(name), width)
        self._shard_inputs(mlp.get_submodule(plan.mlp_output), width)
        for block in (attention, mlp):
            Region(self.group, self.sequence_parallel, recomputed).surround(block)
        # Inside a block a rank sees some of the heads; outside, under sequence parallelism, some of the tokens.
        for module in [layer] if self.sequence_parallel else [attention, mlp]:
            self.summed.update(parameter for parameter in module.parameters() if parameter not in self.cuts)

    def shard_vocabulary(self, module: Any) -> range:
        """Cuts an embedding or a head, and returns the token ids that this rank holds."""
        held = self._cut(module, "weight", 0, self._share(len(module.weight))).held
        if (padding := getattr(module, "padding_idx", None)) is not None:
            module.padding_idx = padding - held.start if padding in held else None
        return held

    def _shard_attention(self, attention: nn.Module, plan: DecoderPlan, sizes: DecoderSizes) -> None:
        heads, per_kv = self._share(sizes.heads), sizes.heads // sizes.kv_heads
        self._shard_outputs(attention.get_submodule(plan.query), heads * sizes.head_dim)
        self._shard_inputs(attention.get_submodule(plan.attention_output), heads * sizes.head_dim)
        for name in plan.key_value:
            linear = attention.get_submodule(name)
            if heads % per_kv == 0:
                self._shard_outputs(linear, heads // per_kv * sizes.head_dim)
                continue
            # Ranks share a KV head. Each computes a slice of the projection and picks from the gathered whole.
            self._shard_outputs(linear, self._share(sizes.kv_heads * sizes.head_dim))
            first = self.group.rank() * heads
            wanted = [min(head // per_kv, sizes.kv_heads - 1) for head in range(first, first + heads)]
            wanted = wanted[:1] if len(set(wanted)) == 1 else wanted
            linear.register_forward_hook(functools.partial(_pick_kv_heads, wanted, sizes.head_dim, self.group))

    def _shard_outputs(self, linear: Any, width: int) -> None:
        self._cut(linear, "weight", 0, width)
        if linear.bias is not None:
            self._cut(linear, "bias", 0, width)
        linear.out_features = width

    def _shard_inputs(self, linear: Any, width: int) -> None:
        held = self._cut(linear, "weight", 1, width).held
        linear.in_features = width
        linear.forward = functools.partial(_partial_product, linear, len(held), self.group.rank() == 0)

    def _share(self, size: int) -> int:
        return -(-size // self.group.size())

    def _cut(self, module: nn.Module, name: str, dim: int, width: int) -> Cut:
        whole = module.get_parameter(name)
        shape, start = list(whole.shape), self.group.rank() * width
        cut = Cut(dim, range(start, max(start, min(start + width, shape[dim]))), shape[dim])
        shape[dim] = width
        part = nn.Parameter(whole.new_empty(shape), requires_grad=whole.requires_grad)
        setattr(module, name, part)
        self.cuts[part] = cut
        return cut


def look_up(embedding: nn.Module, input_ids: torch.Tensor, held: range) -> torch.Tensor:
    """This rank's part of the embeddings: zero rows for the ids that it does not hold."""
    elsewhere = (input_ids < held.start) | (input_ids >= held.stop)
    return embedding((input_ids - held.start).masked_fill(elsewhere, 0)).masked_fill(elsewhere[:, None], 0)


def _check_plan(layer: nn.Module, plan: DecoderPlan, sizes: DecoderSizes) -> None:
    queries, keys = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
    planned = {
        f"{plan.attention}.{plan.query}": (queries, sizes.hidden),
        **{f"{plan.attention}.{name}": (keys, sizes.hidden) for name in plan.key_value},
        f"{plan.attention}.{plan.attention_output}": (sizes.hidden, queries),
        **{f"{plan.mlp}.{name}": (sizes.intermediate, sizes.hidden) for name in plan.mlp_inputs},
        f"{plan.mlp}.{plan.mlp_output}": (sizes.hidden, sizes.intermediate),
    }
    found = {name: tuple(m.weight.shape) for name, m in layer.named_modules() if isinstance(m, nn.Linear)}
    for name in sorted(planned.keys() | found.keys()):
        if planned.get(name) != found.get(name):
            raise UserError(
                f"the tensor-parallel plan does not fit {type(layer).__name__}: for {name} it has "
                f"{planned.get(name, 'nothing')} and the layer has {found.get(name, 'nothing')}. "
                "Fix the plan, or use --tensor-model-parallel-size 1."
            )


def _partial_product(linear: Any, real: int, adds_bias: bool, x: torch.Tensor) -> torch.Tensor:
    if real < x.shape[-1]:  # Zero inputs keep the padding's gradient at zero.
        x = F.pad(x[..., :real], (0, x.shape[-1] - real))
    return F.linear(x, linear.weight, None if linear.bias is None else linear.bias * adds_bias)


def _pick_kv_heads(
    wanted: list[int],
    head_dim: int,
    group: dist.ProcessGroup,
    linear: nn.Module,
    args: Any,
    part: torch.Tensor,
) -> torch.Tensor:
    whole = all_gather_last_dim_from_tensor_parallel_region(part, group)
    return torch.cat([whole[..., head * head_dim : (head + 1) * head_dim] for head in wanted], -1)
