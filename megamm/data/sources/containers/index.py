"""Where each row of a file is. One process finds that out, once; the index stays on disk."""

import contextlib
import functools
import hashlib
import io
import json
import shutil
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from megamm.data.cache import cache_file, name_for, one_at_a_time
from megamm.data.sources.remote_shards import version_of
from megamm.errors import UserError
from megamm.storage import AnyPath, RemotePath
from megamm.storage.remote_file import ReadAhead

_SMALL = 2**16  # Up to this many bytes, a file is scanned at every start and leaves nothing in the cache.
_LOCATION = struct.Struct("<5q")


class RowLocation(NamedTuple):
    start: int
    stop: int
    # For messages. They count from 1, and 0 means that one does not apply.
    line: int = 0
    row: int = 0
    item: int = 0


class Summary:
    """What a scan learns of a file as a whole."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()
        self.skips_media = False  # The digest has only the sizes of media that the file holds.
        self.notices: list[str] = []

    def update(self, content: bytes) -> None:
        """Adds to the digest."""
        self._digest.update(content)

    def facts(self) -> dict[str, Any]:
        return {"digest": self._digest.hexdigest(), "skips_media": self.skips_media, "notices": self.notices}


class Stamp(NamedTuple):
    size: int
    modified: int | str  # or an object's version
    changed: int  # No tool can set this back, as `cp -p` and `rsync -t` do with the other time.

    @classmethod
    def of(cls, path: AnyPath) -> "Stamp":
        if isinstance(path, RemotePath):  # It is pinned, so this asks nothing, and each read checks the version.
            return cls(path.status().size, version_of(path), 0)
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


# (file, copy, summary). If the file cannot be read at an offset, a scan writes a copy that can, and indexes that.
Scan = Callable[[AnyPath, IO[bytes], Summary], Iterator[RowLocation]]


class Index:
    def __init__(self, path: AnyPath, scan: Scan, cache: Path, variant: Any = None) -> None:
        """`variant` is whatever else the scan depends on."""
        self.path, self._scan, self._cache, self._variant = path, scan, cache, variant
        self._stamp = Stamp.of(path)
        self.folder: Path | None = None
        self._table: bytes | Path
        self.content: bytes | AnyPath
        if self._stamp.size <= _SMALL:
            table, copy = io.BytesIO(), io.BytesIO()
            facts = self._build(table, copy)
            self._table, self.content = table.getvalue(), copy.getvalue() or read_at(path, 0, _SMALL)
        else:
            self.folder = cache / "indexes" / name_for(_identity(path), variant) / name_for(*self._stamp)
            facts = _read_facts(self.folder) or self._store(self.folder)
            self._table, self.content = self.folder / "table", self.folder / "copy" if facts["copy"] else path
        self.digest: str = facts["digest"]
        self.notices: list[str] = facts.get("notices", [])
        self._skips_media: bool = facts.get("skips_media", True)
        self._count: int = facts["table"] // _LOCATION.size

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> RowLocation:
        if not 0 <= index < self._count:
            raise IndexError(index)
        with self.reading() if self.folder else contextlib.nullcontext():
            return RowLocation(*_LOCATION.unpack(read_at(self._table, index * _LOCATION.size, _LOCATION.size)))

    def read(self, location: RowLocation) -> bytes:
        with self.reading():
            return read_at(self.content, location.start, location.stop - location.start)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Guards a read against a changed or lost file. That is no fault of one sample, so it is never skipped."""
        try:
            is_held = self.folder is None and not self.path.exists()  # A small file is in memory.
            if not is_held and (stamp := Stamp.of(self.path)) != self._stamp:
                if not self._has_same_content(stamp):
                    raise UserError(f"{self.path} changed while it was in use. Start the run again.")
                self._stamp = stamp
            yield
        except OSError as error:
            raise UserError(f"{self.path} or its index can no longer be read ({error}). Restore it.") from None

    def _has_same_content(self, stamp: Stamp) -> bool:
        """Scans the file again, as `touch`, `chmod` and a new hard link move its times too."""
        if stamp.size != self._stamp.size:
            return False
        try:
            again = Index(self.path, self._scan, self._cache, self._variant)
        except UserError:
            return False
        media_may_differ = again._skips_media and stamp.modified != self._stamp.modified
        return again.digest == self.digest and not media_may_differ

    def _build(self, table: IO[bytes], copy: IO[bytes]) -> dict[str, Any]:
        summary = Summary()
        for location in self._scan(self.path, copy, summary):
            table.write(_LOCATION.pack(*location))
        return {**summary.facts(), "table": table.tell(), "copy": copy.seek(0, io.SEEK_END)}

    def _store(self, folder: Path) -> dict[str, Any]:
        with one_at_a_time(folder.with_name("lock")):
            if facts := _read_facts(folder):
                return facts
            with cache_file(folder / "table") as table, cache_file(folder / "copy") as copy:
                facts = self._build(table, copy)
            with cache_file(folder / "facts.json") as file:
                file.write(json.dumps(facts).encode())
            for other in folder.parent.iterdir():  # One of a file that was only touched may still be in use.
                if (_read_facts(other) or facts)["digest"] != facts["digest"]:
                    shutil.rmtree(other, ignore_errors=True)
            return facts


def _identity(path: AnyPath) -> Any:
    """Returns what names a file in the cache. A URL's query may be all that tells two files apart."""
    return path.resolve() if isinstance(path, Path) else path.address


@functools.lru_cache(maxsize=4)
def _reader_of(path: RemotePath, version: str) -> ReadAhead:
    """Returns what fetches a row alone, but more with it while the rows are read in order."""
    return ReadAhead(path.read_range, least=0, most=2**22, gap=2**12)


def read_at(source: bytes | AnyPath, start: int, size: int) -> bytes:
    if isinstance(source, bytes):
        return source[start : start + size]
    if isinstance(source, RemotePath) and source.status().size > _SMALL:
        return _reader_of(source, version_of(source))(start, start + size)
    with source.open("rb") as file:
        file.seek(start)
        return file.read(size)


def _read_facts(folder: Path) -> dict[str, Any] | None:
    try:
        facts = json.loads((folder / "facts.json").read_bytes())
        return facts if all((folder / name).stat().st_size == facts[name] for name in ("table", "copy")) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
