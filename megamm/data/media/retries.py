"""Tries a read again after an error that tends to pass, as those of network storage and busy servers do."""

import errno
import io
import time
from collections.abc import Callable
from pathlib import Path

from urllib3 import exceptions as http

from megamm.errors import BadSample
from megamm.storage.seekable_file import SeekableFile

_PAUSES = (0.1, 0.3, 1.0)  # seconds
_PASSING = (errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH)


def retried[T](attempt: Callable[[], T]) -> T:
    for pause in _PAUSES:
        try:
            return attempt()
        except (OSError, http.HTTPError) as error:
            if not _may_pass(error):
                raise
        time.sleep(pause)
    return attempt()


def _may_pass(error: Exception) -> bool:
    if isinstance(error, http.ProxyError):
        return _may_pass(error.original_error)
    if isinstance(error, http.NameResolutionError):  # urllib3 counts it as a timeout.
        return False
    if isinstance(error, ConnectionError | TimeoutError | http.ProtocolError | http.TimeoutError):
        return True
    return isinstance(error, OSError) and error.errno in _PASSING


class RetryingFile(SeekableFile):
    """A file that is opened anew after an error, since a stale handle stays stale, and read on from where it was."""

    def __init__(self, path: Path, description: str) -> None:
        self.name = str(path)  # FFmpeg takes a hint from the suffix.
        self._description = description
        self._file: io.FileIO | None = None
        super().__init__(retried(lambda: self._opened().seek(0, io.SEEK_END)))

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        try:
            count = retried(lambda: self._read(buffer))
        except OSError as error:
            raise BadSample(f"{self._description} cannot be read ({error.strerror}). Check its storage.") from None
        self._position += count
        return count

    def close(self) -> None:
        self._drop_handle()
        super().close()

    def _read(self, buffer: memoryview) -> int:
        try:
            file = self._opened()
            file.seek(self._position)
            return file.readinto(buffer) or 0
        except OSError:
            self._drop_handle()
            raise

    def _opened(self) -> io.FileIO:
        if self._file is None:
            self._file = io.FileIO(self.name)
        return self._file

    def _drop_handle(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()
