"""The pieces of shards that a node has fetched. All its processes share them, and the least recently used make room."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from megamm.atomic_files import atomic_file
from megamm.errors import UserError

type Facts = dict[str, Any]

_FACTS = "facts.json"  # It is written last, and its time is that of the entry's latest use.
_EMPTIED_TO = 0.8  # of the limit. Making room takes a look at every entry, so it should be rare.


@dataclass(frozen=True)
class ShardCache:
    folder: Path
    limit: int  # bytes

    @contextlib.contextmanager
    def entry(self, name: str, fill: Callable[[Path], Facts]) -> Iterator[tuple[Path, Facts]]:
        """Yields the entry's folder, which stays until the block ends, and what `fill` returned when it made that.

        `name` is a kind and a hash, as in piece-0af3. Within the block, take no other entry of the same kind.
        """
        entry = self.folder / "entries" / name
        try:
            with self._lock(name):
                try:
                    os.utime(entry / _FACTS)
                    facts = json.loads((entry / _FACTS).read_bytes())
                except (FileNotFoundError, ValueError):
                    facts = self._make(entry, fill)
                yield entry, facts
        except OSError as error:
            raise UserError(
                f"the cache at {self.folder} cannot be used ({error.strerror or error}). Choose another "
                "--data-cache-path, or make room for --streaming-cache-gib."
            ) from None

    def check_fits(self, what: object, size: int) -> None:
        if size > self.limit:
            raise UserError(
                f"{what} takes {size / 2**30:.3g} GiB of the cache at once, more than --streaming-cache-gib "
                f"{self.limit / 2**30:.3g}. Raise that, or write smaller shards or row groups."
            )

    def _make(self, entry: Path, fill: Callable[[Path], Facts]) -> Facts:
        shutil.rmtree(entry, ignore_errors=True)  # what a killed process has left
        entry.mkdir(parents=True)
        try:
            facts = fill(entry)
            with atomic_file(entry / _FACTS, is_cache=True) as file:
                file.write(json.dumps(facts).encode())
        except BaseException:
            shutil.rmtree(entry, ignore_errors=True)
            raise
        with FileLock(self.folder / "locks" / "total"):
            counted = self.folder / "total"
            try:
                total = int(counted.read_text()) + size_of(entry)
            except (FileNotFoundError, ValueError):
                total = None
            counted.write_text(str(self._make_room() if total is None or total > self.limit else total))
        return facts

    def _make_room(self) -> int:
        """Removes the oldest entries that no process is using, and returns the bytes that are left."""
        entries = sorted((self.folder / "entries").iterdir(), key=_last_use)
        sizes = list(map(size_of, entries))
        total = sum(sizes)
        for entry, size in zip(entries, sizes, strict=True):
            if total <= _EMPTIED_TO * self.limit:
                break
            with contextlib.suppress(Timeout), self._lock(entry.name).acquire(blocking=False):
                (entry / _FACTS).unlink(missing_ok=True)
                shutil.rmtree(entry, ignore_errors=True)
                total -= size
        return total

    def _lock(self, name: str) -> FileLock:
        """Entries share locks, as a lock's file can never be removed safely. Those of two kinds share none."""
        kind, _, digest = name.partition("-")
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / "locks" / f"{kind}-{digest[:3]}")


def size_of(folder: Path) -> int:
    total = 0
    for parent, _, names in folder.walk():
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # Another process is still filling it.
                total += (parent / name).stat().st_size
    return total


def _last_use(entry: Path) -> float:
    try:
        return (entry / _FACTS).stat().st_mtime
    except FileNotFoundError:
        return 0
