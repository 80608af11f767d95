"""A gated delta net over a pack. Its convolution and its recurrent state both start afresh with each sample.

The projections and the gated norm are the stock modules, and run on this rank's tokens. What lies between them runs
once for the pack, and under context parallelism on all the tokens of a share of the heads.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from megamm.kernels.delta_rule import Samples, delta_rule, one_step, with_last_states
from megamm.kernels.fusion import fused
from megamm.models.layers.cache import Cache
from megamm.models.packing import Packing
from megamm.parallel.context import trade_for_heads, trade_for_tokens

from megatron.core.utils import ensure_params_ready


def keep_samples_apart(net: Any) -> None:
    net.forward = functools.partial(_forward, net, ACT2FN[net.activation])


def _forward(net: Any, act: nn.Module, hidden_states: torch.Tensor, *, packing: Packing, **_: Any) -> torch.Tensor:
    def mix(qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
        if packing.cache is not None:
            mixed = _mix_with_cache(net, act, packing, packing.cache, qkv, b, a)
        elif packing.cp_group is not None and packing.across_ranks:
            mixed = _mix_across_ranks(net, act, packing, packing.cp_group, qkv, b, a)
        else:
            samples = _samples(packing, packing.lengths_with_padding, qkv.device)
            mixed = _mix(net, act, samples, (net.conv1d.weight, net.A_log, net.dt_bias), qkv, b, a)
        return net.norm(mixed.view(-1, net.head_v_dim), z.reshape(-1, net.head_v_dim)).view(z.shape)

    ensure_params_ready(list(net.conv1d.parameters()))  # It is read, not called, so no hook waits for it.
    rows = hidden_states.squeeze(0)
    projected = net.in_proj_qkv(rows), net.in_proj_b(rows), net.in_proj_a(rows), net.in_proj_z(rows)
    mixed = checkpoint(mix, *projected, use_reentrant=False) if packing.recompute else mix(*projected)
    return net.out_proj(mixed)[None]


def _samples(packing: Packing, lengths: Sequence[int], device: torch.device) -> Samples:
    if Samples not in packing.masks:
        packing.masks[Samples] = Samples(lengths, device)
    return packing.masks[Samples]


def _mix(
    net: Any,
    act: nn.Module,
    samples: Samples,
    weights: tuple[torch.Tensor, torch.Tensor, torch.Tensor],  # the convolution's, A_log and dt_bias, of these heads
    qkv: torch.Tensor,  # [T, all queries, then all keys, then all values]
    b: torch.Tensor,  # [T, value heads]
    a: torch.Tensor,
) -> torch.Tensor:
    inputs = _rule_inputs(qkv, b, a, samples.places, *weights, act, net.head_k_dim, net.head_v_dim)
    return delta_rule(*inputs, samples)


def _mix_with_cache(
    net: Any, act: nn.Module, packing: Packing, cache: Cache, qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor
) -> torch.Tensor:
    """Keeps each row's state, and the inputs that its convolution last saw."""
    settings = net.conv1d.weight, net.A_log, net.dt_bias, act, net.head_k_dim, net.head_v_dim
    taps, running, outputs = net.conv1d.weight.shape[2], cache.running, []
    recent = cache.state((taps, qkv.shape[1]), qkv.dtype)
    states = cache.state((b.shape[1], net.head_k_dim, net.head_v_dim), torch.float32)
    of_prompts, of_running = zip(*map(cache.parts, (qkv, b, a)), strict=True)
    if cache.prompt_tokens:
        samples = _samples(packing, cache.split.lengths, qkv.device)
        qkv, b, a = of_prompts
        output, states[running:] = with_last_states(_rule_inputs(qkv, b, a, samples.places, *settings), samples)
        for slot, rows in enumerate(qkv.split(samples.lengths), running):
            recent[slot] = F.pad(rows[-taps:], (0, 0, max(0, taps - len(rows)), 0))
        outputs.append(output)
    if running:
        recent[:running] = torch.cat([recent[:running, 1:], of_running[0][:, None]], 1)
        # Each row's recent inputs pass for a sample, of which only the last token is used.
        places = torch.arange(taps, dtype=torch.int32, device=qkv.device).repeat(running)
        b, a = (x.repeat_interleave(taps, 0) for x in of_running[1:])
        inputs = _rule_inputs(recent[:running].flatten(0, 1), b, a, places, *settings)
        outputs.append(one_step([x[taps - 1 :: taps] for x in inputs], states[:running]))
    return cache.joined(outputs, (states.shape[1], net.head_v_dim), qkv)


@fused(0, 0, 0, 0)
def _rule_inputs(
    qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    places: torch.Tensor,
    kernel: torch.Tensor,
    a_log: torch.Tensor,
    dt_bias: torch.Tensor,
    act: nn.Module,
    key_width: int,
    value_width: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns queries, keys, values, decay and beta. Each is contiguous, or fla would copy it."""
    values = b.shape[1] * value_width
    keys = (qkv.shape[1] - values) // 2
    query, key, value = act(_convolve(qkv, kernel, places)).split([keys, keys, values], 1)
    return (
        query.contiguous().unflatten(1, (-1, key_width)),
        key.contiguous().unflatten(1, (-1, key_width)),
        value.contiguous().unflatten(1, (-1, value_width)),
        -a_log.float().exp() * F.softplus(a.float() + dt_bias),
        b.sigmoid(),
    )


def _convolve(x: torch.Tensor, kernel: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Convolves causally within each sample, channel by channel, in fp32. `kernel` is [channels, 1, taps]."""
    own, *earlier = reversed(kernel.squeeze(1).T.float().contiguous().unbind())
    total = x * own
    for back, weight in enumerate(earlier, 1):
        shifted = F.pad(x * weight, (0, 0, back, 0))[:-back]  # The product comes first, so that only `x` is kept.
        total = total + torch.where(places[:, None] >= back, shifted, 0)
    return total.to(x.dtype)


def _mix_across_ranks(
    net: Any,
    act: nn.Module,
    packing: Packing,
    group: dist.ProcessGroup,
    qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
) -> torch.Tensor:
    """Trades tokens for key heads, each with its value heads, and back. Heads beyond the last are zeros."""
    blocks, extra = [net.key_dim, net.key_dim, net.value_dim], -net.num_k_heads % group.size()

    def share(weight: torch.Tensor) -> torch.Tensor:
        by_head = weight.unflatten(0, (net.num_k_heads, -1))
        padded = torch.cat([by_head, by_head.new_zeros(extra, *by_head.shape[1:])])
        return padded.chunk(group.size())[group.rank()].flatten(0, 1)

    parts = [x.unflatten(1, (net.num_k_heads, -1)) for x in (*qkv.split(blocks, 1), b, a)]
    features = torch.cat(parts, 2)  # [S, key heads, all that a head needs]
    traded = trade_for_heads(F.pad(features, (0, 0, 0, extra)) if extra else features, packing.split, group)
    *own_qkv, b, a = (x.flatten(1) for x in traded.split([part.shape[2] for part in parts], 2))
    kernel = torch.cat([share(part) for part in net.conv1d.weight.split(blocks)])
    weights = kernel, share(net.A_log), share(net.dt_bias)
    samples = _samples(packing, packing.split.lengths, qkv.device)
    mixed = _mix(net, act, samples, weights, torch.cat(own_qkv, 1), b.contiguous(), a.contiguous())
    return trade_for_tokens(mixed, packing.split, group)[:, : net.num_v_heads].contiguous()
