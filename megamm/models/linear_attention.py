"""A gated delta net over a pack. Its convolution and its recurrent state both start afresh with each sample.

The projections run once, on this rank's tokens. The stock code between them runs sample by sample, and under context
parallelism on all the tokens of a share of the heads.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from megamm.models.packing import Packing
from megamm.models.stand_in import stand_in
from megamm.parallel.context import trade_for_heads, trade_for_tokens

from megatron.core.utils import ensure_params_ready


def keep_samples_apart(net: Any) -> None:
    net.forward = functools.partial(_forward, net)


def _forward(net: Any, hidden_states: torch.Tensor, *, packing: Packing, **_: Any) -> torch.Tensor:
    ensure_params_ready(list(net.conv1d.parameters()))  # It is read, not called, so no hook waits for it.
    rows, qkv = hidden_states.squeeze(0), [net.key_dim, net.key_dim, net.value_dim]
    projected = [*net.in_proj_qkv(rows).split(qkv, 1), net.in_proj_z(rows), net.in_proj_b(rows), net.in_proj_a(rows)]
    by_head = [x.unflatten(1, (net.num_k_heads, -1)) for x in projected]  # value heads go with their key head
    mix = functools.partial(_mix, net, packing, [x.shape[2] for x in by_head])
    features = torch.cat(by_head, 2)  # [S, key heads, all that a head needs]
    mixed = checkpoint(mix, features, use_reentrant=False) if packing.recompute else mix(features)
    return net.out_proj(mixed.flatten(1))[None]


def _mix(net: Any, packing: Packing, widths: list[int], features: torch.Tensor) -> torch.Tensor:
    group, split = packing.cp_group, packing.split
    if group is None or not packing.across_ranks:
        return _per_sample(_core(net, widths, 0, 1), features, packing.lengths_with_padding)
    traded = trade_for_heads(F.pad(features, (0, 0, 0, -net.num_k_heads % group.size())), split, group)
    mixed = _per_sample(_core(net, widths, group.rank(), group.size()), traded, list(split.lengths))
    return trade_for_tokens(mixed, split, group)[:, : net.num_k_heads]


def _per_sample(core: Any, features: torch.Tensor, lengths: list[int]) -> torch.Tensor:
    outputs = [core.forward(sample.flatten(1)[None]).squeeze(0) for sample in features.split(lengths)]
    return torch.cat(outputs).unflatten(1, (core.num_k_heads, -1))


def _core(net: Any, widths: list[int], rank: int, ranks: int) -> Any:
    """The net between its projections, for this rank's share of the heads. Heads beyond the last are zeros."""
    heads, per_key = -(-net.num_k_heads // ranks), net.num_v_heads // net.num_k_heads

    def share(parameter: torch.Tensor) -> torch.Tensor:
        by_head = parameter.unflatten(0, (net.num_k_heads, -1))
        zeros = by_head.new_zeros(heads * ranks - len(by_head), *by_head.shape[1:])
        return torch.cat([by_head, zeros]).chunk(ranks)[rank].flatten(0, 1)

    def pick(parts: slice, features: torch.Tensor) -> torch.Tensor:
        return torch.cat([x.flatten(2) for x in features.unflatten(2, (heads, -1)).split(widths, 3)[parts]], 2)

    kernel = torch.cat([share(part) for part in net.conv1d.weight.split([net.key_dim, net.key_dim, net.value_dim])])
    return stand_in(
        net,
        in_proj_qkv=functools.partial(pick, slice(0, 3)),
        in_proj_z=functools.partial(pick, slice(3, 4)),
        in_proj_b=functools.partial(pick, slice(4, 5)),
        in_proj_a=functools.partial(pick, slice(5, 6)),
        out_proj=lambda mixed: mixed,
        conv1d=stand_in(net.conv1d, weight=kernel, groups=len(kernel)),
        A_log=share(net.A_log),
        dt_bias=share(net.dt_bias),
        num_k_heads=heads,
        num_v_heads=heads * per_key,
        key_dim=heads * net.head_k_dim,
        value_dim=heads * per_key * net.head_v_dim,
    )
