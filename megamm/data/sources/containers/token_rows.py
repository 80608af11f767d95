"""Megatron's tokenised text: the ids in a `.bin` file, and where each document is in an `.idx` file beside it.

Megatron's own reader cannot read a range of a URL. The layout is that of its `IndexedDatasetBuilder`.
"""

import functools
import hashlib
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from megamm.data import limits
from megamm.data.sample import TokenIds
from megamm.data.sources.containers.index import Stamp, read_at
from megamm.data.sources.remote_shards import with_local_copy
from megamm.errors import BadSample, UserError
from megamm.storage import AnyPath, RemotePath, size_of

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # the magic, a version, the type's code, sequences, documents + 1
_VERSION = 1
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats.
_DIGESTED = 2**20  # bytes at each end of both files


def token_files(paths: Iterable[AnyPath]) -> list[AnyPath]:
    """Returns the `.bin` of each pair among the paths."""
    paths = list(paths)
    indexed = {path.with_suffix(".bin") for path in paths if path.suffix == ".idx"}
    return [path for path in paths if path in indexed]


def without_indexes(paths: Iterable[AnyPath]) -> list[AnyPath]:
    """Returns the paths, with each pair's `.bin` standing for both of its files."""
    known = {path: path for path in paths}  # A listed URL brings its size.
    for index in [path for path in known if path.suffix == ".idx"]:
        if (tokens := index.with_suffix(".bin")) in known or tokens.is_file():
            known[index] = known.get(tokens, tokens)
    return list(dict.fromkeys(known.values()))


def has_index(path: AnyPath) -> bool:
    return path.suffix == ".bin" and path.with_suffix(".idx").is_file()


class TokenIndex:
    """Only the entries that are asked for are read."""

    def __init__(self, path: AnyPath) -> None:
        self.path, size = path, size_of(path)
        magic, version, self._code, self._sequences, bounds = _HEADER.unpack(
            read_at(path, 0, _HEADER.size).ljust(_HEADER.size, b"\0")
        )
        if (magic, version) != (MAGIC, _VERSION) or self._code not in _TYPES:
            raise UserError(f"{path} is not an index of Megatron's token ids. Make it with preprocess_data.py.")
        self._lengths_at = _HEADER.size
        self._pointers_at = self._lengths_at + 4 * self._sequences
        self._documents_at = self._pointers_at + 8 * self._sequences
        end = self._documents_at + 8 * bounds
        if self._sequences and size == end + self._sequences:
            raise UserError(f"{path} marks some sequences as other than text. Make it from text alone.")
        if size != end:
            raise UserError(f"{path} has {size:,} bytes, and its header says {end:,}. Copy it again.")
        self.dtype = np.dtype(_TYPES[self._code])
        # A writer that never ended a document, or only the last, meant each sequence as one. Megatron reads it so.
        self._has_documents = bounds > 2 and self._read(self._documents_at, "<i8", bounds - 1, 1)[0] == self._sequences
        self._count = bounds - 1 if self._has_documents else self._sequences

    def __len__(self) -> int:
        return self._count

    def bounds(self, documents: range) -> np.ndarray:
        """Returns the byte at which each of the documents starts, and that at which the last one stops."""
        sequences = np.arange(documents.start, documents.stop + 1)
        if self._has_documents:
            sequences = self._read(self._documents_at, "<i8", documents.start, len(sequences))
        first, stop = int(sequences[0]), int(sequences[-1])
        if not 0 <= first <= stop <= self._sequences or (np.diff(sequences) < 0).any():
            raise self._damaged(documents)
        pointers = self._read(self._pointers_at, "<i8", first, min(stop + 1, self._sequences) - first)
        bounds = (np.append(pointers, self.token_bytes) if stop == self._sequences else pointers)[sequences - first]
        if bounds[0] < 0 or bounds[-1] > self.token_bytes or (np.diff(bounds) < 0).any():
            raise self._damaged(documents)
        return bounds

    @functools.cached_property
    def token_bytes(self) -> int:
        """The size that the `.bin` must have."""
        if not self._sequences:
            return 0
        last = self._sequences - 1
        pointer, length = self._read(self._pointers_at, "<i8", last, 1), self._read(self._lengths_at, "<i4", last, 1)
        return int(pointer[0]) + int(length[0]) * self.dtype.itemsize

    def check_tokens(self, path: AnyPath, size: int) -> None:
        if size != self.token_bytes:
            raise UserError(f"{path} has {size:,} bytes, and its index says {self.token_bytes:,}. Copy both again.")

    def excerpt(self, bounds: np.ndarray) -> bytes:
        """Returns the index of a file that has only the documents within those `bounds`."""
        lengths = np.diff(bounds) // self.dtype.itemsize
        header = _HEADER.pack(MAGIC, _VERSION, self._code, len(lengths), len(bounds))
        arrays = lengths.astype("<i4"), (bounds[:-1] - bounds[0]).astype("<i8"), np.arange(len(bounds), dtype="<i8")
        return b"".join([header, *(array.tobytes() for array in arrays)])

    def _read(self, array_at: int, dtype: str, first: int, count: int) -> np.ndarray:
        size = np.dtype(dtype).itemsize
        return np.frombuffer(read_at(self.path, array_at + first * size, count * size), dtype)

    def _damaged(self, documents: range) -> UserError:
        return UserError(f"{self.path} is damaged near document {documents.start + 1}. Make it again.")


class TokenRows:
    """A row is a document. Nothing is scanned, so a set of any size opens at once."""

    def __init__(self, path: AnyPath, cache: Path) -> None:
        index = path.with_suffix(".idx")
        if isinstance(index, RemotePath):  # or each row would take three requests
            index = with_local_copy(index.pinned(), cache)
        self.name, self._path, self._index = path.name, path, TokenIndex(index)
        self._index.check_tokens(path, size_of(path))
        self._stamps = self._stamps_now()
        digest = hashlib.sha256()
        for file in (index, path):
            size = size_of(file)
            digest.update(b"%d" % size + read_at(file, 0, min(size, _DIGESTED)))
            digest.update(read_at(file, start := max(size - _DIGESTED, min(size, _DIGESTED)), size - start))
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> TokenIds:
        if not 0 <= index < len(self):
            raise IndexError(index)
        try:
            if self._stamps_now() != self._stamps:
                raise UserError(f"{self._path} or its index changed while it was in use. Start the run again.")
            start, stop = self._index.bounds(range(index, index + 1)).tolist()
            if stop - start > limits.ROW_BYTES:
                raise BadSample(f"has over {limits.ROW_BYTES >> 20} MiB of tokens. Write it as several documents.")
            return TokenIds(read_at(self._path, start, stop - start), self._index.dtype.str)
        except OSError as error:
            raise UserError(f"{self._path} or its index can no longer be read ({error}). Restore it.") from None

    def where(self, index: int) -> str:
        return f"{self._path}, document {index + 1}"

    def _stamps_now(self) -> list[tuple[int, int | str]]:
        return [Stamp.of(file)[:2] for file in (self._path, self._index.path)]
