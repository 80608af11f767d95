"""The packs of a streamed set, one buffer after the other. No layout changes their order."""

from collections.abc import Sequence

import numpy as np

from megamm.data.segments import Length
from megamm.data.stream.mixture import Progress
from megamm.data.stream.packs import EMPTY_WINDOWS, Measuring, NothingUsable, Pack, Position, StreamOptions
from megamm.data.streaming.buffers import Buffer, Fetch, Filling, Reading, in_split
from megamm.data.streaming.shard_list import StreamedSet
from megamm.data.streaming.shard_order import Frontier, Piece, ShardOrder
from megamm.parallel.agreement import AgreedError

_NO_ROWS = np.empty(0, dtype=np.int64)


def stream_sources(dataset: StreamedSet, by_source: bool) -> list[list[int]]:
    """Returns the numbers of each stream's sources."""
    numbers = list(range(len(dataset.sources)))
    return [[number] for number in numbers] if by_source or dataset.weights else [numbers]


class ShardStream:
    """Stands in for a `PackStream`. Nothing is fetched until packs are taken."""

    def __init__(
        self,
        dataset: StreamedSet,
        sources: Sequence[int],
        fetch: Fetch,
        lengths: Measuring,
        options: StreamOptions,
        progress: Progress,
    ) -> None:
        self._dataset, self._sources, self._fetch, self._lengths = dataset, sources, fetch, lengths
        self._order = ShardOrder(dataset, sources, options, progress.number)
        self._options = options.of_stream(progress.number)
        self.position, self.packed_from, self.remaining = progress.position, progress.packed_from, progress.remaining
        self.reading: Reading = progress.reading or Reading(self._order.start(self.position.epoch))
        self.entered: list[np.ndarray] = []
        self._buffer: Buffer | None = None
        self._next: Filling | Buffer | AgreedError | None = None
        self._window = self._upcoming = _NO_ROWS
        self._epoch_has_packs = self.reading.turn > 0 or bool(self.reading.pieces)
        self._unusable, self._last_tried = 0, -1  # rows since the last pack

    def take(self, count: int, stop_at_epoch_end: bool = False) -> list[Pack]:
        """Returns the next `count` packs. Empty packs fill a step that the end of an epoch cuts short."""
        taken, epoch = list[Pack](), self.position.epoch
        while not (stop_at_epoch_end and self.position.epoch > epoch):
            # An epoch that ends in buffers without a pack must not leave a step of nothing.
            if len(taken) == count and (self._buffer or not stop_at_epoch_end):
                break
            taken += self._take_from_buffer(count - len(taken))
            if self._buffer and self._buffer.has_ended:
                self._close_buffer(may_be_empty=stop_at_epoch_end and len(self._dataset.sources) > 1)
        return taken + [()] * (count - len(taken))

    def upcoming_rows(self) -> np.ndarray:
        """Returns the rows of the next window to be packed. Halfway through a buffer, it has the next one fetched."""
        rows, is_in_next = _NO_ROWS, self._next is not None
        if buffer := self._buffer:
            (_, window, offset), windows = buffer.packs.position, buffer.packs.windows
            if window >= windows // 2 and self._next is None:
                self._next = self._start_filling()
            places = buffer.packs.upcoming_rows()
            is_in_next = bool(len(places) and offset and window + 1 == windows)
            rows = _NO_ROWS if is_in_next else buffer.rows_at(places)
        if is_in_next and isinstance(upcoming := self._next_buffer(), Buffer) and not upcoming.is_empty:
            rows = upcoming.rows_at(upcoming.packs.current_rows())
        self._upcoming = rows
        return rows

    def in_use(self) -> tuple[np.ndarray, tuple[Piece, ...]]:
        """Returns the rows that were measured and may still be taken, and the pieces that may still be read."""
        upcoming = self._next.reading.pieces if isinstance(self._next, Buffer) else ()
        return np.concatenate([self._window, self._upcoming]), self.reading.pieces + upcoming

    def _take_from_buffer(self, count: int) -> list[Pack]:
        buffer = self._buffer = self._buffer or self._open_buffer()
        if buffer.is_empty:
            return []
        stream = buffer.packs
        packs = [buffer.keys_of(pack) for pack in stream.take(count, stop_at_epoch_end=True) if pack]
        entered = list(map(buffer.rows_at, stream.entered))
        stream.entered.clear()
        self.entered += entered
        self.position = stream.position._replace(epoch=self.position.epoch)
        self.packed_from, self.remaining = stream.packed_from, stream.remaining
        if packs:
            self._epoch_has_packs, self._unusable = True, 0
        elif entered:
            self._unusable, self._last_tried = self._unusable + sum(map(len, entered)), int(entered[-1][0])
            if self._unusable >= EMPTY_WINDOWS * self._options.window_rows:
                raise NothingUsable(self._last_tried)
        return packs

    def _open_buffer(self) -> Buffer:
        if self.reading.pieces:  # A saved position stands within them.
            self._fetch_again(self.reading.pieces)
            place = self.position.window, self.position.offset
            return Buffer(self.reading, self._measure, self._options, self.remaining, place, self.packed_from)
        if isinstance(buffer := self._next_buffer(), AgreedError):
            raise buffer
        self.reading, self._next = buffer.reading, None
        return buffer

    def _close_buffer(self, may_be_empty: bool) -> None:
        frontier, turn, _ = self.reading
        if not frontier.cursors:
            if not self._epoch_has_packs and self._unusable:
                raise NothingUsable(self._last_tried)
            if not self._epoch_has_packs and not may_be_empty:
                raise AgreedError(self._dataset.explain_no_rows(self._sources))
            self._epoch_has_packs = False
        self.reading, self._buffer = Reading(self._next_frontier(), turn + 1), None
        self.position, self.packed_from, self.remaining = Position(self.reading.frontier.epoch), (), b""

    def _next_frontier(self) -> Frontier:
        frontier = self.reading.frontier
        return frontier if frontier.cursors else self._order.start(frontier.epoch + 1)

    def _start_filling(self) -> Filling:
        return Filling(self._dataset, self._order, self._fetch, self._next_frontier(), self._options.window_rows)

    def _next_buffer(self) -> Buffer | AgreedError:
        """Waits for the next buffer. An error is held back, as the steps before that buffer are sound."""
        self._next = self._next or self._start_filling()
        if isinstance(self._next, Filling):
            try:
                reading = self._next.finish(self.reading.turn + bool(self.reading.pieces))
            except AgreedError as error:
                self._next = error
            else:
                remaining = np.packbits(in_split(self._dataset, reading.pieces)).tobytes()
                self._next = Buffer(reading, self._measure, self._options, remaining)
        return self._next

    def _fetch_again(self, pieces: Sequence[Piece]) -> None:
        for saved, now in zip(pieces, self._fetch([piece.cursor for piece in pieces])(), strict=True):
            if (saved.rows, saved.after) != (now.rows, now.after):
                raise AgreedError(
                    f"{self._dataset.shards[saved.cursor.shard].path} has other rows than when the checkpoint was "
                    "saved. Restore it, or rename it and pass --on-changed-data continue."
                )

    def _measure(self, rows: np.ndarray) -> Sequence[Length]:
        self._window = rows
        return self._lengths(rows)
