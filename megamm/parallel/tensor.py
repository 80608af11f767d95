"""Tensor parallelism: cuts the decoder's weights as its `DecoderPlan` says.

Every rank gets the same shapes. A size that TP does not divide is padded at its end with zeros that stay zero.
Equal shapes matter: the distributed optimizer cuts each rank's gradient buffer by position, and gradients
that are summed over TP must fall into the same cut on every rank.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from megamm.errors import UserError
from megamm.families.decoder_plan import DecoderPlan
from megamm.families.skeleton import DecoderSizes
from megamm.parallel.pieces import Cut, cut_parameter
from megamm.parallel.regions import Region

from megatron.core.tensor_parallel.mappings import all_gather_last_dim_from_tensor_parallel_region


@dataclass
class TensorSharder:
    """Cuts modules on the meta device and records what it did, by parameter."""

    group: dist.ProcessGroup
    sequence_parallel: bool
    cuts: dict[nn.Parameter, Cut] = field(default_factory=dict)
    summed: set[nn.Parameter] = field(default_factory=set)  # whole on every rank, with part of the gradient

    def cut_blocks(self, layer: nn.Module, plan: DecoderPlan, sizes: DecoderSizes) -> list[nn.Module]:
        """Cuts attention and the MLP. Experts stay whole: sequence parallelism gives them other tokens on each rank."""
        if (net := plan.linear_attention_of(layer)) is not None:
            blocks = [net]
            self._shard_delta_net(net)
        else:
            blocks = [layer.get_submodule(plan.attention)]
            self._shard_attention(blocks[0], plan, sizes)
        if plan.experts_of(layer) is None:
            blocks.append(layer.get_submodule(plan.mlp))
            self._shard_mlp(blocks[1], plan, sizes)
        return blocks

    def shard_layer(self, layer: nn.Module, plan: DecoderPlan, sizes: DecoderSizes, regathers: bool) -> None:
        blocks = self.cut_blocks(layer, plan, sizes)
        for block in blocks:
            Region(self.group, self.sequence_parallel, regathers).surround(block)
        # Inside a block a rank sees some of the heads; outside, under sequence parallelism, some of the tokens.
        for module in [layer] if self.sequence_parallel else blocks:
            self.sum_gradients_of(module)

    def sum_gradients_of(self, module: nn.Module) -> None:
        self.summed.update(parameter for parameter in module.parameters() if parameter not in self.cuts)

    def shard_vocabulary(self, module: Any, vocabulary: int) -> range:
        """Cuts an embedding or a head as one of `vocabulary` rows is cut. Returns the ids that this rank holds."""
        held = self._cut(module, "weight", 0, [self._share(vocabulary)])
        if (padding := getattr(module, "padding_idx", None)) is not None:
            module.padding_idx = padding - held.start if padding in held else None
        return held

    def _shard_attention(self, attention: nn.Module, plan: DecoderPlan, sizes: DecoderSizes) -> None:
        check_attention(attention, plan, sizes)
        heads, per_kv = self._share(sizes.heads), sizes.heads // sizes.kv_heads
        keys, wanted = sizes.kv_heads * sizes.head_dim, kv_heads_of(sizes, self.group.rank(), self.group.size())
        for name in (plan.query, *plan.per_head):
            part = getattr(attention, name, None)
            if isinstance(part, nn.Linear):
                self._shard_outputs(part, [heads * part.out_features // sizes.heads])
            elif part is not None:
                self._cut(attention, name, 0, [heads])
        output = attention.get_submodule(plan.attention_output)
        self._shard_inputs(output, heads * (sizes.head_dim - sizes.narrower_values))
        for name in plan.key_value:
            linear = attention.get_submodule(name)
            if heads % per_kv == 0:
                self._shard_outputs(linear, [heads // per_kv * sizes.head_dim])
                continue
            # Ranks share a KV head. Each computes a slice of the projection and picks from the gathered whole.
            self._shard_outputs(linear, [self._share(keys)])
            linear.register_forward_hook(functools.partial(_pick_kv_heads, wanted, sizes.head_dim, self.group))
        # Most blocks work their number of heads out from a tensor, but some read it.
        counts = {"num_heads": heads, "num_attention_heads": heads, "num_key_value_heads": len(wanted)}
        vars(attention).update({name: count for name, count in counts.items() if name in vars(attention)})

    def _shard_delta_net(self, net: Any) -> None:
        """Cuts linear attention by key heads, each with its value heads."""
        keys = self._share(net.num_k_heads)
        values = keys * net.num_v_heads // net.num_k_heads
        blocks = [net.key_dim, net.key_dim, net.value_dim]
        widths = [keys * net.head_k_dim, keys * net.head_k_dim, values * net.head_v_dim]
        self._shard_outputs(net.in_proj_qkv, widths, blocks)
        self._cut(net, "conv1d.weight", 0, widths, blocks)
        self._shard_outputs(net.in_proj_z, widths[2:])
        self._shard_outputs(net.in_proj_a, [values])
        self._shard_outputs(net.in_proj_b, [values])
        self._cut(net, "A_log", 0, [values])
        self._cut(net, "dt_bias", 0, [values])
        self._shard_inputs(net.out_proj, widths[2])
        net.num_k_heads, net.num_v_heads, net.key_dim, net.value_dim = keys, values, widths[0], widths[2]

    def _shard_mlp(self, mlp: nn.Module, plan: DecoderPlan, sizes: DecoderSizes) -> None:
        inner, fused = check_mlp(mlp, plan, sizes)
        for name in plan.mlp_inputs:
            self._shard_outputs(mlp.get_submodule(name), [self._share(inner)] * fused, [inner] * fused)
        self._shard_inputs(mlp.get_submodule(plan.mlp_output), self._share(inner))

    def _shard_outputs(self, linear: Any, widths: Sequence[int], blocks: Sequence[int] = ()) -> None:
        self._cut(linear, "weight", 0, widths, blocks)
        if linear.bias is not None:
            self._cut(linear, "bias", 0, widths, blocks)
        if hasattr(linear, "weight_lora"):  # The other factor stays whole, and its gradient is summed.
            self._cut(linear, "weight_lora.B", 0, widths, blocks)
        linear.out_features = sum(widths)

    def _shard_inputs(self, linear: Any, width: int) -> None:
        held = self._cut(linear, "weight", 1, [width])
        if hasattr(linear, "weight_lora"):
            self._cut(linear, "weight_lora.A", 1, [width])
        linear.in_features = width
        if len(held) < width:  # Zero inputs keep the padding's gradient at zero.
            linear.register_forward_pre_hook(lambda _, args: F.pad(args[0][..., : len(held)], (0, width - len(held))))
        if linear.bias is not None:
            linear.adds_bias = self.group.rank() == 0  # once in the sum; models/layers/kernels.py reads it

    def _share(self, size: int) -> int:
        return -(-size // self.group.size())

    def _cut(self, module: nn.Module, name: str, dim: int, widths: Sequence[int], blocks: Sequence[int] = ()) -> range:
        """Returns what this rank holds of the first block."""
        part, cut = cut_parameter(module, name, dim, self.group.rank(), widths, blocks)
        self.cuts[part] = cut
        return cut.runs[0][1]


def look_up(embedding: nn.Module, input_ids: torch.Tensor, held: range) -> torch.Tensor:
    """Returns this rank's part of the embeddings: zero rows for the ids that it does not hold."""
    elsewhere = (input_ids < held.start) | (input_ids >= held.stop)
    return embedding((input_ids - held.start).masked_fill(elsewhere, 0)).masked_fill(elsewhere[:, None], 0)


def check_attention(attention: nn.Module, plan: DecoderPlan, sizes: DecoderSizes) -> None:
    found, queries = _shapes(attention, per_head=sizes.head_dim), sizes.heads * sizes.head_dim
    is_latent = plan.before_heads and plan.query in found
    planned: dict[str, tuple[int, ...]] = {
        # A gate is as wide as its query.
        plan.query: (queries * (1 + plan.gated_query), found[plan.query][1] if is_latent else sizes.hidden),
        **dict.fromkeys(plan.key_value, (sizes.kv_heads * sizes.head_dim, sizes.hidden)),
        plan.attention_output: (sizes.hidden, queries - sizes.heads * sizes.narrower_values),
    }
    for name, shape in found.items():
        has_heads = shape[0] % sizes.heads == 0 if isinstance(getattr(attention, name, None), nn.Linear) else False
        if name in plan.per_head and (has_heads or shape == (sizes.heads,)):
            planned[name] = shape
        if name.partition(".")[0] in plan.before_heads:
            planned[name] = shape
    _check_plan(attention, plan.attention, planned, found)


def check_mlp(mlp: nn.Module, plan: DecoderPlan, sizes: DecoderSizes) -> tuple[int, int]:
    """Returns the inner width, and how many blocks of that an input projection has."""
    found = _shapes(mlp, per_head=1)
    inner = found.get(plan.mlp_output, (sizes.intermediate,))[-1]
    fused = 2 if len(plan.mlp_inputs) == 1 and found.get(plan.mlp_inputs[0]) != (inner, sizes.hidden) else 1
    planned = dict.fromkeys(plan.mlp_inputs, (fused * inner, sizes.hidden))
    _check_plan(mlp, plan.mlp, {**planned, plan.mlp_output: (sizes.hidden, inner)}, found)
    return inner, fused


def _shapes(block: nn.Module, per_head: int) -> dict[str, tuple[int, ...]]:
    """Returns those of the block's matrices, and of all its other parameters but what applies to each head alike."""
    found = {name: tuple(m.weight.shape) for name, m in block.named_children() if isinstance(m, nn.Linear)}
    for name, parameter in block.named_parameters():
        if name.partition(".")[0] not in found and parameter.shape != (per_head,):
            found[name] = tuple(parameter.shape)
    return found


def _check_plan(block: nn.Module, path: str, planned: Mapping[str, Any], found: Mapping[str, Any]) -> None:
    for name in [*planned, *sorted(found.keys() - planned.keys())]:
        if planned.get(name) != found.get(name):
            raise UserError(
                f"the tensor-parallel plan does not fit {type(block).__name__}: for {path}.{name} it has "
                f"{planned.get(name, 'nothing')} and the layer has {found.get(name, 'nothing')}. "
                "Register a DecoderPlan that does, or use --tensor-model-parallel-size 1."
            )


def kv_heads_of(sizes: DecoderSizes, rank: int, ranks: int) -> list[int]:
    """Returns the KV heads that a rank attends with. One is repeated if its query heads do not share them evenly."""
    heads, per_kv = -(-sizes.heads // ranks), sizes.heads // sizes.kv_heads
    step = per_kv if heads % per_kv == 0 else 1
    wanted = [min(head // per_kv, sizes.kv_heads - 1) for head in range(rank * heads, (rank + 1) * heads, step)]
    return wanted[:1] if heads % per_kv and len(set(wanted)) == 1 else wanted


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
