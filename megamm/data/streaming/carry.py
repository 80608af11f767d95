"""Carries a streamed position over to today's shards and settings, without reading any of them.

A buffer whose pieces and settings are as they were goes on exactly. What is left of any other is shuffled anew.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from megamm.data.stream.mixture import Progress
from megamm.data.stream.packs import Position, StreamOptions
from megamm.data.streaming.buffers import Buffer, Reading
from megamm.data.streaming.position import StreamedPosition
from megamm.data.streaming.shard_list import ROWS_A_SHARD, StreamedSet, name_keys
from megamm.data.streaming.shard_order import Cursor, Frontier, Piece, ShardOrder, SourcePlace, shard_keys
from megamm.data.streaming.shard_stream import stream_sources

# What tells that a source is one that the checkpoint knew, from the surest sign on.
_SIGNS = (("digest", "given"), ("digest",), ("given", "depth"), ("first_path", "depth"))


def carry_streams(
    saved: StreamedPosition, dataset: StreamedSet, options: StreamOptions
) -> tuple[tuple[Progress, ...], list[str]]:
    """Returns the progress of each of today's streams, and notices."""
    carrier = _Carrier(saved, dataset, options)
    return carrier.progress(), list(dict.fromkeys(carrier.notices))


class _Carrier:
    def __init__(self, saved: StreamedPosition, dataset: StreamedSet, options: StreamOptions) -> None:
        self._saved, self._dataset, self._options = saved, dataset, options
        self._was = _match_sources(saved, dataset)
        self._places = [place for stream in saved.streams for place in stream.reading.frontier.sources]
        self._unused = itertools.count(max(stream.number for stream in saved.streams) + 1)
        self._taken_numbers: set[int] = set()
        new = [source.name for number, source in enumerate(dataset.sources) if number not in self._was]
        self.notices = [f"{name} is a new source, and is read from its start." for name in new]

    def progress(self) -> tuple[Progress, ...]:
        streams = list(map(self._carried, stream_sources(self._dataset, by_source=False)))
        shares: Sequence[float | None] = self._dataset.weights or [None] * len(self._dataset.sources)
        weights = {self._was.get(number): share for number, share in enumerate(shares)}
        if weights == {number: source.weight for number, source in enumerate(self._saved.sources)}:
            return tuple(streams)
        # Or a source would get all the packs until it had caught up with its new share of the past.
        return tuple(stream._replace(packs=0) for stream in streams)

    def _carried(self, sources: list[int]) -> Progress:
        is_now = {self._was[number]: number for number in sources if number in self._was}
        earlier = [self._saved.streams[was] for was in is_now] if len(self._saved.streams) > 1 else self._saved.streams
        if not is_now:
            return Progress(next(self._unused))
        number = next(self._unused) if earlier[0].number in self._taken_numbers else earlier[0].number
        self._taken_numbers.add(number)
        order, epoch = ShardOrder(self._dataset, sources, self._options, number), min(x.position.epoch for x in earlier)
        places = [
            self._place(n) if n in self._was else new for n, new in zip(sources, order.unread(epoch), strict=True)
        ]

        shards, restarted = self._shard_numbers(is_now, order)
        cursors = [_moved(x, shards) for one in earlier for x in one.reading.frontier.cursors if x.shard in shards]
        frontier = order.moved(Frontier(epoch, tuple(places), ()), cursors + restarted)
        pieces = tuple(
            _moved_piece(x, shards) for one in earlier for x in one.reading.pieces if x.cursor.shard in shards
        )
        reading = Reading(frontier, max(one.reading.turn for one in earlier), pieces)

        same_options = self._saved.options.orders_like(self._options)
        first = earlier[0]
        has_same_pieces = (len(earlier), len(pieces), number) == (1, len(first.reading.pieces), first.number)
        if pieces and same_options and has_same_pieces:
            return first._replace(reading=reading)
        if not pieces and not frontier.cursors:
            reading = reading._replace(frontier=order.start(epoch + 1))
        unread = [flags for one in earlier for piece, flags in self._unread(one) if piece.cursor.shard in shards]
        remaining = np.packbits(np.concatenate(unread)).tobytes() if pieces else b""
        return Progress(number, Position(reading.frontier.epoch), first.packs, remaining=remaining, reading=reading)

    def _place(self, number: int) -> SourcePlace:
        source, before = self._dataset.sources[number], self._saved.sources[self._was[number]]
        place = self._places[self._was[number]]
        if before.digest == source.digest or before.last_opened is None:
            return place
        self.notices.append(
            f"the shards of {source.name} have changed. A new one whose turn has passed waits for the next epoch."
        )
        if place.salt is not None:
            last = shard_keys(name_keys([before.last_opened]), place.salt)
            return place._replace(opened=int((shard_keys(source.keys, place.salt) <= last).sum()))
        if before.last_opened in source.names:
            return place._replace(opened=source.names.index(before.last_opened) + 1)
        return place._replace(opened=sum(name < before.last_opened for name in source.names))

    def _shard_numbers(self, is_now: dict[int, int], order: ShardOrder) -> tuple[dict[int, int], list[Cursor]]:
        """Returns today's number of each open shard that is as it was, and a cursor at the start of each edited one."""
        numbers, restarted = {}, []
        for was, shard in self._saved.shards.items():
            if shard.source not in is_now:
                continue
            source, first = (
                self._dataset.sources[is_now[shard.source]],
                self._dataset.first_shards[is_now[shard.source]],
            )
            if (before := self._saved.sources[shard.source]).digest == source.digest:
                numbers[was] = first + was - before.first_shard
            elif shard.name in source.names:
                now = first + source.names.index(shard.name)
                if None in (sizes := {shard.size, self._dataset.shards[now].size}) or len(sizes) == 1:
                    numbers[was] = now
                else:
                    restarted.append(Cursor(now, order.piece_rows, salt=None))
                    self.notices.append(
                        f"{shard.name} was being read, and has changed. It is read from its start, so this epoch "
                        "repeats those of its rows that have trained."
                    )
        return numbers, restarted

    def _unread(self, stream: Progress) -> list[tuple[Piece, np.ndarray]]:
        """Returns each of a saved buffer's pieces, with a flag for each row that has yet to have its turn."""
        if not (pieces := stream.reading.pieces):
            return []
        options, place = self._saved.options.of_stream(stream.number), stream.position[1:]
        buffer = Buffer(stream.reading, _never_measured, options, stream.remaining, place, stream.packed_from)
        bounds = list(itertools.accumulate(len(piece.rows) for piece in pieces))
        return list(zip(pieces, np.split(~buffer.packs.passed(), bounds[:-1]), strict=True))


def _match_sources(saved: StreamedPosition, dataset: StreamedSet) -> dict[int, int]:
    """Maps the number of each source that the checkpoint knew to its number there."""
    matched: dict[int, int] = {}
    for signs in _SIGNS:
        for number, now in enumerate(dataset.sources):
            for was, before in enumerate(saved.sources):
                is_free = number not in matched and was not in matched.values()
                if is_free and all(getattr(now, sign) == getattr(before, sign) for sign in signs):
                    matched[number] = was
    return matched


def _moved(cursor: Cursor, shards: dict[int, int]) -> Cursor:
    return cursor._replace(shard=shards[cursor.shard])


def _moved_piece(piece: Piece, shards: dict[int, int]) -> Piece:
    shift = (shards[piece.cursor.shard] - piece.cursor.shard) * ROWS_A_SHARD
    rows = range(piece.rows.start + shift, piece.rows.stop + shift)
    return Piece(_moved(piece.cursor, shards), rows, piece.size, piece.after and _moved(piece.after, shards))


def _never_measured(rows: np.ndarray) -> Sequence[int]:
    raise AssertionError("a saved position has the lengths of its window")
