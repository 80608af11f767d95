"""A buffer is a piece of each open shard. Its rows are shuffled and packed as a small set's would be."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from megamm.data.segments import Length, key_of, row_of, segment_of
from megamm.data.stream.packs import Measuring, Pack, PackStream, Position, StreamOptions
from megamm.data.streaming.shard_list import StreamedSet
from megamm.data.streaming.shard_order import Cursor, Frontier, Piece, ShardOrder

_ENOUGH_BYTES = 2**29  # Large rows fill a buffer before they fill a window.


class Fetch(Protocol):
    def __call__(self, cursors: Sequence[Cursor]) -> Callable[[], list[Piece]]:
        """Starts to fetch a piece at each cursor, and returns a function that waits for them."""


class Reading(NamedTuple):
    """Where a stream stands among its shards."""

    frontier: Frontier  # behind the pieces
    turn: int = 0  # the buffer's number, over all epochs. It seeds the order of its rows.
    pieces: tuple[Piece, ...] = ()  # none between two buffers

    @property
    def is_at_epoch_start(self) -> bool:
        _, sources, cursors = self.frontier
        none_has_ended = sum(source.opened for source in sources) == len(cursors)
        return not self.pieces and none_has_ended and not any(cursor.offset for cursor in cursors)


class Filling:
    """The next buffer, while it is fetched. Small shards take several goes to give it a window of rows."""

    def __init__(self, dataset: StreamedSet, order: ShardOrder, fetch: Fetch, frontier: Frontier, rows: int) -> None:
        self._dataset, self._order, self._fetch, self._least_rows = dataset, order, fetch, rows
        self._frontier, self._wait = frontier, fetch(frontier.cursors)

    def finish(self, turn: int) -> Reading:
        pieces, rows, size = list[Piece](), 0, 0
        while True:
            fetched = self._wait()
            self._frontier = self._order.moved(self._frontier, [piece.after for piece in fetched])
            pieces += fetched
            rows += int(in_split(self._dataset, fetched).sum())
            size += sum(piece.size for piece in fetched)
            if rows >= self._least_rows or size >= _ENOUGH_BYTES or not self._frontier.cursors:
                return Reading(self._frontier, turn, tuple(sorted(pieces, key=lambda piece: piece.rows.start)))
            self._wait = self._fetch(self._frontier.cursors)


def in_split(dataset: StreamedSet, pieces: Sequence[Piece]) -> np.ndarray:
    """Returns a flag for each row of the pieces: whether it belongs to this set."""
    return np.concatenate([np.empty(0, dtype=bool), *(dataset.in_split(piece.rows) for piece in pieces)])


class Buffer:
    """Its `PackStream` numbers the rows from 0, and runs for one epoch, whose number is the buffer's turn."""

    def __init__(
        self,
        reading: Reading,
        lengths: Measuring,
        options: StreamOptions,
        remaining: bytes,
        place: tuple[int, int] = (0, 0),
        packed_from: tuple[Length, ...] = (),
    ) -> None:
        """`remaining` has a bit for each row of the pieces, set for those to take. `place` is a window and a pack."""
        self.reading, self.is_empty = reading, not any(remaining)
        self._starts = np.cumsum([0, *(len(piece.rows) for piece in reading.pieces)])
        self._firsts = np.array([piece.rows.start for piece in reading.pieces], dtype=np.int64)
        position, places = Position(reading.turn, *place), range(self._starts[-1])
        self.packs = PackStream(places, lambda x: lengths(self.rows_at(x)), options, position, packed_from, remaining)

    @property
    def has_ended(self) -> bool:
        return self.is_empty or self.packs.position.epoch > self.reading.turn

    def keys_of(self, pack: Pack) -> Pack:
        """Returns a pack of its `PackStream` with the keys that its samples have in the set."""
        rows = self.rows_at(np.array([row_of(key) for key in pack])).tolist()
        return tuple(key_of(row, segment_of(key)) for row, key in zip(rows, pack, strict=True))

    def rows_at(self, places: np.ndarray) -> np.ndarray:
        pieces = np.searchsorted(self._starts, places, side="right") - 1
        return self._firsts[pieces] + (places - self._starts[pieces])
