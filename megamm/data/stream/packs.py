"""The order of packs. It depends on the data, the seed and the sequence length, and never on the layout.

Rows are shuffled, then packed within fixed windows. So training starts once one window is measured, and a
position is three numbers from which one window is packed again. With the lengths that it was packed from, a resumed
stream knows which of that window's rows have trained, whatever has happened to them since.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from megamm.data.segments import Length
from megamm.data.stream.packing import pack_in_order, pack_tightly
from megamm.data.stream.shuffle import permutation, permuted
from megamm.data.stream.window import WindowLengths

Pack = tuple[int, ...]  # the keys of samples
type Measuring = Callable[[np.ndarray], Sequence[Length]]  # gives the lengths of rows
EMPTY_WINDOWS = 8  # so many in a row end the search for a usable row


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

    def of_stream(self, number: int) -> Self:
        """Gives the stream a seed of its own, or sources of equal size would shuffle alike."""
        return replace(self, seed=self.seed + (number << 32))

    def orders_like(self, other: Self) -> bool:
        """Says whether rows of the same lengths come in the same packs under both."""
        return replace(self, truncate=other.truncate) == other


class NothingUsable(Exception):
    """Its argument is one of the rows that were tried."""


class PackStream:
    """The packs of one range of rows, epoch after epoch. Rows of length 0 are left out.

    `packed_from` are the lengths of the window that `position` stands within. `remaining` has a bit for each row, set
    for those that the epoch of `position` is to hold; without it, that holds all.
    """

    reading = None  # Only a stream of shards has more to its position.

    def __init__(
        self,
        rows: range,
        lengths: Measuring,
        options: StreamOptions,
        position: Position = Position(),  # noqa: B008
        packed_from: tuple[Length, ...] = (),
        remaining: bytes = b"",
    ) -> None:
        self.position, self.packed_from, self.remaining = position, packed_from, remaining
        self.entered: list[np.ndarray] = []  # the rows of each window that was begun; the caller empties it
        self._rows, self._lengths, self._options = rows, lengths, options
        self._partial_epoch = position.epoch if remaining else None
        self._partial_rows = np.flatnonzero(np.unpackbits(np.frombuffer(remaining, np.uint8)))
        self._packs: dict[tuple[int, int], list[Pack]] = {}  # the latest window's
        self._latest_lengths: tuple[Length, ...] = ()
        self._window_rows = functools.lru_cache(maxsize=2)(self._find_window_rows)

    def take(self, count: int, stop_at_epoch_end: bool = False) -> list[Pack]:
        """Returns the next `count` packs. Empty packs fill a step that the end of an epoch cuts short."""
        if self.position.window >= self._windows(self.position.epoch):  # saved when the set was larger
            self.position = Position(self.position.epoch + 1)
        is_begun = self.position.offset > 0
        if is_begun and self.packed_from and not self._packs:
            self._resume_window()
        taken: list[Pack] = []
        (epoch, window, offset), empty = self.position, 0
        while not (stop_at_epoch_end and epoch > self.position.epoch):
            # An epoch that ends in unusable rows must not leave a step of nothing.
            if len(taken) == count and (offset or not stop_at_epoch_end or self._pack_window(epoch, window)):
                break
            packs = self._pack_window(epoch, window)
            if not is_begun:
                self.entered.append(self._window_rows(epoch, window))
            # What an edit has left of a window or an epoch may well be only bad rows.
            empty = 0 if packs or is_begun or epoch == self._partial_epoch else empty + 1
            if empty and empty >= min(self._windows(epoch), EMPTY_WINDOWS):
                raise NothingUsable(int(self._window_rows(epoch, window)[0]))
            more = packs[offset : offset + count - len(taken)]
            taken += more
            offset, is_begun = offset + len(more), False
            if offset >= len(packs):
                (epoch, window), offset = self._after(epoch, window), 0
        self.position = Position(epoch, window, offset)
        self.packed_from = self._latest_lengths if offset else ()
        if epoch != self._partial_epoch:
            self.remaining = b""
        return taken + [()] * (count - len(taken))

    def upcoming_rows(self) -> np.ndarray:
        """Returns the rows of the next window that has yet to be packed, once half of the one before it is taken."""
        epoch, window, offset = self.position
        if not self._packs or 0 < 2 * offset < len(self._packs.get((epoch, window), ())):
            return np.empty(0, dtype=np.int64)
        return self._window_rows(*(self._after(epoch, window) if offset else (epoch, window)))

    @property
    def windows(self) -> int:
        """How many the current epoch has."""
        return self._windows(self.position.epoch)

    def current_rows(self) -> np.ndarray:
        return self._window_rows(self.position.epoch, self.position.window)

    def rows_in_reach(self) -> np.ndarray:
        """Returns the rows of the current window and of the next."""
        return np.concatenate([self.current_rows(), self._window_rows(*self._after(*self.position[:2]))])

    def passed(self) -> np.ndarray:
        """Returns a flag for each row: whether this epoch has read all of it."""
        epoch, window, offset = self.position
        flags = np.ones(len(self._rows), dtype=bool)
        ahead = np.arange(min(window * self._options.window_rows, self._count(epoch)), self._count(epoch))
        flags[self._rows_at(ahead, epoch) - self._rows.start] = False
        if offset and len(ahead):
            rows = self._window_rows(epoch, window)
            lengths = WindowLengths(self.packed_from or self._lengths(rows))
            flags[rows[lengths.whole_rows(self._trained_samples(lengths))] - self._rows.start] = True
        return flags

    def _count(self, epoch: int) -> int:
        return len(self._partial_rows if epoch == self._partial_epoch else self._rows)

    def _windows(self, epoch: int) -> int:
        return -(-self._count(epoch) // self._options.window_rows)

    def _after(self, epoch: int, window: int) -> tuple[int, int]:
        return (epoch, window + 1) if window + 1 < self._windows(epoch) else (epoch + 1, 0)

    def _find_window_rows(self, epoch: int, window: int) -> np.ndarray:
        size = self._options.window_rows
        return self._rows_at(np.arange(window * size, min((window + 1) * size, self._count(epoch))), epoch)

    def _rows_at(self, places: np.ndarray, epoch: int) -> np.ndarray:
        if self._options.shuffle:
            places = permuted(places, self._count(epoch), self._options.seed, epoch)
        return self._rows.start + (self._partial_rows[places] if epoch == self._partial_epoch else places)

    def _resume_window(self) -> None:
        """Packs what is left of the window anew, if any of those rows is no longer as it was measured."""
        epoch, window, _ = self.position
        before, now = WindowLengths(self.packed_from), WindowLengths(self._lengths(self._window_rows(epoch, window)))
        left = before.left_of(self._trained_samples(before), now)
        self._keep_packs(epoch, window, left or before)
        if left:
            self.position = Position(epoch, window)

    def _trained_samples(self, lengths: WindowLengths) -> np.ndarray:
        """Returns a flag for each sample of the current window, which was packed from `lengths`."""
        epoch, window, offset = self.position
        flags = lengths.samples < 0
        for pack in self._packed_samples(epoch, window, lengths.samples)[:offset]:
            flags[pack] = True
        return flags

    def _pack_window(self, epoch: int, window: int) -> list[Pack]:
        if (epoch, window) not in self._packs:
            self._keep_packs(epoch, window, WindowLengths(self._lengths(self._window_rows(epoch, window))))
        return self._packs[epoch, window]

    def _keep_packs(self, epoch: int, window: int, lengths: WindowLengths) -> None:
        keys = lengths.keys(self._window_rows(epoch, window))
        packs = self._packed_samples(epoch, window, lengths.samples)
        self._packs = {(epoch, window): [tuple(keys[sample] for sample in pack.tolist()) for pack in packs]}
        self._latest_lengths = lengths.rows

    def _packed_samples(self, epoch: int, window: int, lengths: np.ndarray) -> list[np.ndarray]:
        options, usable = self._options, np.flatnonzero(lengths > 0)
        if not options.packing:
            packs = [[index] for index in range(len(usable))]
        elif options.shuffle:
            packs = pack_tightly(lengths[usable].tolist(), options.seq_length)
            packs = [packs[index] for index in permutation(len(packs), options.seed, epoch, window)]
        else:
            packs = pack_in_order(lengths[usable].tolist(), options.seq_length)
        return [usable[pack] for pack in packs]
