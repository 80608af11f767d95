"""The rows of a Parquet or Arrow file."""

import bisect
import contextlib
import functools
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from megamm.data.cache import one_at_a_time, published
from megamm.data.containers.index import Entry, Index
from megamm.errors import BadSample, UserError

_CHUNK = 2**20


class ArrowRows:
    """Parquet cannot give one row without its whole group, so a group is unpacked to the cache on first use."""

    def __init__(self, path: Path, cache: Path, is_parquet: bool) -> None:
        self._path, self._is_parquet = path, is_parquet
        with _naming(path):
            self._index = Index(path, _scan_parquet if is_parquet else _scan_arrow, cache)
        self.name, self.digest = path.name, self._index.digest
        self._starts = [0, *(self._index[group].stop for group in range(len(self._index)))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        group = bisect.bisect_right(self._starts, index) - 1
        with self._index.reading(), _naming(self._path):
            table = _table(self._index, group, self._is_parquet)
        try:
            return _without_nulls(table.slice(index - self._starts[group], 1).to_pylist()[0])
        except (ValueError, OverflowError) as error:
            raise BadSample(f"has a value that cannot be read ({error}). Fix or remove the row.") from None

    def where(self, index: int) -> str:
        return f"{self._path}, row {index + 1}"


@functools.lru_cache(maxsize=1024)  # They are mapped, not loaded.
def _table(index: Index, group: int, is_parquet: bool) -> pa.Table:
    if not is_parquet:
        return _mapped(index.content)
    if index.folder is None:
        _unpack(index.content, group, copy := io.BytesIO())
        return _mapped(copy.getvalue())
    unpacked = index.folder / f"group-{group}.arrow"
    if not unpacked.exists():
        with one_at_a_time(unpacked.with_suffix(".lock")):
            if not unpacked.exists():
                with published(unpacked) as file:
                    _unpack(index.content, group, file)
    return _mapped(unpacked)


def _unpack(content: bytes | Path, group: int, copy: IO[bytes]) -> None:
    """A piece at a time: one group may be the whole file."""
    with pa.BufferReader(content) if isinstance(content, bytes) else pa.OSFile(str(content)) as file:
        parquet = pq.ParquetFile(file, buffer_size=_CHUNK, pre_buffer=False)
        sizes = parquet.metadata.row_group(group)
        rows = max(1, 16 * _CHUNK * sizes.num_rows // max(sizes.total_byte_size, 1))
        with pa.ipc.new_stream(copy, parquet.schema_arrow) as writer:
            for batch in parquet.iter_batches(min(rows, 2**14), [group], use_threads=False):
                writer.write_batch(batch)


def _opened(content: bytes | Path) -> Any:
    return pa.BufferReader(content) if isinstance(content, bytes) else pa.memory_map(str(content))


def _batches(file: Any) -> Iterator[pa.RecordBatch]:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if file.read_at(6, 0) != b"ARROW1":
        return iter(pa.ipc.open_stream(file, options=options))
    reader = pa.ipc.open_file(file, options=options)
    return map(reader.get_batch, range(reader.num_record_batches))


def _mapped(content: bytes | Path) -> pa.Table:
    with _opened(content) as file:
        return pa.Table.from_batches(_batches(file))


def _scan_arrow(path: Path, copy: IO[bytes], digest: Any) -> Iterator[Entry]:
    with path.open("rb") as stored:
        while chunk := stored.read(_CHUNK):
            digest.update(chunk)
    rows, writer, allocated = 0, None, pa.total_allocated_bytes()
    with _opened(path) as file, contextlib.ExitStack() as stack:
        for batch in _batches(file):
            if not rows and not writer and pa.total_allocated_bytes() > allocated:  # compressed: cannot be mapped
                writer = stack.enter_context(pa.ipc.new_stream(copy, batch.schema))
            if writer:
                writer.write_batch(batch)
            rows += batch.num_rows
    yield Entry(0, rows)


def _scan_parquet(path: Path, copy: IO[bytes], digest: Any) -> Iterator[Entry]:
    """Embedded media counts in the digest by its size only, so that the scan does not read it."""
    metadata, rows = pq.read_metadata(path), 0
    with path.open("rb") as file:
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for number in range(group.num_columns):
                column, kind = group.column(number), metadata.schema.column(number)
                digest.update(json.dumps([column.path_in_schema, column.total_compressed_size]).encode())
                if kind.physical_type != "BYTE_ARRAY" or kind.logical_type.type != "NONE":
                    file.seek(column.dictionary_page_offset or column.data_page_offset)
                    for left in range(column.total_compressed_size, 0, -_CHUNK):
                        digest.update(file.read(min(left, _CHUNK)))
            yield Entry(rows, rows + group.num_rows)
            rows += group.num_rows


def _without_nulls(value: Any) -> Any:
    """A table gives every struct the fields of all others, such as the arguments of every other tool."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged, incomplete or gone ({error}). Copy it again.") from None
