"""The lengths of the samples that one window of rows makes."""

import itertools
from collections.abc import Sequence

import numpy as np

from megamm.data.segments import Length, sample_keys


class WindowLengths:
    """A row is one sample, or one for each of its segments. Length 0 leaves a sample out.

    A negative length is that of a sample that trained before its window was packed anew.
    """

    def __init__(self, rows: Sequence[Length]) -> None:
        self.rows = tuple(tuple(row) if isinstance(row, tuple | list) else int(row) for row in rows)
        counts = [len(_of_samples(row)) for row in self.rows]
        self._starts = np.cumsum([0, *counts])
        self.samples = np.array([length for row in self.rows for length in _of_samples(row)], dtype=np.int64)

    def keys(self, rows: np.ndarray) -> list[int]:
        """Returns each sample's key. `rows` are the numbers of the window's rows."""
        pairs = zip(rows.tolist(), self.rows, strict=True)
        return [key for row, lengths in pairs for key in sample_keys(row, len(_of_samples(lengths)))]

    def whole_rows(self, flags: np.ndarray) -> np.ndarray:
        """Returns a flag for each row: whether all of its samples have theirs set."""
        return np.logical_and.reduceat(flags, self._starts[:-1])

    def left_of(self, trained: np.ndarray, now: "WindowLengths") -> "WindowLengths | None":
        """Returns the samples that have not `trained` as they measure `now`, or None if that is as they were packed.

        A row that has changed trains whole, though some of its segments may have had their turn.
        """
        left, is_changed = list[Length](), False
        for before, today, (start, stop) in zip(self.rows, now.rows, itertools.pairwise(self._starts), strict=True):
            if trained[start:stop].all():
                left.append(-1)
            elif tuple(map(abs, _of_samples(before))) != _of_samples(today):
                left.append(today)
                is_changed = True
            elif isinstance(today, tuple):
                left.append(tuple(np.where(trained[start:stop], -np.array(today), today).tolist()))
            else:
                left.append(today)
        return WindowLengths(left) if is_changed else None


def _of_samples(row: Length) -> tuple[int, ...]:
    return row if isinstance(row, tuple) else (row,)
