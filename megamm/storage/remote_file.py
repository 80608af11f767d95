"""An object as a file that can be read from any place."""

import errno
import io
from collections.abc import Callable

_FIRST_BYTES = 2**16
_MOST_BYTES = 2**25


class RemoteFile(io.RawIOBase):
    """Reads further ahead the longer it is read in order: a header costs little, and a pass takes few requests."""

    def __init__(self, name: str, size: int, read: Callable[[int, int], bytes]) -> None:
        self.name, self._size, self._read = name, size, read
        self._position = self._start = 0
        self._held = b""  # from `_start` on
        self._ahead = _FIRST_BYTES

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "it points before its own start")
        self._position = position
        return position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._start < len(self._held):
            self._fetch(len(buffer))
        offset = self._position - self._start
        piece = memoryview(self._held)[offset : offset + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def readall(self) -> bytes:
        self._ahead = max(self._ahead, self._size - self._position)
        return super().readall()

    def _fetch(self, wanted: int) -> None:
        # Reading on through a short gap, such as an image between two headers of a tar, is quicker than a request.
        gap = self._position - self._start - len(self._held)
        if self._held and 0 <= gap <= 2**21:
            self._ahead = max(self._ahead, min(4 * self._ahead, _MOST_BYTES))
        elif self._held:
            self._ahead = _FIRST_BYTES
        self._held = self._read(self._position, min(self._position + max(wanted, self._ahead), self._size))
        self._start = self._position
