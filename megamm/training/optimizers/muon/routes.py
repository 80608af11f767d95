"""Which rank orthogonalises each matrix, and how its blocks get there and back. All ranks work out the same routes."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from megamm.training.optimizers.muon.newton_schulz import iteration_flops

# The most values that a rank orthogonalises at once, or sends or receives in a collective, unless one matrix has more.
BATCH_VALUES = 2**26

type Key = tuple[str, int]  # a parameter's name, and which of its matrices


class Block(NamedTuple):
    """A rectangle of a matrix that a rank holds."""

    matrix: Key
    rows: range
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def values(self) -> int:
        return len(self.rows) * len(self.columns)


class Move(NamedTuple):
    block: Block
    source: int
    target: int


class Exchange(NamedTuple):
    """One rank's part in one all-to-all. The moves are in the order of the other ranks."""

    sent: list[Move]
    received: list[Move]


class Round(NamedTuple):
    """One rank's part in orthogonalising a batch of matrices on each rank."""

    matrices: list[Key]  # those that it orthogonalises
    own_blocks: list[Block]  # its own blocks of those, which do not travel
    gathers: list[Exchange]  # the other blocks come
    returns: list[Exchange]  # the results go to all other ranks that hold a block


def plan_rounds(held: Sequence[Sequence[Block]], shapes: Mapping[Key, tuple[int, int]], rank: int) -> list[Round]:
    """`held` has each rank's blocks. Replicas hold equal blocks."""
    holders: dict[Key, dict[Block, list[int]]] = defaultdict(lambda: defaultdict(list))
    for holder, blocks in enumerate(held):
        for block in blocks:
            holders[block.matrix][block].append(holder)
    for key, ranks_of in holders.items():
        assert sum(block.values for block in ranks_of) == shapes[key][0] * shapes[key][1], f"{key} is not covered once"
    rounds = []
    for batches in itertools.zip_longest(*_assign(holders, shapes, len(held)), fillvalue=list[Key]()):
        gathers, returns = [], []
        for owner, batch in enumerate(batches):
            for block, ranks in (item for key in batch for item in holders[key].items()):
                if owner not in ranks:
                    gathers.append(Move(block, min(ranks, key=lambda holder: abs(holder - owner)), owner))
                returns += [Move(block, owner, holder) for holder in ranks if holder != owner]
        own = [block for key in batches[rank] for block, ranks in holders[key].items() if rank in ranks]
        exchanges = (list(_exchanges(moves, rank, len(held))) for moves in (gathers, returns))
        rounds.append(Round(batches[rank], own, *exchanges))
    return rounds


def _assign(
    holders: Mapping[Key, Mapping[Block, list[int]]], shapes: Mapping[Key, tuple[int, int]], ranks: int
) -> list[list[list[Key]]]:
    """Returns each rank's batches. The costliest matrix first, each goes to the least busy of those that hold of it."""
    batches: list[list[list[Key]]] = [[] for _ in range(ranks)]
    flops, room = [0] * ranks, [0] * ranks
    for key in sorted(holders, key=lambda key: (-iteration_flops(shapes[key]), shapes[key], key)):
        owner = min(itertools.chain(*holders[key].values()), key=lambda rank: (flops[rank], rank))
        flops[owner] += iteration_flops(shapes[key])
        if (values := shapes[key][0] * shapes[key][1]) > room[owner]:
            batches[owner].append([])
            room[owner] = BATCH_VALUES
        batches[owner][-1].append(key)
        room[owner] -= values
    return batches


def _exchanges(moves: list[Move], rank: int, ranks: int) -> Iterator[Exchange]:
    """Yields as many as keep each rank's buffers small. With no moves there is none."""
    batches: list[list[Move]] = []
    sent, received = Counter[int](), Counter[int]()
    # In this order all ranks send and receive in each of them.
    for move in sorted(moves, key=lambda move: (move.target - move.source) % ranks):
        before = max(sent[move.source], received[move.target])
        if not batches or (before and before + move.block.values > BATCH_VALUES):
            batches.append([])
            sent, received = Counter(), Counter()
        batches[-1].append(move)
        sent[move.source] += move.block.values
        received[move.target] += move.block.values
    for batch in batches:
        yield Exchange(
            sent=sorted((move for move in batch if move.source == rank), key=lambda move: move.target),
            received=sorted((move for move in batch if move.target == rank), key=lambda move: move.source),
        )
