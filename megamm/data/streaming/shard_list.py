"""A set of which only the shards are known. A row's number is made of its shard's and of its own within that."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from megamm.data.cache import name_for
from megamm.data.segments import row_of, with_segment
from megamm.data.sources.containers.energon import Shard
from megamm.data.sources.dataset import Dataset, Source, file_phase, in_share
from megamm.data.sources.formats.columns import Columns
from megamm.data.sources.formats.locate import Locator
from megamm.data.sources.paths import ReadOptions
from megamm.data.streaming.shard_cache import ShardCache
from megamm.errors import BadSample, UserError
from megamm.storage import AnyPath

ROWS_A_SHARD = 2**32  # at most


def shard_of(row: int) -> int:
    return row_of(row) // ROWS_A_SHARD


class Mixing(NamedTuple):
    shards: int  # that are open at once
    rows: int  # that are taken from them, and shuffled together


class ListedShard(NamedTuple):
    file: Shard
    size: int | None  # None where nothing lists it, as on a web server
    options: ReadOptions
    is_alone: bool  # It was named by itself, and not found in a folder or by a pattern.

    @property
    def path(self) -> AnyPath:
        return self.file.path


class SentRow(NamedTuple):
    """A row on its way from the rank that has its shard to a worker."""

    where: str
    content: bytes = b""  # as its container gave it, pickled by that rank
    fault: str = ""  # why it is a bad sample
    error: str = ""  # why it could not be read, which is no fault of its own


@dataclass(frozen=True)
class StreamedSource(Source):
    shards: tuple[ListedShard, ...] = ()
    given: str = ""  # a hash of its paths, which may hold secrets

    def __len__(self) -> int:
        raise TypeError("the rows of a streamed source are not counted")

    @functools.cached_property
    def depth(self) -> int:
        """How many parts from the end of a path tell its shards apart."""
        paths = {shard.path.parts for shard in self.shards}
        return next(n for n in itertools.count(1) if len({parts[-n:] for parts in paths}) == len(paths))

    @functools.cached_property
    def names(self) -> list[str]:
        """They stay when the set is moved, or copied to a bucket."""
        return ["/".join(shard.path.parts[-self.depth :]) for shard in self.shards]

    @functools.cached_property
    def keys(self) -> np.ndarray:
        return name_keys(self.names)

    @functools.cached_property
    def digest(self) -> str:
        """Covers the shards' names and sizes. Names alone say too little, so without sizes it covers the paths."""
        facts = [
            (x.path.parts if x.size is None else x.size, dict(x.file.field_map), x.file.excluded) for x in self.shards
        ]
        phases = [] if self.share == (0, 1) else [x.is_alone for x in self.shards]  # They move rows between splits.
        return name_for(self.names, facts, self.share, phases)

    @property
    def first_path(self) -> str:
        return name_for(self.shards[0].path.absolute().parts)


def name_keys(names: Sequence[str]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.blake2b(os.fsencode(x), digest_size=8).digest() for x in names), "<u8")


class StreamedSet(Dataset):
    """Only the rows that a job has been sent can be read."""

    sources: list[StreamedSource]  # type: ignore[assignment]

    def __init__(self, sources: Sequence[StreamedSource], mixing: Mixing, cache: ShardCache) -> None:
        self.sources, self.mixing, self.cache = [source for source in sources if source.shards], mixing, cache
        self.shards = [shard for source in self.sources for shard in source.shards]
        self.first_shards = [0, *itertools.accumulate(len(source.shards) for source in self.sources)]
        self.ranges = [range(a * ROWS_A_SHARD, b * ROWS_A_SHARD) for a, b in itertools.pairwise(self.first_shards)]
        self._sent: Mapping[int, SentRow] = {}

    def __len__(self) -> int:
        raise TypeError("the rows of a streamed set are not counted")

    def __bool__(self) -> bool:
        return bool(self.shards)

    @contextlib.contextmanager
    def having(self, rows: Mapping[int, SentRow]) -> Iterator[None]:
        self._sent = rows
        try:
            yield
        finally:
            self._sent = {}

    def unparsed(self, index: int) -> tuple[Any, Locator, Columns]:
        sent, shard = self._sent[row_of(index)], self.shards[shard_of(index)]
        if sent.error:
            raise UserError(sent.error)
        if sent.fault:
            raise BadSample(sent.fault)
        return pickle.loads(sent.content), shard.options.locator(shard.path.parent), shard.options.columns

    def where(self, index: int) -> str:
        if sent := self._sent.get(row_of(index)):
            return with_segment(sent.where, index)
        return with_segment(f"{self.shards[shard_of(index)].path}, row {index % ROWS_A_SHARD + 1}", index)

    def describe(self) -> list[dict[str, Any]]:
        return [
            {"name": source.names[0], "shards": len(source.shards), "digest": source.digest, "weight": weight}
            for source, weight in zip(self.sources, self.weights or itertools.repeat(None), strict=False)
        ]

    def with_sources(self, sources: Sequence[Any]) -> Self:
        return type(self)(sources, self.mixing, self.cache)

    def share(self, low: float, high: float) -> Self:
        return self.with_sources([dataclasses.replace(source, share=(low, high)) for source in self.sources])

    def source_of(self, shard: int) -> int:
        return int(np.searchsorted(self.first_shards, shard, side="right")) - 1

    def in_split(self, rows: range) -> np.ndarray:
        """Returns a flag for each of some rows of one shard. They are in the splits that they are in unstreamed."""
        shard, numbers = self.shards[shard_of(rows.start)], np.arange(len(rows)) + rows.start % ROWS_A_SHARD
        phase = file_phase(shard.path.name, shard.is_alone)
        return in_share(phase, numbers, *self.sources[self.source_of(shard_of(rows.start))].share)

    def explain_no_rows(self, sources: Sequence[int]) -> str:
        names = ", ".join(self.sources[number].name for number in sources)
        if self.sources[sources[0]].share == (0, 1):
            return f"{names} has no rows. Fill it or leave it out."
        return f"--split leaves one of its sets no row of {names}. Raise that share, or add rows."
