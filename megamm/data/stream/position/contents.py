"""What a checkpoint keeps of the rows, so that it can find them again after they have been edited."""

import zlib
from typing import Any, NamedTuple

import numpy as np

from megamm.data.cache import name_for
from megamm.data.sources.dataset import Dataset, File
from megamm.errors import BadSample, UserError
from megamm.storage import StoreError

# Fingerprints cost a pass over the rows at a run's first save, and four bytes a row in each checkpoint.
MOST_ROWS, MOST_BYTES = 500_000, 2**28


class FileContent(NamedTuple):
    name: str
    rows: int
    digest: str  # empty where the content cannot be known
    fingerprints: bytes = b""  # a CRC-32 of each row


class SourceContent(NamedTuple):
    weight: float | None
    files: tuple[FileContent, ...]

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)


def describe_sources(dataset: Dataset, with_fingerprints: bool) -> list[SourceContent]:
    """Describes each source's files. They get fingerprints one after the other, as far as the limits allow."""
    rows_left, bytes_left = (MOST_ROWS, MOST_BYTES) if with_fingerprints else (0, 0)
    sources = []
    for number, source in enumerate(dataset.sources):
        files = []
        for file in source.files:
            digest = name_for(file.rows.digest, source.share, file.phase) if file.rows.digest else ""
            found = b""
            if digest and len(file) <= rows_left and bytes_left > 0:
                try:
                    found, read = fingerprints(file, bytes_left)
                except StoreError:  # The checkpoint matters more, and each further file would wait as long.
                    read = bytes_left
                rows_left, bytes_left = rows_left - len(file), bytes_left - read
            files.append(FileContent(file.rows.name, len(file), digest, found))
        sources.append(SourceContent(dataset.weights[number] if dataset.weights else None, tuple(files)))
    return sources


def whole_sources(described: list[dict[str, Any]]) -> list[SourceContent]:
    """Converts `Dataset.describe`, which is all that a position of version 1 knew. Each source stands as one file."""
    return [SourceContent(one["weight"], (FileContent(one["name"], one["rows"], one["digest"]),)) for one in described]


def fingerprints(file: File, most_bytes: float = np.inf) -> tuple[bytes, int]:
    """Returns them, and the bytes that were read. A file that is too large, or can no longer be read, has none."""
    found, read = [], 0
    for row in range(len(file.rows)) if file.selected is None else file.selected.tolist():
        try:
            content = repr(file.rows[row]).encode()
        except BadSample:
            content = b""
        except StoreError:
            raise
        except UserError:  # The checkpoint matters more. Training reports the file when it next reads it.
            return b"", read
        if (read := read + len(content)) > most_bytes:
            return b"", read
        found.append(zlib.crc32(content))
    return np.array(found, dtype="<u4").tobytes(), read
