"""The order of a pipeline's passes in Megatron's 1F1B and interleaved schedules, and what each pass waits for."""

import functools
import itertools
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from megatron.core.pipeline_parallel.schedules import get_pp_rank_microbatches, get_schedule_table

FORWARD, BACKWARD = 0, 1


class Pass(NamedTuple):
    direction: int
    chunk: int  # its place in the whole pipeline
    micro_batch: int


class Played(NamedTuple):
    """Seconds, each [directions, chunks, micro-batches, replicas]."""

    starts: np.ndarray
    blocked: np.ndarray  # how long before its start a pass's rank does nothing but wait for a transfer


def passes_of(rank: int, pp: int, chunks_a_rank: int, micro_batches: int) -> tuple[list[Pass], int]:
    """Returns a rank's passes in order, and how many of them fill the pipeline. As many drain it."""
    communicator = SimpleNamespace(
        pp_group=SimpleNamespace(size=lambda: pp, rank=lambda: rank),
        virtual_pipeline_model_parallel_size=chunks_a_rank if chunks_a_rank > 1 else None,
    )
    total, _, warm_up, _ = get_pp_rank_microbatches(micro_batches, chunks_a_rank, pp, p2p_communicator=communicator)
    table = get_schedule_table(micro_batches, chunks_a_rank, pp)
    forward = [Pass(FORWARD, own * pp + rank, number) for number, own in table]
    backward = [Pass(BACKWARD, (chunks_a_rank - 1 - own) * pp + rank, number) for number, own in table]
    steady = itertools.chain(*zip(forward[warm_up:], backward, strict=False))
    return [*forward[:warm_up], *steady, *backward[total - warm_up :]], warm_up


class Schedule:
    """A pass waits for its rank's last pass, for its input, and until that last pass's output has been received.

    Only an interleaved schedule can overlap transfers: in its steady state (`overlaps`), and as it fills and drains.
    """

    def __init__(self, pp: int, chunks_a_rank: int, micro_batches: int, overlaps: bool, overlaps_ends: bool) -> None:
        self._shape = 2, pp * chunks_a_rank, micro_batches
        self._nothing = nothing = int(np.prod(self._shape))  # the number of a pass that has ended at 0
        numbers = np.arange(nothing).reshape(self._shape)
        source = np.full(self._shape, nothing)  # on another rank; the last chunk's backward pass has none
        source[FORWARD, 1:], source[BACKWARD, :-1] = numbers[FORWARD, :-1], numbers[BACKWARD, 1:]
        self._source = np.append(source, nothing)
        target = np.full(nothing + 1, nothing)
        target[self._source] = np.arange(nothing + 1)

        orders, before, self._blocks = [], np.full(nothing + 1, nothing), np.ones(nothing, dtype=bool)
        sent_after = np.arange(nothing + 1)  # the pass after which a pass's output leaves
        for rank in range(pp):
            passes, warm_up = passes_of(rank, pp, chunks_a_rank, micro_batches)
            order = numbers[tuple(zip(*passes, strict=True))]
            orders.append(order)
            before[order[1:]], steady = order[:-1], order[warm_up : len(order) - warm_up]
            if chunks_a_rank > 1 and overlaps:
                self._blocks[order if overlaps_ends else steady] = False
            elif chunks_a_rank > 1:  # It sends both results of a forward and a backward pass together.
                sent_after[steady[::2]] = steady[1::2]
        # The receiver takes what is sent once it is ready for the pass that needs it.
        self._sent = np.where(target[before] < nothing, before, nothing)
        receiver = before[target[before]] if chunks_a_rank == 1 else np.full(nothing + 1, nothing)
        self._waits_for = np.stack([before, sent_after[self._source], receiver], 1)[:-1]
        self._waves = _waves(orders, self._waits_for)

    def play(self, seconds: np.ndarray, sending: np.ndarray) -> Played:
        """Each pass takes its `seconds`, and then its output takes `sending` to arrive."""
        shape, replicas = seconds.shape, seconds.shape[-1]
        seconds = seconds.reshape(-1, replicas)
        sending = np.concatenate([np.broadcast_to(sending, shape).reshape(-1, replicas), np.zeros((1, replicas))])
        arriving, leaving = sending[self._source[:-1]], sending[self._sent[:-1]]
        blocking = np.maximum(arriving, leaving) * self._blocks[:, None]
        delays = np.stack([blocking, arriving, leaving * self._blocks[:, None]], 1)
        ends = np.zeros((self._nothing + 1, replicas))
        for wave in self._waves:
            ends[wave] = (ends[self._waits_for[wave]] + delays[wave]).max(1) + seconds[wave]
        starts = ends[:-1] - seconds
        late = np.clip(ends[self._waits_for[:, 1]] + arriving - ends[self._waits_for[:, 0]], 0, arriving)
        return Played(starts.reshape(shape), np.maximum(blocking, late).reshape(shape))


schedule_for = functools.lru_cache(maxsize=64)(Schedule)


def _waves(orders: list[np.ndarray], waits_for: np.ndarray) -> list[np.ndarray]:
    """Groups the passes so that each waits only for those of earlier groups."""
    waits, left = waits_for.tolist(), [order.tolist()[::-1] for order in orders]
    done, waves = {len(waits)}, []
    while wave := [passes.pop() for passes in left if passes and done.issuperset(waits[passes[-1]])]:
        done.update(wave)
        waves.append(np.array(wave))
    assert not any(left), "Megatron's order of passes would deadlock"
    return waves
