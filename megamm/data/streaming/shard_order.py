"""The order in which a stream opens its shards, and how far it has come in those that are open."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megamm.data.stream.packs import StreamOptions
from megamm.data.stream.shuffle import hashed
from megamm.data.streaming.shard_list import StreamedSet, StreamedSource


class Cursor(NamedTuple):
    """Where a shard's next piece starts."""

    shard: int  # its number in the set
    piece_rows: int  # about so many rows make a piece
    salt: int | None  # for the order of the pieces, where the container lets them be shuffled
    offset: int = 0  # bytes or, in Parquet, pieces
    rows: int = 0
    records: int = 0  # lines, or a tar's samples. Not each of them is one row.
    size: int | None = None  # of the shard, once it has been opened


class Piece(NamedTuple):
    """What is fetched of a shard at once."""

    cursor: Cursor
    rows: range  # by their numbers in the set
    size: int  # of its bytes in the shard
    after: Cursor | None  # None if the shard ends with it


class SourcePlace(NamedTuple):
    salt: int | None  # for the order of its shards; None for that of the list
    opened: int = 0


class Frontier(NamedTuple):
    """All that an epoch has yet to read. Without cursors, that is nothing."""

    epoch: int
    sources: tuple[SourcePlace, ...]
    cursors: tuple[Cursor, ...]


def shard_keys(keys: np.ndarray, salt: int) -> np.ndarray:
    """Returns what shards are sorted by. It comes from their names, so a shard that comes or goes moves no other."""
    return hashed(keys, salt)


def source_order(source: StreamedSource, salt: int | None) -> np.ndarray:
    if salt is None:
        return np.arange(len(source.shards))
    return np.argsort(shard_keys(source.keys, salt), kind="stable")


class ShardOrder:
    def __init__(self, dataset: StreamedSet, sources: Sequence[int], options: StreamOptions, number: int) -> None:
        """`sources` are the numbers of the stream's sources, and `number` is its own."""
        self._sources = [dataset.sources[source] for source in sources]
        self._firsts = [dataset.first_shards[source] for source in sources]
        self._options, self._number = options, number
        shards = sum(len(source.shards) for source in self._sources)
        self._at_once = min(dataset.mixing.shards, shards) if options.shuffle else 1
        self.piece_rows = -(-dataset.mixing.rows // self._at_once)
        self._order = functools.lru_cache(2 * len(sources))(lambda n, salt: source_order(self._sources[n], salt))

    def unread(self, epoch: int) -> tuple[SourcePlace, ...]:
        """Returns each source's place at the start of an epoch."""
        salts = hashed(np.arange(len(self._sources)), self._options.seed, self._number, epoch).tolist()
        return tuple(SourcePlace(salt if self._options.shuffle else None) for salt in salts)

    def start(self, epoch: int) -> Frontier:
        return self.moved(Frontier(epoch, self.unread(epoch), ()), ())

    def moved(self, frontier: Frontier, cursors: Sequence[Cursor | None]) -> Frontier:
        """Returns the frontier with these cursors. None is for a shard that has ended, whose turn another takes."""
        places, open_ones = list(frontier.sources), [cursor for cursor in cursors if cursor]
        while len(open_ones) < self._at_once and (source := self._next_source(places)) is not None:
            salt, opened = places[source]
            shard = int(self._order(source, salt)[opened])
            own_salt = None if salt is None else int(hashed(self._sources[source].keys[[shard]], salt, 1)[0])
            open_ones.append(Cursor(self._firsts[source] + shard, self.piece_rows, own_salt))
            places[source] = SourcePlace(salt, opened + 1)
        return Frontier(frontier.epoch, tuple(places), tuple(open_ones))

    def _next_source(self, places: Sequence[SourcePlace]) -> int | None:
        """Draws a source by the shards that it has left, so that all end together, also one that was added late."""
        left = np.cumsum([len(one.shards) - place.opened for one, place in zip(self._sources, places, strict=True)])
        if not left[-1]:
            return None
        drawn = 0 if (salt := places[0].salt) is None else int(hashed(left[-1:], salt, 2)[0]) % int(left[-1])
        return int(np.searchsorted(left, drawn, side="right"))
