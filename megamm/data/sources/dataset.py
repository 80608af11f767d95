"""Numbers the rows of several sources, and divides them into splits."""

import bisect
import dataclasses
import itertools
import math
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from megamm.data.cache import name_for
from megamm.data.sample import Sample
from megamm.data.segments import row_of, with_segment
from megamm.data.sources.containers import Rows
from megamm.data.sources.containers.chosen_rows import ChosenRows
from megamm.data.sources.formats.columns import Columns
from megamm.data.sources.formats.locate import Locator
from megamm.data.sources.formats.rows import parse_row

_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class File:
    rows: Rows
    locator: Locator
    phase: float = 0  # where its rows start in the sequence that assigns splits
    selected: np.ndarray | None = None  # the rows that this split takes; None for all
    columns: Columns = dataclasses.field(default_factory=Columns)

    def __len__(self) -> int:
        return len(self.rows if self.selected is None else self.selected)


@dataclass(frozen=True)
class Source:
    """What one path on the command line names, or one part of a mixture file."""

    name: str
    files: tuple[File, ...]
    weight: float | None = None
    share: tuple[float, float] = (0, 1)  # the part of [0, 1) that this split takes
    weighs_rows: bool = False  # The weight is meant as a share of the rows, as other trainers' mixtures mean it.

    def __len__(self) -> int:
        return sum(map(len, self.files))


class Dataset:
    """The samples of several sources, one after the other. A segment's key may stand for its row's number."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = [source for source in sources if len(source)]
        self._files = [file for source in self.sources for file in source.files]
        self._starts = [0, *itertools.accumulate(map(len, self._files))]
        bounds = itertools.accumulate(map(len, self.sources), initial=0)
        self.ranges = list(itertools.starmap(range, itertools.pairwise(bounds)))  # each source's rows

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Sample:
        return parse_row(*self.unparsed(index))

    def unparsed(self, index: int) -> tuple[Any, Locator, Columns]:
        """Returns the row as its file has it, and what else `parse_row` takes."""
        file, row = self._locate(index)
        return file.rows[row], file.locator, file.columns

    def where(self, index: int) -> str:
        file, row = self._locate(index)
        return with_segment(file.rows.where(row), index)

    @property
    def weights(self) -> list[float] | None:
        """Returns each source's share, if the user gave weights."""
        weights = [source.weight or 0 for source in self.sources]
        return [weight / sum(weights) for weight in weights] if any(weights) else None

    def weighted_mean(self, figures: Sequence[float]) -> float:
        """Takes one figure a source. NaN stands for a source in which no row counts, which then has no weight."""
        assert self.weights
        counted = [weight * (not math.isnan(x)) for weight, x in zip(self.weights, figures, strict=True)]
        total = math.sumprod(counted, [0 if math.isnan(x) else x for x in figures])
        return total / sum(counted) if any(counted) else math.nan

    def describe(self) -> list[dict[str, Any]]:
        """Returns what a checkpoint keeps to notice changed data. Moving the files changes nothing here."""
        return [
            {"name": source.files[0].rows.name, "rows": len(source), "digest": _digest(source), "weight": weight}
            for source, weight in zip(self.sources, self.weights or itertools.repeat(None), strict=False)
        ]

    def split(self, shares: Sequence[float]) -> list["Dataset"]:
        """Divides the rows by their numbers in their files alone, so that appending rows or files moves none."""
        bounds = [0, *(np.cumsum(shares) / np.cumsum(shares)[-1]).tolist()]
        return list(itertools.starmap(self.share, itertools.pairwise(bounds)))

    def share(self, low: float, high: float) -> Self:
        return self.with_sources([_part(source, low, high) for source in self.sources])

    def with_sources(self, sources: Sequence[Source]) -> Self:
        return type(self)(sources)

    def _locate(self, index: int) -> tuple[File, int]:
        number = bisect.bisect_right(self._starts, row_of(index)) - 1
        file, row = self._files[number], row_of(index) - self._starts[number]
        return file, row if file.selected is None else int(file.selected[row])


def in_share(phase: float, numbers: np.ndarray, low: float, high: float) -> np.ndarray:
    """Flags a split's rows. Multiples of the golden ratio spread evenly and line up with no period in the file."""
    places = (phase + numbers * _GOLDEN_RATIO) % 1
    return (low <= places) & (places < high)


def file_phase(name: str, is_alone: bool) -> float:
    """Without it, the small files of a folder would all give their rows to the same splits."""
    return 0 if is_alone else zlib.crc32(os.fsencode(name)) / 2**32


def _part(source: Source, low: float, high: float) -> Source:
    if (low, high) == (0, 1):
        return source
    files = []
    for file in source.files:
        numbers = np.arange(len(file.rows))
        if isinstance(file.rows, ChosenRows):  # A row's repeats stay in its split, and count only in training.
            numbers = file.rows.numbers()[: file.rows.once() if low else None]
        files.append(dataclasses.replace(file, selected=np.flatnonzero(in_share(file.phase, numbers, low, high))))
    return dataclasses.replace(source, files=tuple(files), share=(low, high))


def _digest(source: Source) -> str:
    digests = [file.rows.digest for file in source.files]
    split = [] if source.share == (0, 1) else [source.share, [file.phase for file in source.files]]
    return name_for(digests, *split) if all(digests) else ""


@dataclass
class _ProvidedRows:
    name: str
    rows: Sequence[Any]
    digest: str = ""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.rows[index]

    def where(self, index: int) -> str:
        return f"{self.name}, item {index}"


def dataset_of_rows(rows: Sequence[Any], name: str, locator: Locator, columns: Columns | None = None) -> Dataset:
    return Dataset([Source(name, (File(_ProvidedRows(name, rows), locator, columns=columns or Columns()),))])
