"""A streamed position as a checkpoint stores it. Later releases must still read every version."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from megamm.data.loader.skipped_rows import Counts
from megamm.data.stream.mixture import Progress
from megamm.data.stream.packs import Position, StreamOptions
from megamm.data.stream.position.saved import as_bytes, as_text, packed_from
from megamm.data.streaming.buffers import Reading
from megamm.data.streaming.shard_list import StreamedSet, StreamedSource
from megamm.data.streaming.shard_order import Cursor, Frontier, Piece, SourcePlace, source_order
from megamm.data.streaming.shard_stream import stream_sources
from megamm.errors import UserError

_VERSION = "streamed 1"


class SavedSource(NamedTuple):
    """What finds a source again. Its list of shards is not kept."""

    digest: str
    given: str
    first_path: str
    depth: int
    weight: float | None
    first_shard: int
    last_opened: str | None  # a shard's name


class SavedShard(NamedTuple):
    source: int
    name: str
    size: int | None


class StreamedPosition(NamedTuple):
    streams: Sequence[Progress]  # one for each source if they have weights, and otherwise one
    options: StreamOptions
    sources: Sequence[SavedSource]
    shards: dict[int, SavedShard]  # those that are open, by their numbers
    counts: Counts

    @classmethod
    def of(
        cls, dataset: StreamedSet, streams: Sequence[Progress], options: StreamOptions, counts: Counts
    ) -> "StreamedPosition":
        sources, shards = [], {}
        for numbers, stream in zip(stream_sources(dataset, by_source=False), streams, strict=True):
            reading: Reading = stream.reading
            for number, place in zip(numbers, reading.frontier.sources, strict=True):
                source, weight = dataset.sources[number], dataset.weights[number] if dataset.weights else None
                known_by = source.digest, source.given, source.first_path, source.depth
                sources.append(SavedSource(*known_by, weight, dataset.first_shards[number], _last(source, place)))
            for cursor in (*reading.frontier.cursors, *(piece.cursor for piece in reading.pieces)):
                number = dataset.source_of(cursor.shard)
                name = dataset.sources[number].names[cursor.shard - dataset.first_shards[number]]
                shards[cursor.shard] = SavedShard(number, name, dataset.shards[cursor.shard].size)
        return cls(streams, options, sources, shards, counts)

    def to_json(self) -> dict[str, Any]:
        return {
            "version": _VERSION,
            "streams": list(map(_stream_to_json, self.streams)),
            "options": dataclasses.asdict(self.options),
            "sources": [source._asdict() for source in self.sources],
            "shards": {str(number): shard._asdict() for number, shard in self.shards.items()},
            "rows": self.counts._asdict(),
        }

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> "StreamedPosition":
        if state.get("version") != _VERSION:
            raise UserError("the saved data position is from another release of megamm. Resume with that release.")
        return cls(
            list(map(_stream, state["streams"])),
            StreamOptions(**state["options"]),
            [SavedSource(**source) for source in state["sources"]],
            {int(number): SavedShard(**shard) for number, shard in state["shards"].items()},
            Counts(**state["rows"]),
        )


def _last(source: StreamedSource, place: SourcePlace) -> str | None:
    return source.names[source_order(source, place.salt)[place.opened - 1]] if place.opened else None


def _stream_to_json(stream: Progress) -> dict[str, Any]:
    frontier, turn, pieces = stream.reading
    return {
        **stream.position._asdict(),
        "packs": stream.packs,
        "number": stream.number,
        "packed_from": list(stream.packed_from),
        "remaining": as_text(stream.remaining),
        "turn": turn,
        "sources": [place._asdict() for place in frontier.sources],
        "cursors": [cursor._asdict() for cursor in frontier.cursors],
        "pieces": [
            {
                "cursor": cursor._asdict(),
                "rows": [rows.start, rows.stop],
                "size": size,
                "after": after and after._asdict(),
            }
            for cursor, rows, size, after in pieces
        ],
    }


def _stream(fields: dict[str, Any]) -> Progress:
    position = Position(fields["epoch"], fields["window"], fields["offset"])
    places = tuple(SourcePlace(**place) for place in fields["sources"])
    frontier = Frontier(position.epoch, places, tuple(Cursor(**cursor) for cursor in fields["cursors"]))
    pieces = tuple(
        Piece(Cursor(**one["cursor"]), range(*one["rows"]), one["size"], one["after"] and Cursor(**one["after"]))
        for one in fields["pieces"]
    )
    reading, remaining = Reading(frontier, fields["turn"], pieces), as_bytes(fields["remaining"])
    return Progress(fields["number"], position, fields["packs"], packed_from(fields), remaining, reading)
