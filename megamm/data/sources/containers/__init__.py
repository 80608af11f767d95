"""Random access to the rows of a file. The content says which kind of file it is; only text needs its name too."""

import dataclasses
import gzip
import json
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any, Protocol

from megamm.data.sources.containers.energon import Shard
from megamm.data.sources.containers.expansion import GZIP
from megamm.data.sources.containers.json_rows import JsonRows
from megamm.data.sources.containers.sheet_rows import SheetRows
from megamm.data.sources.containers.token_rows import MAGIC, TokenRows, has_index
from megamm.data.sources.formats.columns import Columns
from megamm.data.sources.remote_shards import with_local_copy
from megamm.errors import UserError
from megamm.storage import AnyPath, RemotePath

_UNSUPPORTED = {
    b"version https://git-lfs": "a Git LFS pointer. Run git lfs pull",
    b"PK\x03\x04": "a zip archive, a damaged workbook, or one that is not xlsx. Unpack it, or save it as xlsx",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook, or one with a password. Save it as xlsx, without one",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it",
    b"\xfd7zXZ": "compressed with xz. Unpack it",
    b"BZh": "compressed with bzip2. Unpack it",
    b"\x80": "a pickle, which could run code. Save it as JSON Lines or Parquet",
    MAGIC: "an index of Megatron's token ids. Give it the suffix .idx, and put the .bin of the same name beside it",
}
_HEAD = 1024  # bytes that tell the kind of a file
_PARQUET = b"PAR1"
_ARROW = (b"ARROW1", b"\xff\xff\xff\xff")
_TABLES = (_PARQUET, *_ARROW)
_WEB_PAGE = re.compile(rb"\s*<(!doctype )?html", re.IGNORECASE)


class Rows(Protocol):
    name: str
    digest: str  # changes with the content; empty where that cannot be known

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> Any: ...
    def where(self, index: int) -> str: ...


def open_rows(shard: Shard, cache: Path, columns: Columns) -> Rows:
    """Opens the file with the reader that its content calls for. `columns` helps to find a sheet's header."""
    path = shard.path.pinned() if isinstance(shard.path, RemotePath) else shard.path
    if has_index(path):
        return TokenRows(path, cache)
    with path.open("rb") as file:
        stored = head = file.read(_HEAD)
    if isinstance(path, RemotePath):
        if _WEB_PAGE.match(stored):
            raise UserError(f"{path} is a web page. Give the URLs of the files, as in shard-{{000..127}}.tar.")
        # Arrow is read by mapping it, and the Hub allows too few requests for one a row.
        is_rationed = path.scheme == "hf" and not stored.startswith(_PARQUET)
        if stored.startswith(_ARROW) or is_rationed or not path.status().has_ranges:
            path = with_local_copy(path, cache)
    if stored.startswith(b"PK") and _is_workbook(path):
        return SheetRows(path, cache, columns, is_workbook=True)
    try:
        if stored.startswith(GZIP):
            with path.open("rb") as file, gzip.open(file) as unpacked:
                head = unpacked.read(_HEAD)
        for magic, what in _UNSUPPORTED.items():
            if head.startswith(magic):
                raise UserError(f"{path} is {what}.")
        # These two take a while to import, and most runs need neither.
        if is_tar(head):
            from megamm.data.sources.containers.tar_rows import TarRows

            return TarRows(dataclasses.replace(shard, path=path), cache)
        if stored.startswith(_TABLES):
            from megamm.data.sources.containers.arrow_rows import ArrowRows

            return ArrowRows(path, cache, is_parquet=stored.startswith(_PARQUET))
        if path.suffix == ".bin" and not re.match(rb'\s*[{["]', head.replace(b"\0", b"")):
            raise UserError(f"{path} has no .idx file of the same name. Megatron's token ids need it beside them.")
        # Nearly any text is valid CSV or plain text, a broken JSON file too, so for those the name must say so.
        name, text = path.name.lower().removesuffix(".gz"), head.decode(json.detect_encoding(head), errors="replace")
        has_objects, has_lists = re.match(r'[\s[]*{\s*"', text), re.match(r"\s*\[\s*\[", text)
        if name.endswith((".csv", ".tsv")) and not (has_objects or has_lists):
            return SheetRows(path, cache, columns, is_workbook=False)
        return JsonRows(path, cache, is_text=name.endswith(".txt") and not has_objects)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is a damaged or incomplete gzip file ({error}). Copy it again.") from None


def read_classes(path: AnyPath, column: str) -> tuple[str, ...]:
    """Returns the names of a table's `ClassLabel` column. Empty for any other column or file."""
    with path.open("rb") as file:
        head = file.read(8)
    if not head.startswith(_TABLES):
        return ()
    from megamm.data.sources.containers.arrow_rows import stored_classes

    classes = stored_classes(path, is_parquet=head.startswith(_PARQUET))
    return next((names for name, names in classes.items() if name.strip().lower() == column.strip().lower()), ())


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar" and b"\0" in head[:257]


def _is_workbook(path: AnyPath) -> bool:
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except zipfile.BadZipFile:
        return False
