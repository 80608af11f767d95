"""How long each chunk of the decoder takes over a micro-batch, and what it sends meanwhile."""

import functools
from typing import Any, NamedTuple

import numpy as np

from megamm.commands.plan.layouts import Candidate
from megamm.commands.plan.probe import Cut
from megamm.commands.plan.simulator.flops import ATTENDED, TOKENS, ModelFlops
from megamm.commands.plan.simulator.machine import Machine
from megamm.commands.plan.simulator.schedule import BACKWARD, FORWARD
from megamm.commands.plan.simulator.traffic import Traffic, heads_of_a_rank, token_traffic
from megamm.config.parallel import RecomputeFlags
from megamm.training.setup.layout_rules import layers_of_chunk

type Amount = Any  # a number, or an array with one for each micro-batch

_MERGED_BYTES = 24  # that a ring reads and writes for each value of a part of the attention, to add it up in fp32


class Passes(NamedTuple):
    """Seconds, each [directions, chunks, ...]."""

    layers: np.ndarray
    head: np.ndarray
    exposed: np.ndarray  # in transfers during which the rank does not compute
    hidden: np.ndarray  # in transfers that run behind compute
    sending: np.ndarray  # its output to the next chunk, afterwards

    @property
    def seconds(self) -> np.ndarray:
        return self.layers + self.head + self.exposed

    def with_transfer(self, seconds: np.ndarray, cover: Amount) -> "Passes":
        """Adds a transfer, of which up to `cover` seconds run behind compute."""
        hidden = np.minimum(seconds, cover)
        return self._replace(exposed=self.exposed + seconds - hidden, hidden=self.hidden + hidden)


class _Layer(NamedTuple):
    """The seconds of one pass over an average layer."""

    computing: Amount
    transfers: Amount
    hidden: Amount  # of the transfers


class Decoder:
    """One model's decoder in a layout."""

    def __init__(self, layout: Candidate, machine: Machine, flops: ModelFlops, cut: Cut | None, bare: bool) -> None:
        """`cut` is measured, where the layers keep their own code. `bare` leaves the transfers over CP out."""
        self._layout, self._machine, self._flops, self._cut = layout, machine, flops, cut
        config, model, chunks = layout.config, flops.model, len(layout.stages)
        self._bytes = token_traffic(layout, model.sizes, cut)
        if bare:
            self._bytes = self._bytes._replace(into_attention=0, out_of_attention=0, ring_gradients=0)
        regathers = config.parallel.sequence_parallel and config.kernels.tp_regather
        self._regathered = self._bytes.blocks / 2 if regathers else 0
        depth = model.sizes.layers, model.added_layers
        self._layer_passes = _count_passes(tuple(layout.stages), *depth, config.recompute, flops.trains)
        # [directions, chunks]: the sums over TP for the embedding, which deepstack widens, and for the head
        self._sums_at_ends = np.zeros((2, chunks))
        self._sums_at_ends[:, 0] += (1 + flops.deepstack) / 2
        self._sums_at_ends[:, -1] += 1 / 2
        self._sends = np.zeros((2, chunks))  # 1 where a pass sends its result to another chunk
        self._sends[FORWARD, :-1], self._sends[BACKWARD, 1:] = 1, flops.trains

    def passes(self, work: np.ndarray) -> Passes:
        """`work` is [fields of `Work`, ...]."""
        layout, machine, tokens = self._layout, self._machine, work[TOKENS]
        a_layer = np.array(self._layer_seconds(tokens, work[ATTENDED]))
        in_chunks = (self._layer_passes @ a_layer.reshape(3, -1)).reshape(2, -1, *a_layer.shape[1:])
        layers, transfers, hidden = np.moveaxis(in_chunks, 2, 0)
        head, sharing = np.zeros_like(layers), layout.cp * (1 if self._cut else layout.tp)
        for direction, rate in enumerate(machine.head):
            head[direction, -1] = np.inner(self._flops.head[direction], work.T).T / (sharing * rate)
        at_ends = np.multiply.outer(self._sums_at_ends, tokens * self._bytes.one_sum / machine.speed(layout.tp))
        sending = tokens * self._bytes.to_next_stage / machine.speed(layout.config.world_size)
        return Passes(layers, head, transfers - hidden + at_ends, hidden, np.multiply.outer(self._sends, sending))

    def sent_a_token(self) -> np.ndarray:
        """Returns [pipeline ranks, fields of `Traffic`]: the bytes for a token, in all passes."""
        layout, bytes_ = self._layout, self._bytes
        tensor, context = bytes_.blocks + bytes_.other_tensor, bytes_.into_attention + bytes_.out_of_attention
        a_layer = (
            Traffic(tensor, context, bytes_.experts),
            Traffic(tensor, context + bytes_.ring_gradients, bytes_.experts),
            Traffic(self._regathered, bytes_.into_attention if layout.recomputes_attention else 0),
        )
        sent = self._layer_passes.sum(0) @ np.array(a_layer)
        sent[:, Traffic._fields.index("tensor")] += self._sums_at_ends.sum(0) * bytes_.one_sum
        sent[:, Traffic._fields.index("pipeline")] += self._sends.sum(0) * bytes_.to_next_stage
        return sent.reshape(layout.chunks_a_rank, layout.pp, -1).sum(0)

    def _layer_seconds(self, tokens: Amount, attended: Amount) -> list[_Layer]:
        """Returns a forward pass, a backward pass, and what a layer that was kept for the latter does again."""
        layout, machine, flops, bytes_ = self._layout, self._machine, self._flops, self._bytes
        config, tp, cp, sizes = layout.config, layout.tp, layout.cp, flops.model.sizes
        matmuls = tokens * -(-sizes.heads // tp) / sizes.heads / cp  # with any padding heads
        pairs = attended * heads_of_a_rank(layout, sizes.heads) / sizes.heads / (1 if layout.trades_heads else cp)
        if self._cut:
            matmuls, pairs = tokens * self._cut.computed, attended * self._cut.computed
        merging = 0
        if config.parallel.has_ring:  # Each of a rank's queries has a part from each rank.
            merging = tokens * heads_of_a_rank(layout, sizes.heads) * sizes.head_dim * _MERGED_BYTES / machine.in_memory
        over_tp, over_cp, over_ep = (tokens / machine.speed(span) for span in (tp, tp * cp, layout.ep))
        blocks, experts, found = bytes_.blocks * over_tp, bytes_.experts * over_ep, []
        for direction, rate in enumerate(machine.layers):
            in_matmuls = matmuls * flops.matmuls[direction] / rate
            in_attention = pairs * flops.attention[direction] / rate + merging
            context = bytes_.into_attention + bytes_.out_of_attention + direction * bytes_.ring_gradients
            hidden = 0 * tokens
            if config.overlap.tp:  # A backward pass has only the inputs' gradients for that, which cost a forward pass.
                adjoining = matmuls * flops.matmuls[FORWARD] / rate * (1 - flops.in_experts - flops.in_shared_experts)
                hidden = hidden + np.minimum(blocks, adjoining * (tp - 1) / tp)
            if config.parallel.has_ring:
                hidden = hidden + np.minimum(context * over_cp, in_attention * (cp - 1) / cp)
            if config.overlap.experts:  # The first half's way there and the second half's way back stay exposed.
                hidden = hidden + np.minimum(experts / 2, in_matmuls * flops.in_experts)
            if config.overlap.shared_experts:
                dispatch = experts / (4 if config.overlap.experts else 2)
                hidden = hidden + np.minimum(dispatch, in_matmuls * flops.in_shared_experts)
            transfers = blocks + bytes_.other_tensor * over_tp + context * over_cp + experts
            found.append(_Layer(np.maximum(in_matmuls + in_attention, machine.least_layer_seconds), transfers, hidden))

        again, regathering = 0 * tokens, self._regathered * over_tp
        if layout.recomputes_attention:
            again = again + pairs * flops.attention[FORWARD]
        if "mlp" in config.recompute.selected:
            again = again + matmuls * flops.matmuls[FORWARD] * (1 - flops.in_attention)
        transfers = regathering + layout.recomputes_attention * bytes_.into_attention * over_cp
        return [*found, _Layer(again / machine.layers.forward, transfers, regathering * config.overlap.tp)]


@functools.cache
def _count_passes(
    stages: tuple[int, ...], depth: int, added: int, recompute: RecomputeFlags, trains: bool
) -> np.ndarray:
    """Returns [directions, chunks, 3]: the layers that run forward, that run backward, and that were kept for that."""
    counts = np.zeros((2, len(stages), 3))
    for chunk in range(len(stages)):
        held = layers_of_chunk(list(stages), chunk, depth)
        layers, again = len(held) + (added if chunk == len(stages) - 1 else 0), sum(map(len, recompute.runs(held)))
        counts[FORWARD, chunk, 0] = layers
        if trains:
            counts[BACKWARD, chunk] = again, layers, layers - again
    return counts
