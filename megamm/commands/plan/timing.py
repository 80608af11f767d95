"""What a layout sends in a step, how long its pipeline idles, and from those a step time to rank layouts by."""

from collections.abc import Callable
from typing import NamedTuple

from megamm.commands.plan.layouts import Candidate
from megamm.commands.plan.probe import Cut
from megamm.commands.plan.state import State
from megamm.commands.plan.towers import patches_per_token
from megamm.commands.plan.workload import Workload
from megamm.data.batch import Work
from megamm.families.family import COMPONENTS
from megamm.models.architecture import Architecture
from megamm.models.flops import FlopCounter

# Round figures for an H100 node with NVLink and one 400 Gb/s link a GPU. None is measured.
FLOPS = {2: 450e12, 4: 40e12}  # that a GPU sustains, by the bytes of a value
WITHIN_NODE, ACROSS_NODES = 300e9, 40e9  # bytes a second that a GPU sends
LEAST_LAYER_SECONDS = 0.5e-3  # for the host to launch one pass over a layer


class Traffic(NamedTuple):
    """Bytes that a rank sends in a step, over each kind of group."""

    tensor: float = 0
    context: float = 0
    expert: float = 0
    pipeline: float = 0
    data: float = 0


class Timing(NamedTuple):
    seconds: float
    bubble: float  # the share of the schedule in which a stage waits, if all take equally long
    traffic: Traffic  # the most of any rank


class _Flops(NamedTuple):
    """The FLOPs of one micro-batch."""

    layer: float
    layer_forward: float
    towers: float
    head: float


class TimeModel:
    def __init__(self, workload: Workload) -> None:
        self._workload, self._node = workload, workload.flags.gpus_per_node
        model, reference, frozen = workload.model, workload.objective.reference, workload.config.optimizer.freeze
        self._models = [(model, self._flops(model, workload.objective.flops(model, frozen)), not model.is_frozen)]
        if reference:
            flops = self._flops(reference.architecture, FlopCounter(reference.architecture, COMPONENTS))
            flops = flops._replace(towers=0) if reference.shares_inputs else flops
            self._models.append((reference.architecture, flops, False))

    def __call__(self, layout: Candidate, states: list[State], cut: Cut | None) -> Timing:
        count, waits = layout.micro_batches, (layout.pp - 1) / layout.chunks_a_rank
        sharding = layout.config.sharding
        spans = (layout.tp, layout.tp * layout.cp, layout.ep, layout.config.world_size, layout.ranks_a_stage)
        speeds = [WITHIN_NODE if span <= self._node else ACROSS_NODES for span in spans]
        slowest, reducing, traffics = 0.0, 0.0, []
        for rank, state in enumerate(states):
            computing, sent = self._micro_batch(layout, rank, cut)
            once = Traffic(
                tensor=2 * state.summed_gradients * _away(layout.tp),
                pipeline=state.tied_gradients if layout.pp > 1 else 0,
                data=_data_traffic(layout, state),
            )
            traffics.append(Traffic(*(count * part + more for part, more in zip(sent, once, strict=True))))
            slowest = max(slowest, computing + sum(part / speed for part, speed in zip(sent, speeds, strict=True)))
            reducing = max(reducing, traffics[-1].data / speeds[-1])
        overlapped = 1 if sharding.overlap_grad_reduce and layout.pp == 1 else 0  # micro-batches
        if sharding.fsdp:
            overlapped = count
        seconds = (count + waits) * slowest + reducing - min(reducing, overlapped * slowest) / 2
        return Timing(seconds, waits / (count + waits), Traffic(*map(max, zip(*traffics, strict=True))))

    def _micro_batch(self, layout: Candidate, rank: int, cut: Cut | None) -> tuple[float, Traffic]:
        """Returns the seconds that a rank computes for one micro-batch, and what it sends."""
        batch, speed, seconds, sent = self._workload.micro_batch, FLOPS[layout.value_bytes], 0.0, []
        first, last, sharing = rank == 0, rank == layout.pp - 1, 1 if cut else layout.tp * layout.cp
        for model, flops, trains in self._models:
            held = [layout.layers_of(chunk, model.sizes.layers) for chunk in layout.chunks_of(rank)]
            layers = sum(map(len, held)) + (model.added_layers if last else 0)
            again = sum(len(run) for part in held for run in layout.recomputed(part)) if trains else 0
            passes = 2 * layers + again if trains else layers
            share = -(-model.sizes.heads // layout.tp) / model.sizes.heads / layout.cp  # with any padding heads
            in_layers = (layers * flops.layer + again * flops.layer_forward) * (cut.computed if cut else share) / speed
            seconds += max(in_layers, passes * LEAST_LAYER_SECONDS)
            sums, sends = float(passes), 2 * layout.chunks_a_rank
            if trains and layout.config.parallel.sequence_parallel and layout.config.kernels.tp_regather:
                sums += (layers - again) / 2  # A kept layer's inputs are gathered again.
            sums *= 2 - model.sizes.expert_layers / model.sizes.layers
            if first:  # Deepstack widens the embedding's sum.
                seconds += (
                    flops.towers * self._workload.busiest_media(sharing) / max(1, batch.rows * batch.media) / speed
                )
                sums, sends = sums + 1 + (model.sizes.deepstack if batch.media else 0), sends - 1
            if last:
                seconds += flops.head / (layout.cp if cut else sharing) / speed
                sums, sends = sums + 1, sends - 1
            attended = layers if trains and layout.recomputes_attention else 0  # again
            if trains and layout.config.parallel.has_ring:  # Its backward pass sends the gradients too, in fp32.
                attended += layers * 4 // layout.value_bytes
            sent.append(_traffic(layout, model, batch.tokens, passes, attended, sums, sends if trains else sends / 2))
            if cut:  # Between its layers, such a model has all tokens on every rank.
                tensor, context = (passes * batch.tokens * part for part in (cut.tensor, cut.context))
                sent[-1] = sent[-1]._replace(tensor=tensor, context=context, pipeline=sent[-1].pipeline * layout.cp)
        return seconds, Traffic(*map(sum, zip(*sent, strict=True)))

    def _flops(self, model: Architecture, count: Callable[[Work], float]) -> _Flops:
        batch, slots = self._workload.micro_batch, self._workload.slots
        forward = FlopCounter(model.base if model.is_frozen else model, COMPONENTS)
        in_layers = Work(tokens=batch.tokens, attended=batch.tokens * (batch.length + 1) / 2)
        patches = batch.media * patches_per_token(model.config)
        in_towers = Work(patches=patches, patches_attended=patches**2, media_tokens=batch.media)
        supervised = batch.samples * batch.reply
        head = count(Work(supervised_tokens=supervised, slots=slots, slots_attended=slots * batch.length / 2))
        layers = model.sizes.layers + model.added_layers
        return _Flops(count(in_layers) / layers, forward(in_layers) / layers, batch.rows * count(in_towers), head)


def _traffic(
    layout: Candidate, model: Architecture, tokens: int, passes: int, attended_again: int, sums: float, sends: float
) -> Traffic:
    """Returns the traffic of so many passes over a layer and over attention alone, sums over TP, and sends onward."""
    sizes, tp, cp, width = model.sizes, layout.tp, layout.cp, layout.value_bytes
    states, with_experts = tokens / cp * sizes.hidden * width, sizes.expert_layers / sizes.layers
    queries, keys = (-(-heads // tp) * sizes.head_dim for heads in (sizes.heads, sizes.kv_heads))
    gathers = layout.config.parallel.cp_comm_type != "a2a"  # A ring passes on as much as a gather.
    entering, leaving = (2 * keys, 0) if gathers else ((queries + 2 * keys) / cp, queries / cp)
    exchanged = passes * (entering + leaving) + attended_again * entering
    shares_kv_head = -(-sizes.heads // tp) % (sizes.heads // sizes.kv_heads)
    shared = 2 * sizes.kv_heads * sizes.head_dim if shares_kv_head else 0  # Such ranks gather all keys and values.
    return Traffic(
        tensor=(sums * 2 * states + passes * tokens / cp * shared * width) * _away(tp),
        context=tokens * exchanged * width * _away(cp),
        expert=passes * with_experts * 2 * states / tp * sizes.experts_per_token * _away(layout.ep),
        pipeline=sends * states * cp / layout.token_parts,
    )


def _data_traffic(layout: Candidate, state: State) -> float:
    config = layout.config
    if config.sharding.fsdp:
        return layout.micro_batches * state.sent_a_micro_batch + state.sent_a_step
    back = layout.value_bytes / layout.gradient_bytes if config.sharding.distributed_optimizer else 1
    if config.sharding.distributed_optimizer and state.expert_gradients and layout.tp * layout.ep > 1:
        # The experts' optimizer and the other each gather all weights.
        back *= 1 if config.sharding.overlap_param_gather else 2
    of_experts = state.expert_gradients * _away(layout.ranks_a_stage // layout.ep)
    return (1 + back) * (of_experts + (state.gradients - state.expert_gradients) * _away(layout.dp * layout.cp))


def _away(ranks: int) -> float:
    """Returns the share of a gathered or scattered tensor that a rank sends."""
    return (ranks - 1) / ranks
