"""What the files that read their bytes from somewhere else have in common."""

import errno
import io


class SeekableFile(io.RawIOBase):
    """A subclass's `readinto` reads at `_position`, and moves it on."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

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
