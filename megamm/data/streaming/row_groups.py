"""Divides a Parquet shard into runs of row groups, by its footer, and unpacks one run."""

import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from megamm.data.sources.containers.arrow_rows import naming_damage, unpack_groups
from megamm.data.streaming.cutting import PIECE_BYTES
from megamm.data.streaming.shard_bytes import ShardBytes

_TAIL = 8  # bytes: the footer's length, and the magic


class Run(NamedTuple):
    groups: range  # or documents, of token ids
    first_row: int
    start: int  # in bytes
    stop: int


def read_footer(shard: ShardBytes) -> bytes:
    """Returns a file of the footer alone. pyarrow would ask for 64 KiB, and again for each piece."""
    tail = shard.read(shard.size - _TAIL, shard.size)
    length = int.from_bytes(tail[:4], "little") if tail.endswith(b"PAR1") else 0
    return b"PAR1" + shard.read(max(0, shard.size - _TAIL - length), shard.size - _TAIL) + tail


def runs_of(shard: ShardBytes, footer: bytes, piece_rows: int) -> list[Run]:
    """Returns runs of at least `piece_rows` rows, but for the last. There is always one."""
    with naming_damage(shard.path):
        return _runs(footer, piece_rows)


def unpack_run(shard: ShardBytes, footer: bytes, run: Run, path: Path) -> None:
    """Writes the run as an Arrow stream. Its bytes are fetched at once, to their own place in a sparse file."""
    with tempfile.TemporaryFile(dir=path.parent) as sparse, path.open("wb") as copy:
        sparse.truncate(shard.size)
        sparse.seek(run.start)
        shard.copy(run.start, run.stop, sparse)
        with naming_damage(shard.path):
            parquet = pq.ParquetFile(sparse, metadata=_metadata(footer), buffer_size=2**20, pre_buffer=False)
            unpack_groups(shard.path, parquet, run.groups, copy)


def _metadata(footer: bytes) -> pq.FileMetaData:
    return pq.read_metadata(pa.BufferReader(footer))


@functools.lru_cache(maxsize=16)
def _runs(footer: bytes, piece_rows: int) -> list[Run]:
    metadata, runs = _metadata(footer), list[Run]()
    first_group = first_row = rows = 0
    places: list[int] = []
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        for column in map(group.column, range(group.num_columns)) if group.num_rows else ():
            start = column.dictionary_page_offset or column.data_page_offset
            places += start, start + column.total_compressed_size
        rows += group.num_rows
        start, stop = min(places, default=0), max(places, default=0)
        if rows - first_row >= piece_rows or stop - start >= PIECE_BYTES or number + 1 == metadata.num_row_groups:
            runs.append(Run(range(first_group, number + 1), first_row, start, stop))
            first_group, first_row, places = number + 1, rows, []
    return runs or [Run(range(0), 0, 0, 0)]
