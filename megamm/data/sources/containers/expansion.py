"""Stops a compressed file that grows beyond all proportion before it fills the memory or the cache."""

import gzip
import io
from typing import Any

from megamm.data import limits
from megamm.errors import UserError
from megamm.storage import AnyPath

GZIP = b"\x1f\x8b"
_BUFFER = 2**16


def check_expansion(path: AnyPath | str, packed: int, unpacked: int, share: float = 1) -> None:
    """Refuses too large a growth, in bytes so far. For a piece of a file, `share` is its share of the rows."""
    if unpacked > max(limits.UNPACKED_BYTES * share, limits.EXPANSION * packed):
        raise UserError(
            f"{path} expands to over {limits.UNPACKED_BYTES >> 20} MiB and {limits.EXPANSION} times its size when it "
            "is unpacked, which is past the limit. If that is right, save its rows as plain JSON Lines."
        )


class _CheckedGzip(gzip.GzipFile):
    """Checks each piece that a `BufferedReader` around it takes, so also those of one endless line."""

    fileobj: Any

    def __init__(self, path: AnyPath) -> None:
        super().__init__(str(path), "rb", fileobj=path.open("rb"))
        self.myfileobj = self.fileobj  # so that it is closed with this

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        check_expansion(self.name, self.fileobj.tell(), self.tell())
        return count


def is_gzipped(path: AnyPath) -> bool:
    with path.open("rb") as file:
        return file.read(2) == GZIP


def open_unpacked(path: AnyPath) -> Any:
    """Returns the file's content as a binary stream, whether it is gzipped or not. Read it by sizes or by lines."""
    return io.BufferedReader(_CheckedGzip(path), _BUFFER) if is_gzipped(path) else path.open("rb", _BUFFER)
