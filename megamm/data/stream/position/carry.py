"""Carries a saved position over to today's data, so that an epoch still reads each row once.

A stream whose rows and order are as they were goes on exactly. Any other gets the rest of its epoch planned anew, from
the rows that it has not read.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from megamm.data.segments import Length
from megamm.data.sources.dataset import Dataset, File
from megamm.data.stream.mixture import Progress, stream_at
from megamm.data.stream.packs import Measuring, Position, StreamOptions
from megamm.data.stream.position.contents import FileContent, SourceContent, describe_sources, whole_sources
from megamm.data.stream.position.matching import NEW, match_files, match_repaired, match_rows, match_sources
from megamm.data.stream.position.saved import SavedPosition


def carry_over(
    saved: SavedPosition, dataset: Dataset, lengths: Measuring, options: StreamOptions
) -> tuple[tuple[Progress, ...], list[str]]:
    """Returns the progress of each of today's streams, and notices. Every rank must call it."""
    carrier = _Carrier(saved, dataset, lengths, options)
    return carrier.progress(), carrier.notices


class _Carrier:
    def __init__(self, saved: SavedPosition, dataset: Dataset, lengths: Measuring, options: StreamOptions) -> None:
        self._saved, self._dataset, self._lengths, self._options = saved, dataset, lengths, options
        if saved.lists_files:
            self._sources = describe_sources(dataset, with_fingerprints=False)
        else:
            self._sources = whole_sources(dataset.describe())
        self._was = match_sources(saved.sources, self._sources)
        self._saved_starts = [0, *itertools.accumulate(source.rows for source in saved.sources)]
        self._saved_groups = _groups(saved.sources)
        self._rows_were = functools.cache(self._find_rows)
        self._passed = functools.cache(self._find_passed)
        self.notices: list[str] = []

    def progress(self) -> tuple[Progress, ...]:
        unused = itertools.count(max(one.number for one in self._saved.streams) + 1)
        streams = [
            self._unchanged(group) or self._planned_anew(group, next(unused)) for group in _groups(self._sources)
        ]
        weights = {self._was.get(number): source.weight for number, source in enumerate(self._sources)}
        if weights == {number: source.weight for number, source in enumerate(self._saved.sources)}:
            return tuple(streams)
        # Or a source would get all the packs until it had caught up with its new share of the past.
        return tuple(stream._replace(packs=0) for stream in streams)

    def _unchanged(self, group: list[int]) -> Progress | None:
        """Returns the saved progress, if it still means the same rows."""
        earlier = [self._was.get(number, NEW) for number in group]
        if earlier not in self._saved_groups or not self._saved.options.orders_like(self._options):
            return None
        for number in group:
            before, now = self._saved.sources[self._was[number]], self._sources[number]
            if before.rows != now.rows:
                return None
            is_edited = [file.digest for file in before.files] != [file.digest for file in now.files]
            if is_edited and (self._rows_were(number) != np.arange(now.rows)).any():
                return None
        return self._saved.streams[self._saved_groups.index(earlier)]

    def _planned_anew(self, group: list[int], seed_number: int) -> Progress:
        flags, continued = [], []
        for number in group:
            remaining = np.ones(self._sources[number].rows, dtype=bool)
            flags.append(remaining)
            if number in self._was:
                was, rows = self._was[number], self._rows_were(number)
                stream = next(index for index, members in enumerate(self._saved_groups) if was in members)
                start = self._saved_starts[was] - self._saved_starts[self._saved_groups[stream][0]]
                remaining[rows != NEW] = ~self._passed(stream)[start + rows[rows != NEW]]
                continued.append(self._saved.streams[stream])
        if not continued:
            return Progress(seed_number)
        remaining, epoch = np.concatenate(flags), min(one.position.epoch for one in continued)
        if not remaining.any():
            return Progress(seed_number, Position(epoch + 1), continued[0].packs)
        return Progress(seed_number, Position(epoch), continued[0].packs, remaining=np.packbits(remaining).tobytes())

    def _find_passed(self, stream: int) -> np.ndarray:
        """Returns a flag for each of a saved stream's rows: whether its epoch had read it."""
        members = self._saved_groups[stream]
        rows = range(self._saved_starts[members[0]], self._saved_starts[members[-1] + 1])
        return stream_at(rows, self._lengths_today, self._saved.options, self._saved.streams[stream]).passed()

    def _lengths_today(self, saved_rows: np.ndarray) -> list[Length]:
        """Measures saved rows anew. A position of version 1 lacks the lengths that its window was packed from."""
        today = np.full(self._saved_starts[-1], NEW)
        for number, was in self._was.items():
            rows = self._rows_were(number)
            kept = np.flatnonzero(rows != NEW)
            today[self._saved_starts[was] + rows[kept]] = self._dataset.ranges[number].start + kept
        rows = today[saved_rows]
        lengths = iter(self._lengths(rows[rows != NEW]))
        return [0 if row == NEW else next(lengths) for row in rows]

    def _find_rows(self, number: int) -> np.ndarray:
        """Returns for each row of one of today's sources the number that it had within that source, or NEW."""
        before, now = self._saved.sources[self._was[number]].files, self._sources[number].files
        starts, matched = [0, *itertools.accumulate(file.rows for file in before)], match_files(before, now)
        parts = []
        for index, file in enumerate(now):
            if (was := matched.get(index)) is None:
                parts.append(np.full(file.rows, NEW))
                continue
            if before[was].digest != file.digest and before[was].fingerprints:
                rows = self._by_content(before[was], self._dataset.sources[number].files[index])
            else:
                rows = self._by_number(before[was], file)
            parts.append(np.where(rows == NEW, NEW, starts[was] + rows))
        return np.concatenate(parts)

    def _by_content(self, before: FileContent, file: File) -> np.ndarray:
        rows, name = match_rows(before, file), file.rows.name
        shares_a_row = (rows != NEW).any()
        if shares_a_row or name == before.name:  # Otherwise it is other data, even if it has as many rows.
            match_repaired(rows, before.rows)
        if not shares_a_row:
            taken_for = "new rows, and all train" if (rows == NEW).all() else "the earlier ones, repaired in place"
            self.notices.append(f"no row of {name} is one that {before.name} had. They are taken for {taken_for}.")
        kept = rows[: before.rows]
        if file.selected is not None and (kept != np.arange(len(kept))).any():
            self.notices.append(
                f"rows of {name} have moved, and --split goes by their numbers. So held-out rows may now train, and "
                "the held-out sets may have rows that have trained. To keep them apart, only repair or append rows."
            )
        return rows

    def _by_number(self, before: FileContent, now: FileContent) -> np.ndarray:
        if (before.digest, before.rows) != (now.digest, now.rows):
            self.notices.append(
                f"{now.name} has changed, and the checkpoint knows its rows only by their numbers. That is right for "
                "rows repaired in place or appended. After other edits, this epoch repeats some rows and misses some."
            )
        rows = np.arange(now.rows)
        return np.where(rows < before.rows, rows, NEW)


def _groups(sources: Sequence[SourceContent]) -> list[list[int]]:
    """Returns the numbers of each stream's sources."""
    numbers = list(range(len(sources)))
    return [[number] for number in numbers] if any(source.weight for source in sources) else [numbers]
