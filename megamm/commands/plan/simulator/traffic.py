"""The bytes that a rank sends. Collectives are taken to be rings."""

from typing import NamedTuple

from megamm.commands.plan.layouts import Candidate
from megamm.commands.plan.probe import Cut
from megamm.commands.plan.state import State
from megamm.families.skeleton import DecoderSizes


class Traffic(NamedTuple):
    """Bytes that a rank sends, over each kind of group."""

    tensor: float = 0
    context: float = 0
    expert: float = 0
    pipeline: float = 0
    data: float = 0


class TokenTraffic(NamedTuple):
    """Bytes that a rank sends for each token of a micro-batch. The first six are of one pass over an average layer."""

    blocks: float  # over TP, around attention and the MLP
    other_tensor: float  # where ranks share a KV head, or a layer keeps its own code
    into_attention: float  # over CP
    out_of_attention: float
    ring_gradients: float  # over CP, in the backward pass only
    experts: float  # there and back
    one_sum: float  # over TP, of the hidden states
    to_next_stage: float


class StepTraffic(NamedTuple):
    """Bytes that a rank sends once a step."""

    tensor_sum: float
    tied_sum: float
    reduction: float
    gather: float  # of the updated weights


def heads_of_a_rank(layout: Candidate, heads: int) -> int:
    """Returns the heads that a rank attends with, or to. Ranks pad them, or repeat those that are too few."""
    return -(-heads // (layout.tp * (layout.cp if layout.trades_heads else 1)))


def token_traffic(layout: Candidate, sizes: DecoderSizes, cut: Cut | None) -> TokenTraffic:
    if cut:  # Between its layers, such a model has all tokens on every rank.
        return TokenTraffic(
            0, cut.tensor, cut.context, 0, 0, _to_experts(layout, sizes), 0, sizes.hidden * layout.value_bytes
        )
    tp, cp, width, kind = layout.tp, layout.cp, layout.value_bytes, layout.config.parallel.cp_comm_type
    states, with_experts = sizes.hidden * width / cp, sizes.expert_layers / sizes.layers
    queries, pairs = (
        count * heads_of_a_rank(layout, heads) * sizes.head_dim * width * away(cp)
        for count, heads in ((1, sizes.heads), (2, sizes.kv_heads))
    )
    shares_kv_head = -(-sizes.heads // tp) % (sizes.heads // sizes.kv_heads)  # Such ranks gather all keys and values.
    one_sum = 2 * states * away(tp)
    return TokenTraffic(
        blocks=(2 - with_experts) * one_sum,
        other_tensor=2 * sizes.kv_heads * sizes.head_dim * width / cp * away(tp) if shares_kv_head else 0,
        into_attention=pairs + (queries if kind == "a2a" else 0),
        out_of_attention=queries if kind == "a2a" else 0,
        ring_gradients=pairs * 4 / width if kind == "p2p" else 0,  # They travel in fp32.
        experts=_to_experts(layout, sizes),
        one_sum=one_sum,
        to_next_stage=sizes.hidden * width / layout.token_parts,
    )


def _to_experts(layout: Candidate, sizes: DecoderSizes) -> float:
    states = sizes.hidden * layout.value_bytes / (layout.tp * layout.cp)
    return sizes.expert_layers / sizes.layers * 2 * states * sizes.experts_per_token * away(layout.ep)


def step_traffic(layout: Candidate, state: State) -> StepTraffic:
    sharding, sums = layout.config.sharding, 2 * state.summed_gradients * away(layout.tp)
    if sharding.fsdp:
        return StepTraffic(sums, 0, state.sent_a_step, 0)
    tied, dense = state.tied_gradients if layout.pp > 1 else 0, state.gradients - state.expert_gradients
    if not sharding.distributed_optimizer:
        reduced = state.expert_gradients * away(layout.ranks_a_stage // layout.ep) + dense * away(layout.dp * layout.cp)
        return StepTraffic(sums, tied, 2 * reduced, 0)
    parts = (state.expert_gradients, layout.optimizer_shards(True)), (dense, layout.optimizer_shards(False))
    scattered = sum(size * away(shards) for size, shards in parts)
    across_instances = sum(2 * size / shards * away(sharding.replicas) for size, shards in parts)
    gather = scattered * layout.value_bytes / layout.gradient_bytes
    if state.expert_gradients and layout.tp * layout.ep > 1 and not sharding.overlap_param_gather:
        gather *= 2  # The experts' optimizer and the other each gather all weights.
    return StepTraffic(sums, tied, scattered + across_instances, gather)


def away(ranks: int) -> float:
    """Returns the share of a gathered or scattered tensor that a rank sends."""
    return (ranks - 1) / ranks
