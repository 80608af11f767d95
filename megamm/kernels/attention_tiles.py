"""Cuts a mask, in which each query sees one range of keys, into tiles that a flash kernel takes."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from megamm.kernels.attention import Sequences
from megamm.kernels.upload import upload

# How the range of keys changes from one query to the next: 2 if its start moves on by one, plus 1 if its stop does.
_STAYS, _GROWS, _SHRINKS, _SLIDES, _JUMPS = range(5)


class _Tile(NamedTuple):
    """Queries and their keys. In a causal tile the last query stands at the last key."""

    queries: range
    keys: range
    causal: bool
    window: int | None = None


class Tiles:
    """Tiles with one kind of mask, for one call of a kernel. No query and no key is in two of them."""

    def __init__(self, tiles: Sequence[_Tile], device: torch.device) -> None:
        self.causal, self.window, self._device = tiles[0].causal, tiles[0].window, device
        self.queries = _rows([tile.queries for tile in tiles], device)
        self.keys = _rows([tile.keys for tile in tiles], device)
        self.query_counts = [len(tile.queries) for tile in tiles]
        self.key_counts = [len(tile.keys) for tile in tiles]

    @functools.cached_property
    def sequences(self) -> Sequences:
        sequences = Sequences.of(self.query_counts, self.key_counts, self._device)
        # With 1, a flash kernel takes its path for decoding, which regroups the heads.
        return sequences._replace(most_queries=max(2, sequences.most_queries))


def cut_into_tiles(ranges: torch.Tensor, device: torch.device) -> list[Tiles]:
    """Returns the calls that cover a mask. `ranges` is [queries, 2], on the host: where each one's keys start and stop.

    A range may be empty. Each of the other queries is in exactly one tile.
    """
    calls: list[list[_Tile]] = []
    for tile in _tiles(ranges):
        call = next((call for call in calls if _can_follow(call[-1], tile)), None)
        if call is None:
            calls.append([tile])
        else:
            call.append(tile)
    return [Tiles(call, device) for call in calls]


def _can_follow(before: _Tile, tile: _Tile) -> bool:
    is_alike = (before.causal, before.window) == (tile.causal, tile.window)
    return is_alike and max(before.keys[0], before.keys[-1]) < min(tile.keys[0], tile.keys[-1])


def _tiles(ranges: torch.Tensor) -> Iterator[_Tile]:
    """Yields a tile for each run of queries whose ranges change in one way."""
    seeing = (ranges[:, 0] < ranges[:, 1]).nonzero()
    if not len(seeing):
        return
    table = torch.cat([seeing, ranges[seeing[:, 0]]], 1)  # query, start, stop
    moves = table.diff(dim=0)
    is_regular = ((moves == 0) | (moves == 1)).all(1)
    changes = torch.cat([(2 * moves[:, 1] + moves[:, 2]).where(is_regular, _JUMPS), torch.tensor([_JUMPS])])
    kinds, counts = changes.unique_consecutive(return_counts=True)
    first = 0  # in the table, of the queries that have no tile yet
    for change, last in zip(kinds.tolist(), counts.cumsum(0).tolist(), strict=True):
        if change == _JUMPS:
            yield from (_tile(_STAYS, row, row) for row in table[first:last].tolist())
            first = last
        elif first < last:
            yield _tile(change, table[first].tolist(), table[last].tolist())
            first = last + 1


def _tile(change: int, first: list[int], last: list[int]) -> _Tile:
    queries, keys = range(first[0], last[0] + 1), range(first[1], last[2])
    if change == _SHRINKS:  # The far edge of a sliding window is a causal mask, read backwards.
        return _Tile(queries[::-1], keys[::-1], causal=True)
    if change == _SLIDES:
        return _Tile(queries, keys, causal=True, window=first[2] - first[1])
    return _Tile(queries, keys, causal=change == _GROWS)


def _rows(ranges: Sequence[range], device: torch.device) -> slice | torch.Tensor:
    """Returns an index. Rows that lie together get a slice, which copies nothing."""
    if all(one.step == 1 for one in ranges) and all(a.stop == b.start for a, b in itertools.pairwise(ranges)):
        return slice(ranges[0].start, ranges[-1].stop)
    return upload(torch.cat([torch.arange(one.start, one.stop, one.step) for one in ranges]), device)
