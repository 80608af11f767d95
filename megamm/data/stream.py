"""The order of packs. It depends on the data, the seed and the sequence length, and never on the layout.

Rows are shuffled, then packed within fixed windows. So training starts once one window is measured, and a
position is three numbers from which one window is packed again.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megamm.data.packing import pack_in_order, pack_tightly
from megamm.data.shuffle import permutation, permuted

Pack = tuple[int, ...]  # row numbers
_EMPTY_WINDOWS = 8  # so many in a row end the search for a usable row


class Position(NamedTuple):
    epoch: int = 0
    window: int = 0
    offset: int = 0  # packs already taken from the window


@dataclass(frozen=True)
class StreamOptions:
    seq_length: int
    seed: int = 1234
    shuffle: bool = True
    packing: bool = True
    truncate: bool = False

    @property
    def window_rows(self) -> int:
        """Grows with the packs, so that a window's one part-filled pack stays a small share of it."""
        return max(1024, self.seq_length // 4)


class NothingUsable(Exception):
    """Its argument is one of the rows that were tried."""


class PackStream:
    """The packs of one range of rows, epoch after epoch. Rows of length 0 are left out."""

    def __init__(
        self,
        rows: range,
        lengths: Callable[[np.ndarray], Sequence[int]],
        options: StreamOptions,
        position: Position = Position(),  # noqa: B008
    ) -> None:
        self.position = position
        self.entered: list[np.ndarray] = []  # the rows of each window that was begun; the caller empties it
        self._rows, self._lengths, self._options = rows, lengths, options
        self._windows = -(-len(rows) // options.window_rows)
        self._packs: dict[tuple[int, int], list[Pack]] = {}  # the latest window's
        self._window_rows = functools.lru_cache(maxsize=2)(self._find_window_rows)

    def take(self, count: int, stop_at_epoch_end: bool = False) -> list[Pack]:
        """The next `count` packs. Empty packs fill a step that the end of an epoch cuts short."""
        if self.position.window >= self._windows:  # saved when the set was larger
            self.position = Position(self.position.epoch + 1)
        taken: list[Pack] = []
        (epoch, window, offset), empty = self.position, 0
        while not (stop_at_epoch_end and epoch > self.position.epoch):
            # An epoch that ends in unusable rows must not leave a step of nothing.
            if len(taken) == count and (offset or not stop_at_epoch_end or self._pack_window(epoch, window)):
                break
            packs = self._pack_window(epoch, window)
            if not offset:
                self.entered.append(self._window_rows(epoch, window))
            empty = 0 if packs else empty + 1
            if empty and empty >= min(self._windows, _EMPTY_WINDOWS):
                raise NothingUsable(int(self._window_rows(epoch, window)[0]))
            more = packs[offset : offset + count - len(taken)]
            taken += more
            offset += len(more)
            if offset >= len(packs):
                (epoch, window), offset = self._after(epoch, window), 0
        self.position = Position(epoch, window, offset)
        return taken + [()] * (count - len(taken))

    def upcoming_rows(self) -> np.ndarray:
        """The rows of the next window that has yet to be packed, once half of the one before it is taken."""
        epoch, window, offset = self.position
        if not self._packs or 0 < 2 * offset < len(self._packs.get((epoch, window), ())):
            return np.empty(0, dtype=np.int64)
        return self._window_rows(*(self._after(epoch, window) if offset else (epoch, window)))

    def _after(self, epoch: int, window: int) -> tuple[int, int]:
        return (epoch, window + 1) if window + 1 < self._windows else (epoch + 1, 0)

    def _find_window_rows(self, epoch: int, window: int) -> np.ndarray:
        options, count = self._options, len(self._rows)
        places = np.arange(window * options.window_rows, min((window + 1) * options.window_rows, count))
        return self._rows.start + (permuted(places, count, options.seed, epoch) if options.shuffle else places)

    def _pack_window(self, epoch: int, window: int) -> list[Pack]:
        if (epoch, window) not in self._packs:
            options, rows = self._options, self._window_rows(epoch, window)
            measured = np.asarray(self._lengths(rows))
            rows, lengths = rows[measured > 0], measured[measured > 0].tolist()
            if not options.packing:
                packs = [[index] for index in range(len(rows))]
            elif options.shuffle:
                packs = pack_tightly(lengths, options.seq_length)
                packs = [packs[index] for index in permutation(len(packs), options.seed, epoch, window)]
            else:
                packs = pack_in_order(lengths, options.seq_length)
            self._packs = {(epoch, window): [tuple(rows[pack].tolist()) for pack in packs]}
        return self._packs[epoch, window]
