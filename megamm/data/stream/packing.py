"""Groups whole samples into packs of at most `capacity` tokens. Packs hold indexes into `lengths`."""

import bisect
import itertools
from collections.abc import Sequence


def pack_in_order(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    packs: list[list[int]] = []
    room = 0
    for index, length in enumerate(lengths):
        if length > room:
            packs.append([])
            room = capacity
        packs[-1].append(index)
        room -= length
    return packs


def pack_tightly(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Packs by best fit, the longest sample first."""
    packs: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # (free tokens, pack), sorted
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        place = bisect.bisect_left(rooms, (lengths[index], 0))
        if place == len(rooms):
            packs.append([])
            rooms.append((capacity, len(packs) - 1))
        room, pack = rooms.pop(place)
        packs[pack].append(index)
        bisect.insort(rooms, (room - lengths[index], pack))
    return packs


def assign_by_cost(costs: Sequence[float], ranks: int) -> list[list[int]]:
    """Gives each rank equally many packs, of nearly equal cost in total and in each micro-batch.

    The second matters because ranks that share parameters wait for each other in every micro-batch.
    """
    if ranks == 1:
        return [list(range(len(costs)))]
    assigned: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for micro_batch in itertools.batched(sorted(range(len(costs)), key=lambda index: -costs[index]), ranks):
        for index, rank in zip(micro_batch, sorted(range(ranks), key=loads.__getitem__), strict=True):
            assigned[rank].append(index)
            loads[rank] += costs[index]
    return [packs[::-1] for packs in assigned]


def assign_runs_by_cost(costs: Sequence[float], ranks: int, length: int) -> list[list[int]]:
    """Does as `assign_by_cost`, but keeps each run of so many consecutive packs together."""
    runs = list(itertools.batched(range(len(costs)), length))
    assigned = assign_by_cost([sum(costs[pack] for pack in run) for run in runs], ranks)
    return [[pack for run in held for pack in runs[run]] for held in assigned]
