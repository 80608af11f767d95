"""A URL with the methods of a `Path`. Each request is retried, and no text of it has a secret."""

import contextlib
import dataclasses
import fnmatch
import functools
import io
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import IO, Self, cast
from urllib.parse import quote, unquote

from megamm.storage.clients import CONNECTIONS, store_for
from megamm.storage.errors import Changed, Missing, StoreError
from megamm.storage.remote_file import ReadAhead, RemoteFile
from megamm.storage.retries import retried
from megamm.storage.store import ABSENT, Status, Store
from megamm.storage.urls import WEB, Secrets, is_url, stand_in, take_apart

_PART = 2**23  # bytes of one request, as Amazon advises
_HEAD = 2**16
_RESERVED = "%/:=&?~+!$,;'@()*[]"
_MAGIC = re.compile(r"[*?[]")


@functools.total_ordering
@dataclasses.dataclass(frozen=True)
class RemotePath:
    scheme: str
    host: str  # or the bucket
    key: str  # with no slash at either end
    secrets: Secrets = dataclasses.field(default=Secrets(), repr=False)
    # From a listing or from `pinned`. Such a path asks for no status, and reads only that version.
    known: Status | None = dataclasses.field(default=None, compare=False, repr=False)
    copy: Path | None = dataclasses.field(default=None, compare=False, repr=False)  # which is read in its place

    @classmethod
    def parse(cls, text: str) -> Self:
        scheme, rest, secrets = take_apart(text)
        host, _, key = rest.partition("/")
        return cls(scheme, host, key.strip("/"), secrets)

    def __str__(self) -> str:
        """Returns the URL without its secrets. In this process and its forks, `parse` finds them again."""
        return f"{self.scheme}://{self.host}/{self.key}".removesuffix("/") + stand_in(self.host, self.secrets)

    def __lt__(self, other: Self) -> bool:
        return (self.parts, self.secrets) < (other.parts, other.secrets)

    def __truediv__(self, name: str) -> Self:
        name = quote(name, safe="/=,@+{}*") if self.scheme in WEB else name
        return self._at(posixpath.normpath(f"/{self.key}/{name}"))

    @property
    def address(self) -> str:
        """Returns the URL with its secrets, for a client alone."""
        login, query = self.secrets
        url = f"{self.scheme}://{login}{'@' if login else ''}{self.host}/{self.key}{'?' if query else ''}{query}"
        return quote(url, safe=_RESERVED) if self.scheme in WEB else url

    @property
    def parts(self) -> tuple[str, ...]:
        names = self.key.split("/") if self.key else []
        return (f"{self.scheme}://{self.host}", *(map(unquote, names) if self.scheme in WEB else names))

    @property
    def name(self) -> str:
        return self.parts[-1] if self.key else self.host

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return self.name.removesuffix(self.suffix)

    @property
    def parent(self) -> Self:
        return self._at(self.key.rpartition("/")[0])

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def with_suffix(self, suffix: str) -> Self:
        return self.with_name(self.stem + suffix)

    def resolve(self) -> Self:
        return self

    absolute = resolve

    @property
    def can_list(self) -> bool:
        return self._store.can_list

    @property
    def can_write(self) -> bool:
        return self._store.can_write

    def status(self) -> Status:
        if self.known == ABSENT:
            raise Missing(f"{self} does not exist. Check the URL.")
        return self.known or self._request(lambda store: store.status(self.address))

    def pinned(self) -> Self:
        """Returns this path with its present status, so that a read of a later version raises `Changed`."""
        return dataclasses.replace(self, known=self.status())

    def exists(self) -> bool:
        return self._status_or_none() is not None

    def is_file(self) -> bool:
        return (status := self._status_or_none()) is not None and not status.is_folder

    def is_dir(self) -> bool:
        return self.can_list and (status := self._status_or_none()) is not None and status.is_folder

    def iterdir(self) -> list[Self]:
        """Returns the files and folders in this one, pinned and in the order of `Path`s. Empty if it does not exist."""
        return self._list(recursive=False)

    def files_below(self) -> list[Self]:
        """Does as `iterdir`, for the files at any depth."""
        return self._list(recursive=True)

    def glob(self, pattern: str) -> list[Self]:
        """Returns what `glob.glob` would find from this folder with `recursive`, but only files for a `**`."""
        first, *rest = names = [name for name in pattern.split("/") if name not in ("", ".")] or ["."]
        if first == "**":
            return [file for file in self.files_below() if _fits(file.parts[len(self.parts) :], names)]
        if _MAGIC.search(first):
            found = [entry for entry in self.iterdir() if _fits([entry.name], [first])]
            folders = [entry for entry in found if rest and entry.is_dir()]
        elif rest:
            folders = [self / first]
        else:
            found = [(self / first).pinned()] if (self / first).exists() else []
        if not rest:
            return found
        return [match for some in concurrently(lambda one: one.glob("/".join(rest)), folders) for match in some]

    def read_range(self, start: int, stop: int) -> bytes:
        """Returns those of the bytes that the object has. A long range is read in parts, at the same time."""
        status = self.status()
        if status.is_folder:
            raise StoreError(f"{self} is a folder. Give a file.")
        if self.copy:
            with self.copy.open("rb") as file:
                file.seek(start)
                return file.read(max(stop - start, 0))
        stop, size = min(stop, status.size), _PART if status.has_ranges else max(stop, 1)
        parts = [(first, min(first + size, stop)) for first in range(start, stop, size)]
        return b"".join(concurrently(lambda part: self._read(status, *part), parts))

    def read_bytes(self) -> bytes:
        return (pinned := self.pinned()).read_range(0, pinned.status().size)

    def open(self, mode: str = "rb", buffering: int = 2**16) -> IO[bytes]:
        """With a `buffering` of 0, each read fetches only what it asks for."""
        assert mode == "rb"
        pinned = self.pinned()
        status = pinned.status()
        if not buffering:
            return cast(IO[bytes], RemoteFile(str(self), status.size, pinned.read_range))

        def read(start: int, stop: int) -> bytes:
            is_head = (start, stop) == (0, _HEAD) and status.version
            return _head(pinned, status) if is_head else pinned.read_range(start, stop)

        ahead = ReadAhead(read, least=_HEAD, most=4 * _PART, gap=2**21)
        return io.BufferedReader(RemoteFile(str(self), status.size, ahead), buffering)

    def copy_to(self, file: IO[bytes]) -> None:
        """Writes the object into an empty file, with a bounded part of it in memory."""
        pinned = self.pinned()
        size, step = pinned.status().size, _PART * CONNECTIONS // 2

        def from_the_start(store: Store) -> None:
            file.seek(0)
            file.truncate()
            store.copy_to(self.address, file)
            if file.tell() != size:
                raise ConnectionError(f"{file.tell():,} of {size:,} bytes came")

        if pinned.status().has_ranges:
            for start in range(0, size, step):
                file.write(pinned.read_range(start, start + step))
        else:
            self._request(from_the_start)

    def write_bytes(self, content: bytes) -> None:
        """In a bucket, an object appears whole or not at all."""
        self._request(lambda store: store.write(self.address, content))

    def upload(self, source: Path) -> None:
        self._request(lambda store: store.upload(source, self.address))

    def unlink(self) -> None:
        """Removes the object if it is there: an earlier attempt may have done so, and lost its reply."""
        with contextlib.suppress(Missing):
            self._request(lambda store: store.remove(self.address))

    def _at(self, key: str, known: Status | None = None) -> Self:
        return type(self)(self.scheme, self.host, key.strip("/"), self.secrets, known)

    @property
    def _store(self) -> Store:
        try:
            return store_for(self.address)
        except StoreError as error:
            raise StoreError(f"{self}: {error}") from None
        except Exception:  # Where a client connects as it is made, that is a request like any other.
            return retried(str(self), Store.keys, lambda: store_for(self.address))

    def _request[T](self, attempt: Callable[[Store], T]) -> T:
        store = self._store
        return retried(str(self), store.keys, lambda: attempt(store))

    def _status_or_none(self) -> Status | None:
        try:
            return self.status()
        except Missing:
            return None

    def _list(self, recursive: bool) -> list[Self]:
        if not self.can_list:
            raise StoreError(f"{self}: a web server lists no files. Name them, as in shard-{{000..127}}.tar.")
        try:
            found = self._request(lambda store: list(store.list(self.address, recursive)))
        except Missing:
            return []
        found.sort(key=lambda entry: entry[0].split("/"))
        return [self._at(f"{self.key}/{name}", status) for name, status in found]

    def _read(self, status: Status, start: int, stop: int) -> bytes:
        changed = Changed(f"{self} changed while it was in use. Start the run again.")

        def attempt(store: Store) -> bytes:
            try:
                content, version = store.read(self.address, start, stop)
            except Exception as error:
                if re.search(r"InvalidRange|status 416", str(error)):  # It has become shorter.
                    raise changed from None
                raise
            if status.version and version and version != status.version:
                raise changed
            if len(content) != stop - start:
                raise ConnectionError(f"{len(content):,} of {stop - start:,} bytes came")
            return content

        return self._request(attempt)


AnyPath = Path | RemotePath


def as_path(given: str | AnyPath) -> AnyPath:
    """Returns the path that a user's text stands for."""
    if not isinstance(given, str):
        return given
    if given.startswith("file://"):
        return Path(given.removeprefix("file://"))
    return RemotePath.parse(given) if is_url(given) else Path(given)


def is_same_path(one: str | AnyPath | None, other: str | AnyPath | None) -> bool:
    """Says whether both are given, and lead to the same place."""
    return one is not None and other is not None and as_path(one).resolve() == as_path(other).resolve()


def joined(folder: AnyPath, name: str) -> AnyPath:
    """Returns the path that a name stands for, seen from a folder. A URL or an absolute path stands for itself."""
    return as_path(name) if is_url(name) or name.startswith("/") else folder / name


def size_of(path: AnyPath) -> int:
    return path.stat().st_size if isinstance(path, Path) else path.status().size


def concurrently[T, R](request: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Returns the results in order. The first failure cancels the requests that have not begun."""
    if len(items := list(items)) < 2:
        return list(map(request, items))
    with ThreadPoolExecutor(min(CONNECTIONS, len(items))) as pool:  # It is not kept, as workers fork.
        return list(pool.map(request, items))


@functools.lru_cache(maxsize=64)
def _head(path: RemotePath, status: Status) -> bytes:
    """A file is opened several times in a row, to tell its kind and then to read it."""
    return path.read_range(0, _HEAD)


def _fits(names: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern or not names:
        return not pattern and not names
    is_hidden = names[0].startswith(".") and not pattern[0].startswith(".")
    if pattern[0] == "**":
        return _fits(names, pattern[1:]) or (
            not is_hidden and (len(names) == len(pattern) == 1 or _fits(names[1:], pattern))
        )
    return not is_hidden and fnmatch.fnmatchcase(names[0], pattern[0]) and _fits(names[1:], pattern[1:])
