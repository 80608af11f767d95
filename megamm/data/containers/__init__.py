"""Random access to the rows of a file. The content says which kind of file it is, not the name."""

import gzip
import zlib
from pathlib import Path
from typing import Any, Protocol

from megamm.data.containers.energon import Shard
from megamm.data.containers.index import GZIP
from megamm.data.containers.json_rows import JsonRows
from megamm.errors import UserError

_UNSUPPORTED = {
    b"version https://git-lfs": "a Git LFS pointer. Run git lfs pull",
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as JSON Lines",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it",
    b"\xfd7zXZ": "compressed with xz. Unpack it",
    b"BZh": "compressed with bzip2. Unpack it",
    b"\x80": "a pickle, which could run code. Save it as JSON Lines or Parquet",
}


class Rows(Protocol):
    name: str
    digest: str  # changes with the content; empty where that cannot be known

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> Any: ...
    def where(self, index: int) -> str: ...


def open_rows(shard: Shard, cache: Path) -> Rows:
    path = shard.path
    with path.open("rb") as file:
        stored = head = file.read(512)
    try:
        if stored.startswith(GZIP):
            with gzip.open(path) as unpacked:
                head = unpacked.read(512)
        for magic, what in _UNSUPPORTED.items():
            if head.startswith(magic):
                raise UserError(f"{path} is {what}.")
        # These two take a while to import, and most runs need neither.
        if head[257:262] == b"ustar" and b"\0" in head[:257]:
            from megamm.data.containers.tar_rows import TarRows

            return TarRows(shard, cache)
        if stored.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            from megamm.data.containers.arrow_rows import ArrowRows

            return ArrowRows(path, cache, is_parquet=stored.startswith(b"PAR1"))
        return JsonRows(path, cache)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is a damaged or incomplete gzip file ({error}). Copy it again.") from None
