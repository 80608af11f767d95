"""An object as a file that can be read from any place."""

import time
from collections.abc import Callable

from megamm.storage.errors import StoreError
from megamm.storage.seekable_file import SeekableFile

type Read = Callable[[int, int], bytes]  # (start, stop)


class ReadAhead:
    """Fetches more the longer it is read in order: one piece costs little, and a pass takes few requests."""

    def __init__(self, read: Read, least: int, most: int, gap: int) -> None:
        """It reads on through a `gap` of bytes, where that is quicker than another request."""
        self._read, self._least, self._most, self._gap = read, least, most, gap
        self._held = 0, b""  # One value, so that threads may share it.

    def __call__(self, start: int, stop: int) -> bytes:
        first, held = self._held
        end = first + len(held)
        if first <= start and stop <= end:
            return held[start - first : stop - first]
        is_in_order = first <= start <= end + self._gap
        kept = held[start - first :] if is_in_order else b""
        ahead = max(self._least, min(8 * len(held), self._most) if is_in_order else 0)
        held = kept + self._read(start + len(kept), max(stop, start + ahead))
        self._held = start, held
        return held[: stop - start]


class RemoteFile(SeekableFile):
    def __init__(self, name: str, size: int, read: Read) -> None:
        super().__init__(size)
        self.name, self._read = name, read
        # For a caller whose reader may take a failed or slow read for a fault of the file.
        self.fault: StoreError | None = None
        self.ends_at_fault = False  # and raises nothing, if the caller looks at `fault`
        self._waited, self._waiting_since = 0.0, 0.0

    @property
    def waited(self) -> float:
        """Returns the seconds spent waiting for the store so far."""
        since = self._waiting_since
        return self._waited + (time.monotonic() - since if since else 0)

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        content = self._take(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, count: int) -> bytes:
        content = b""
        if self._position < self._size and not self.fault:  # A reader that goes on after one does not wait again.
            self._waiting_since = time.monotonic()
            try:
                content = self._read(self._position, min(self._position + count, self._size))
            except StoreError as error:
                self.fault = error
            self._waited, self._waiting_since = self.waited, 0
        if self.fault and not self.ends_at_fault:
            raise self.fault
        self._position += len(content)
        return content
