"""The rows of a Parquet or Arrow file."""

import bisect
import contextlib
import functools
import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from megamm.data.cache import cache_file, one_at_a_time
from megamm.data.sources.containers.expansion import check_expansion
from megamm.data.sources.containers.features import Features, as_row, read_features
from megamm.data.sources.containers.index import Index, RowLocation, Summary
from megamm.errors import BadSample, UserError
from megamm.storage import AnyPath, RemotePath, size_of

_CHUNK = 2**20
_BATCH_ROWS = 1024


class ArrowRows:
    """Parquet cannot give one row without its whole group, so a group is unpacked to the cache on first use."""

    def __init__(self, path: AnyPath, cache: Path, is_parquet: bool) -> None:
        self._path, self._is_parquet = path, is_parquet
        with naming_damage(path):
            self._index = Index(path, _scan_parquet if is_parquet else _scan_arrow, cache)
        self.name, self.digest = path.name, self._index.digest
        self._starts = [0, *(self._index[group].stop for group in range(len(self._index)))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        group = bisect.bisect_right(self._starts, index) - 1
        with self._index.reading(), naming_damage(self._path):
            table, features = _table(self._index, group, self._is_parquet)
        try:
            return as_row(table.slice(index - self._starts[group], 1).to_pylist()[0], table.schema, features)
        except (ValueError, OverflowError) as error:
            raise BadSample(f"has a value that cannot be read ({error}). Fix or remove the row.") from None

    def where(self, index: int) -> str:
        return f"{self._path}, row {index + 1}"


def stored_classes(path: AnyPath, is_parquet: bool) -> dict[str, tuple[str, ...]]:
    """Returns the names of each column's classes. Only the schema is read."""
    with naming_damage(path), _opened(path) as file:
        return read_features(pq.read_schema(file) if is_parquet else _reader(file).schema).classes


@functools.lru_cache(maxsize=1024)  # They are mapped, not loaded.
def _table(index: Index, group: int, is_parquet: bool) -> tuple[pa.Table, Features]:
    table = _row_group(index, group) if is_parquet else _mapped(index.content)
    return table, read_features(table.schema)


def _row_group(index: Index, group: int) -> pa.Table:
    if index.folder is None:
        copy = io.BytesIO()
        _unpack(index, group, copy)
        return _mapped(copy.getvalue())
    unpacked = index.folder / f"group-{group}.arrow"
    if not unpacked.exists():
        with one_at_a_time(unpacked.with_suffix(".lock")):
            if not unpacked.exists():  # Another process may have written it meanwhile.
                with cache_file(unpacked) as file:
                    _unpack(index, group, file)
    return _mapped(unpacked)


def _unpack(index: Index, group: int, copy: IO[bytes]) -> None:
    content = index.content
    with pa.OSFile(str(content)) if isinstance(content, Path) else _opened(content) as file:
        buffer = 8 * _CHUNK if isinstance(content, RemotePath) else _CHUNK
        unpack_groups(index.path, pq.ParquetFile(file, buffer_size=buffer, pre_buffer=False), [group], copy)


def unpack_groups(path: AnyPath, parquet: pq.ParquetFile, groups: Iterable[int], copy: IO[bytes]) -> None:
    """Unpacks row groups into `copy`, a piece at a time: one group may be the whole file.

    The stated sizes count a repeated value once, so the pieces start at one row and grow with what they turn out to be.
    """
    packed = rows = 0
    with pa.ipc.new_stream(copy, parquet.schema_arrow) as writer:
        for group in groups:
            sizes = parquet.metadata.row_group(group)
            packed += sum(sizes.column(number).total_compressed_size for number in range(sizes.num_columns))
            rows += sizes.num_rows
            most = min(_BATCH_ROWS, 16 * _CHUNK * sizes.num_rows // max(sizes.total_byte_size, 1))
            for batch in parquet.iter_batches(1, [group], use_threads=False):
                check_expansion(path, packed, copy.tell() + batch.nbytes, rows / parquet.metadata.num_rows)
                writer.write_batch(batch)
                fitting = 16 * _CHUNK * batch.num_rows // max(batch.nbytes, 1)
                parquet.reader.set_batch_size(max(1, min(most, fitting, 2 * batch.num_rows)))


def unmap_tables() -> None:
    _table.cache_clear()


def _opened(content: bytes | AnyPath) -> Any:
    if isinstance(content, RemotePath):  # The columns are read in turns, so reading ahead would only waste.
        return _opened(content.copy) if content.copy else pa.PythonFile(content.open("rb", 0), "r")
    return pa.BufferReader(content) if isinstance(content, bytes) else pa.memory_map(str(content))


def _reader(file: Any) -> Any:
    open_reader = pa.ipc.open_file if file.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream
    file.seek(0)
    return open_reader(file, options=pa.ipc.IpcReadOptions(use_threads=False))


def _batches(file: Any) -> Iterator[pa.RecordBatch]:
    if isinstance(reader := _reader(file), pa.RecordBatchFileReader):
        return map(reader.get_batch, range(reader.num_record_batches))
    return iter(reader)


def _mapped(content: bytes | AnyPath) -> pa.Table:
    with _opened(content) as file:
        return pa.Table.from_batches(_batches(file))


def _scan_arrow(path: AnyPath, copy: IO[bytes], summary: Summary) -> Iterator[RowLocation]:
    with path.open("rb") as stored:
        while chunk := stored.read(_CHUNK):
            summary.update(chunk)
    rows, writer, allocated = 0, None, pa.total_allocated_bytes()
    with _opened(path) as file, contextlib.ExitStack() as stack:
        for batch in _batches(file):
            if not rows and not writer and pa.total_allocated_bytes() > allocated:  # compressed: cannot be mapped
                writer = stack.enter_context(pa.ipc.new_stream(copy, batch.schema))
            if writer:
                check_expansion(path, file.size(), copy.tell() + batch.nbytes)
                writer.write_batch(batch)
            rows += batch.num_rows
    yield RowLocation(0, rows)


def _scan_parquet(path: AnyPath, copy: IO[bytes], summary: Summary) -> Iterator[RowLocation]:
    """Yields each row group. Embedded media counts in the digest by its size only, so that it is not read."""
    with _opened(path) as file:
        metadata, rows, unpacked, size = pq.read_metadata(file), 0, 0, size_of(path)
    with path.open("rb") as file:
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for number in range(group.num_columns):
                column, kind = group.column(number), metadata.schema.column(number)
                summary.update(json.dumps([column.path_in_schema, column.total_compressed_size]).encode())
                unpacked += column.total_uncompressed_size + column.num_values  # Repeats and nulls are stated as free.
                check_expansion(path, size, unpacked)
                if kind.physical_type == "BYTE_ARRAY" and kind.logical_type.type == "NONE":
                    summary.skips_media = True
                else:
                    file.seek(column.dictionary_page_offset or column.data_page_offset)
                    for left in range(column.total_compressed_size, 0, -_CHUNK):
                        summary.update(file.read(min(left, _CHUNK)))
            yield RowLocation(rows, rows + group.num_rows)
            rows += group.num_rows


@contextlib.contextmanager
def naming_damage(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except (MemoryError, pa.ArrowCapacityError):
        raise UserError(
            f"{path} expands to more than fits in memory when it is unpacked. Save it in smaller batches, or without "
            "compression."
        ) from None
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged, incomplete or gone ({error}). Copy it again.") from None
