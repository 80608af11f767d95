"""The position as a checkpoint stores it. Later releases must still read every version."""

import base64
import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from megamm.data.loader.skipped_rows import Counts
from megamm.data.segments import Length
from megamm.data.stream.mixture import Progress
from megamm.data.stream.packs import Position, StreamOptions
from megamm.data.stream.position.contents import FileContent, SourceContent, whole_sources
from megamm.data.stream.window import WindowLengths
from megamm.errors import UserError

_VERSION = 2
_OPTIONS = ("seq_length", "seed", "shuffle", "packing", "truncate")


class SavedPosition(NamedTuple):
    streams: Sequence[Progress]  # one for each source if they have weights, and otherwise one
    options: StreamOptions
    sources: Sequence[SourceContent]
    counts: Counts
    lists_files: bool = True  # Version 1 knew only whole sources, so each stands as one file.

    def to_json(self) -> dict[str, Any]:
        streams = [
            {
                **one.position._asdict(),
                "packs": one.packs,
                "number": one.number,
                "packed_from": list(one.packed_from),
                "remaining": as_text(one.remaining),
            }
            for one in self.streams
        ]
        sources = [
            {
                "weight": source.weight,
                "files": [{**file._asdict(), "fingerprints": as_text(file.fingerprints)} for file in source.files],
            }
            for source in self.sources
        ]
        options, rows = dataclasses.asdict(self.options), self.counts._asdict()
        return {"version": _VERSION, "streams": streams, "options": options, "sources": sources, "rows": rows}

    @classmethod
    def from_json(cls, state: dict[str, Any], data: dict[str, Any] | None) -> "SavedPosition":
        """Reads a position of any version. `data` is the checkpoint's description of its data."""
        if state.get("version") == 1 and data is not None:
            return cls._from_version_1(state, data)
        if state.get("version") != _VERSION:
            raise UserError("the saved data position is from another release of megamm. Resume with that release.")
        streams = [
            Progress(one["number"], _position(one), one["packs"], packed_from(one), as_bytes(one["remaining"]))
            for one in state["streams"]
        ]
        sources = [SourceContent(one["weight"], tuple(map(_file, one["files"]))) for one in state["sources"]]
        return cls(streams, _options(state["options"]), sources, Counts(**state["rows"]))

    @classmethod
    def _from_version_1(cls, state: dict[str, Any], data: dict[str, Any]) -> "SavedPosition":
        streams = [Progress(number, _position(one), one["packs"]) for number, one in enumerate(state["streams"])]
        return cls(streams, _options(data), whole_sources(data["sources"]), Counts(**state["rows"]), lists_files=False)


def packed_from(stream: dict[str, Any]) -> tuple[Length, ...]:
    return WindowLengths(stream["packed_from"]).rows


def _position(stream: dict[str, Any]) -> Position:
    return Position(stream["epoch"], stream["window"], stream["offset"])


def _options(fields: dict[str, Any]) -> StreamOptions:
    return StreamOptions(**{name: fields[name] for name in _OPTIONS})


def _file(fields: dict[str, Any]) -> FileContent:
    return FileContent(fields["name"], fields["rows"], fields["digest"], as_bytes(fields["fingerprints"]))


def as_text(content: bytes) -> str:
    return base64.b64encode(zlib.compress(content)).decode() if content else ""


def as_bytes(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text)) if text else b""
