"""Ranges of a shard's bytes, from wherever it lies."""

import functools
import io
from pathlib import Path
from typing import IO, Any

from megamm.data.cache import name_for
from megamm.data.sources.containers.index import read_at
from megamm.data.sources.remote_shards import version_of
from megamm.data.streaming.shard_cache import Facts, ShardCache
from megamm.data.streaming.shard_list import ListedShard
from megamm.errors import UserError
from megamm.storage import RemotePath
from megamm.storage.seekable_file import SeekableFile

_COPIED_AT_ONCE = 2**26
_pinned = functools.lru_cache(maxsize=256)(RemotePath.pinned)


class ShardBytes:
    def __init__(self, shard: ListedShard, cache: ShardCache) -> None:
        self._cache, path = cache, shard.path
        if isinstance(path, RemotePath):
            self.path: Path | RemotePath = path if path.known else _pinned(path)
            self.size = self.path.status().size
            self.identity = name_for(path.address, self.size, version_of(self.path))
        else:
            try:
                status = path.stat()
            except OSError as error:
                raise _unreadable(path, error) from None
            self.path, self.size = path, status.st_size
            self.identity = name_for(path.absolute(), self.size, status.st_mtime_ns, status.st_ctime_ns)
        if shard.size not in (None, self.size):
            raise UserError(f"{path} changed while it was in use. Start the run again.")

    def read(self, start: int, stop: int) -> bytes:
        """Returns those of the bytes that the shard has."""
        if isinstance(self.path, Path):
            try:
                return read_at(self.path, start, stop - start)
            except OSError as error:
                raise _unreadable(self.path, error) from None
        if self.path.status().has_ranges:
            return self.path.read_range(start, stop)
        with self._cache.entry(f"whole-{self.identity}", self._download) as (folder, _):
            return read_at(folder / "shard", start, stop - start)

    def copy(self, start: int, stop: int, file: IO[bytes]) -> None:
        for first in range(start, stop, _COPIED_AT_ONCE):
            file.write(self.read(first, min(first + _COPIED_AT_ONCE, stop)))

    def _download(self, folder: Path) -> Facts:
        assert isinstance(self.path, RemotePath)
        self._cache.check_fits(self.path, self.size)
        with (folder / "shard").open("wb") as file:
            self.path.copy_to(file)
        return {}


class GrowingCopy(SeekableFile):
    """A shard from `start` on. Whatever is read of it is first copied to `file`, with `ahead` more bytes."""

    def __init__(self, shard: ShardBytes, start: int, file: IO[bytes]) -> None:
        """`file` may hold the first bytes already."""
        super().__init__(shard.size - start)
        self._shard, self._start, self._file = shard, start, file
        self.copied, self.ahead = file.seek(0, io.SEEK_END), 0

    def readinto(self, buffer: Any) -> int:
        if self._position >= self.copied:
            # Growing by a share of what it has, it takes few requests for a large row, and overshoots by little.
            stop = min(self._position + max(self.ahead, self.copied // 16, 1024), self._size)
            self._file.seek(self.copied)
            self._shard.copy(self._start + self.copied, self._start + stop, self._file)
            self.copied = self._file.tell()
        self._file.seek(self._position)
        content = self._file.read(len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def _unreadable(path: Path, error: OSError) -> UserError:
    return UserError(f"cannot read {path} ({error.strerror}). Check the path and its permissions, on every node.")
