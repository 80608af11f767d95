"""Finds data files and numbers their rows."""

import bisect
import glob
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from megamm.data.formats import parse_row
from megamm.data.json_rows import open_json
from megamm.data.sample import Sample
from megamm.errors import UserError

_SUFFIXES = (".json", ".jsonl")
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Rows(Protocol):
    name: str
    digest: str  # changes with the content; empty where that cannot be known

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> Any: ...
    def where(self, index: int) -> str: ...


@dataclass(frozen=True)
class Source:
    rows: Rows
    media_root: Path
    selected: np.ndarray | None = None  # the rows that this split takes; None for all

    def __len__(self) -> int:
        return len(self.rows if self.selected is None else self.selected)


class Dataset:
    """The samples of several sources, one after the other."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = list(sources)
        self._starts = [0, *itertools.accumulate(map(len, sources))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Sample:
        source, row = self._locate(index)
        return parse_row(source.rows[row], source.media_root)

    def where(self, index: int) -> str:
        source, row = self._locate(index)
        return source.rows.where(row)

    def describe(self) -> list[dict[str, Any]]:
        """What a checkpoint keeps to notice changed data. Moving the files changes nothing here."""
        return [{"name": s.rows.name, "rows": len(s), "digest": s.rows.digest} for s in self.sources]

    def split(self, shares: Sequence[float]) -> list["Dataset"]:
        """A row's split depends only on its number, so appending rows moves none.

        Multiples of the golden ratio spread evenly over [0, 1) and line up with no period in the file.
        """
        bounds = np.cumsum(shares)[:-1] / sum(shares)
        parts: list[list[Source]] = [[] for _ in shares]
        for source in self.sources:
            choice = np.searchsorted(bounds, np.arange(len(source.rows)) * _GOLDEN_RATIO % 1, side="right")
            for index, part in enumerate(parts):
                part.append(Source(source.rows, source.media_root, np.flatnonzero(choice == index)))
        return [Dataset(part) for part in parts]

    def _locate(self, index: int) -> tuple[Source, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        source, row = self.sources[number], index - self._starts[number]
        return source, row if source.selected is None else int(source.selected[row])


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


def dataset_of_rows(rows: Sequence[Any], name: str, media_root: Path | None) -> Dataset:
    return Dataset([Source(_ProvidedRows(name, rows), media_root or Path())])


def open_dataset(flag: str, patterns: Sequence[str], media_root: Path | None) -> Dataset:
    sources = []
    for path in itertools.chain.from_iterable(_files(flag, pattern) for pattern in patterns):
        try:
            rows = open_json(path)
        except OSError as error:
            raise UserError(f"{flag}: cannot read {path} ({error.strerror}). Check its permissions.") from None
        if not len(rows):
            raise UserError(f"{flag}: {path} has no rows. Fill it or leave it out.")
        sources.append(Source(rows, media_root or path.parent))
    return Dataset(sources)


def _files(flag: str, pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        found = [file for file in path.iterdir() if file.suffix.lower() in _SUFFIXES]
        found = [file for file in found if not file.name.startswith(".")]
    else:
        found = [Path(name) for name in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    if files := sorted(file for file in found if file.is_file()):
        return files
    raise UserError(f"{flag}: no data file at {pattern}. Give a JSON or JSONL file, a folder of them or a glob.")
