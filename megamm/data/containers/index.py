"""Where each row of a file is. One process finds that out, once; the index stays on disk."""

import contextlib
import gzip
import hashlib
import io
import json
import shutil
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from megamm.data.cache import name_for, one_at_a_time, published
from megamm.errors import UserError

GZIP = b"\x1f\x8b"
_SMALL = 2**16  # Up to this many bytes, a file is scanned at every start and leaves nothing in the cache.
_ENTRY = struct.Struct("<5q")


class Entry(NamedTuple):
    start: int
    stop: int
    # For messages. They count from 1, and 0 means that one does not apply.
    line: int = 0
    row: int = 0
    item: int = 0


# (file, copy, digest). If the file cannot be read at an offset, a scan writes a copy that can, and indexes that.
Scan = Callable[[Path, IO[bytes], Any], Iterator[Entry]]


class Index:
    def __init__(self, path: Path, scan: Scan, cache: Path, variant: Any = None) -> None:
        """`variant` is whatever else the scan depends on."""
        self._path, self._scan, status = path, scan, path.stat()
        self._size = status.st_size
        self.folder: Path | None = None
        self._table: bytes | Path
        self.content: bytes | Path
        if self._size <= _SMALL:
            table, copy = io.BytesIO(), io.BytesIO()
            facts = self._build(table, copy)
            self._table, self.content = table.getvalue(), copy.getvalue() or path.read_bytes()
        else:
            # No tool can set ctime back, as `cp -p` and `rsync -t` do with mtime.
            stamp = name_for(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            self.folder = cache / "indexes" / name_for(path.resolve(), variant) / stamp
            facts = _read_facts(self.folder) or self._store(self.folder)
            self._table, self.content = self.folder / "table", self.folder / "copy" if facts["copy"] else path
        self.digest: str = facts["digest"]
        self._entries: int = facts["table"] // _ENTRY.size

    def __len__(self) -> int:
        return self._entries

    def __getitem__(self, index: int) -> Entry:
        if not 0 <= index < self._entries:
            raise IndexError(index)
        return Entry(*_ENTRY.unpack(self._read(self._table, index * _ENTRY.size, _ENTRY.size)))

    def read(self, entry: Entry) -> bytes:
        return self._read(self.content, entry.start, entry.stop - entry.start)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Losing the file is no fault of one sample, so it is never skipped."""
        try:
            if self._path.stat().st_size != self._size:
                raise UserError(f"{self._path} changed while it was in use. Start the run again.")
            yield
        except OSError as error:
            raise UserError(f"{self._path} or its index can no longer be read ({error}). Restore it.") from None

    def _read(self, source: bytes | Path, start: int, size: int) -> bytes:
        if isinstance(source, bytes):
            return source[start : start + size]
        with self.reading(), source.open("rb") as file:
            file.seek(start)
            return file.read(size)

    def _build(self, table: IO[bytes], copy: IO[bytes]) -> dict[str, Any]:
        digest = hashlib.sha256()
        for entry in self._scan(self._path, copy, digest):
            table.write(_ENTRY.pack(*entry))
        return {"digest": digest.hexdigest(), "table": table.tell(), "copy": copy.seek(0, io.SEEK_END)}

    def _store(self, folder: Path) -> dict[str, Any]:
        with one_at_a_time(folder.with_name("lock")):
            if facts := _read_facts(folder):
                return facts
            with published(folder / "table") as table, published(folder / "copy") as copy:
                facts = self._build(table, copy)
            with published(folder / "facts.json") as file:
                file.write(json.dumps(facts).encode())
            for other in folder.parent.iterdir():  # One of a file that was only touched may still be in use.
                if (_read_facts(other) or facts)["digest"] != facts["digest"]:
                    shutil.rmtree(other, ignore_errors=True)
            return facts


def _read_facts(folder: Path) -> dict[str, Any] | None:
    try:
        facts = json.loads((folder / "facts.json").read_bytes())
        return facts if all((folder / name).stat().st_size == facts[name] for name in ("table", "copy")) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def open_unpacked(path: Path) -> Any:
    with path.open("rb") as file:
        return gzip.open(path) if file.read(2) == GZIP else path.open("rb", buffering=2**16)
