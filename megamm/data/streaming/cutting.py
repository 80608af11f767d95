"""Copies the next records of a tar or of a file of lines, so that they make a small file of the same kind."""

import contextlib
import io
import tarfile
from collections.abc import Iterator
from typing import IO, NamedTuple

from megamm.data.sources.containers.tar_rows import sample_ends
from megamm.data.streaming.shard_bytes import GrowingCopy, ShardBytes
from megamm.data.streaming.shard_order import Cursor

PIECE_BYTES = 2**27  # A piece ends with the record that reaches them.
_CHUNK = 2**20


class Cut(NamedTuple):
    records: int
    stop: int | None  # in the shard; None at its end


def cut_records(shard: ShardBytes, cursor: Cursor, file: IO[bytes], is_tar: bool) -> Cut:
    """Where a piece ends depends on the data alone. Guessing its size only saves requests and bytes."""
    copy = GrowingCopy(shard, cursor.offset, file)

    def guess_rest(records: int, end: int) -> int:
        seen = cursor.offset + end
        rest = 0.9 * (cursor.piece_rows - records) * seen / max(cursor.records + records, 1)
        return int(min(rest, PIECE_BYTES - end, 32 * seen))  # A guess from a few records may be far out.

    copy.ahead, records = guess_rest(0, 0), 0
    for records, end in enumerate((_sample_ends if is_tar else _line_ends)(io.BufferedReader(copy)), 1):
        if (records == cursor.piece_rows or end >= PIECE_BYTES) and cursor.offset + end < shard.size:
            file.truncate(end)
            file.seek(end)
            file.write(bytes(2 * tarfile.BLOCKSIZE if is_tar else 0))
            return Cut(records, cursor.offset + end)
        copy.ahead = guess_rest(records, end)
    return Cut(records, None)


def _sample_ends(file: IO[bytes]) -> Iterator[int]:
    """Stops at any damage. That stays in the piece, whose reader reports it."""
    with contextlib.suppress(tarfile.TarError, ValueError), tarfile.open(fileobj=file, mode="r:") as tar:
        yield from sample_ends(tar)


def _line_ends(file: IO[bytes]) -> Iterator[int]:
    end = 0
    while part := file.readline(_CHUNK):
        end += len(part)
        if part.endswith(b"\n"):
            yield end
