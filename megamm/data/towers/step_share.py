"""With the towers on all stages: a rank's share of a step's media, and how its features reach the first stage."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megamm.data.batch import TowerCall
from megamm.data.towers.media_assignment import Assignment
from megamm.data.towers.tower_round import TowerRound


class Transfer(NamedTuple):
    """One side of an all-to-all."""

    rows: dict[int, int]  # of each item's features, by the item's number, in the order of the ranks at the other end
    counts: list[int]  # of the rows for each of those ranks


class Exchange(NamedTuple):
    """How one micro-batch's features move among the ranks that share media and have this one's local rank.

    Those ranks are numbered by stage, and within a stage by replica.
    """

    leaving: Transfer
    arriving: Transfer
    is_taken: bool  # This is a first stage whose micro-batch has media, even if it is other local ranks that get it.


@dataclass(frozen=True)
class StepShare:
    calls: tuple[TowerCall, ...]
    items: list[int]  # the numbers of the calls' items, in order
    exchanges: list[Exchange]  # in the order of the micro-batches

    @property
    def rows(self) -> int:
        """The number of features that this rank makes or is sent."""
        return sum(sum(one.leaving.counts) + sum(one.arriving.counts) for one in self.exchanges)


def step_share(step: TowerRound, calls: tuple[TowerCall, ...], computed: list[Assignment]) -> StepShare:
    layout = step.layout
    sharing = step.setup.towers.replicas(layout)
    first, replicas = sharing.start, len(sharing)
    here, ranks = layout.pp.rank * replicas + layout.dp.rank - first, layout.pp.size * replicas
    leaving, arriving = defaultdict(list), defaultdict(list)
    for one in step.assignments:
        if one.owner.local_rank == layout.local_rank:
            source, destination = one.owner.stage * replicas + one.owner.replica - first, one.replica - first
            if source == here:
                leaving[one.micro_batch].append((destination, one.number, one.item.features))
            if destination == here:
                arriving[one.micro_batch].append((source, one.number, one.item.features))
    exchanges = [
        Exchange(_transfer(leaving[number], ranks), _transfer(arriving[number], ranks), number in step.owners)
        for number in sorted({one.micro_batch for one in step.assignments})
    ]
    return StepShare(calls, [one.number for one in computed], exchanges)


def _transfer(items: Sequence[tuple[int, int, int]], ranks: int) -> Transfer:
    """`items` are (rank at the other end, number, rows)."""
    counts = [0] * ranks
    for rank, _, rows in items:
        counts[rank] += rows
    return Transfer({number: rows for _, number, rows in sorted(items)}, counts)
