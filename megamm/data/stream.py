"""The order of packs. It depends on the data, the seed and the sequence length, and never on the layout.

Rows are shuffled, then packed within fixed windows. So training starts once one window is measured, and a
position is three numbers from which one window is packed again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megamm.data.packing import pack_in_order, pack_tightly

Pack = tuple[int, ...]  # row numbers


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

    @property
    def window_rows(self) -> int:
        """Grows with the packs, so that a window's one part-filled pack stays a small share of it."""
        return max(1024, self.seq_length // 4)


class PackStream:
    def __init__(
        self,
        rows: int,
        lengths: Callable[[np.ndarray], Sequence[int]],
        options: StreamOptions,
        position: Position = Position(),  # noqa: B008
    ) -> None:
        self.position = position
        self._rows, self._lengths, self._options = rows, lengths, options
        self._windows = -(-rows // options.window_rows)
        self._order: dict[int, np.ndarray] = {}  # the latest epoch's
        self._packs: dict[tuple[int, int], list[Pack]] = {}  # the latest window's

    def take(self, count: int, stop_at_epoch_end: bool = False) -> list[Pack]:
        """The next `count` packs. Empty packs fill a step that the end of an epoch cuts short."""
        taken: list[Pack] = []
        epoch, window, offset = self.position
        while len(taken) < count and not (stop_at_epoch_end and epoch > self.position.epoch):
            packs = self._pack_window(epoch, window)
            more = packs[offset : offset + count - len(taken)]
            taken += more
            offset += len(more)
            if offset >= len(packs):
                (epoch, window), offset = self._after(epoch, window), 0
        self.position = Position(epoch, window, offset)
        return taken + [()] * (count - len(taken))

    def upcoming_rows(self) -> np.ndarray:
        """The rows of the next window that has yet to be packed."""
        epoch, window, offset = self.position
        return self._window_rows(*(self._after(epoch, window) if offset else (epoch, window)))

    def _after(self, epoch: int, window: int) -> tuple[int, int]:
        return (epoch, window + 1) if window + 1 < self._windows else (epoch + 1, 0)

    def _window_rows(self, epoch: int, window: int) -> np.ndarray:
        options = self._options
        if epoch not in self._order:
            order = permutation(self._rows, options.seed, epoch) if options.shuffle else np.arange(self._rows)
            self._order = {epoch: order}
        return self._order[epoch][window * options.window_rows : (window + 1) * options.window_rows]

    def _pack_window(self, epoch: int, window: int) -> list[Pack]:
        if (epoch, window) not in self._packs:
            options, rows = self._options, self._window_rows(epoch, window)
            lengths = self._lengths(rows)
            if not options.packing:
                packs = [[index] for index in range(len(rows))]
            elif options.shuffle:
                packs = pack_tightly(lengths, options.seq_length)
                packs = [packs[index] for index in permutation(len(packs), options.seed, epoch, window)]
            else:
                packs = pack_in_order(lengths, options.seq_length)
            self._packs = {(epoch, window): [tuple(rows[pack].tolist()) for pack in packs]}
        return self._packs[epoch, window]


def permutation(count: int, *key: int) -> np.ndarray:
    """Sorts by a hash: NumPy's generators may change between releases, and a saved position must not."""
    salt = np.zeros(1, dtype=np.uint64)
    for number in key:
        salt = _splitmix64(salt + np.uint64(number))
    return np.argsort(_splitmix64(np.arange(count, dtype=np.uint64) + salt), kind="stable")


def _splitmix64(x: np.ndarray) -> np.ndarray:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
