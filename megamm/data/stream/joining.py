"""Cuts the packs that a step gives each replica into micro-batches, where their number is not fixed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Load(NamedTuple):
    tokens: float
    cost: float  # in floating-point operations


def joined_runs(loads: Sequence[Sequence[Load]], most: Load) -> list[slice]:
    """Returns runs of places in which no replica exceeds `most`, unless one pack does. `loads` are by replica.

    All replicas get the same runs, since those that share parameters or experts meet in every micro-batch.
    """
    table, starts = np.array(loads, dtype=float), [0]
    for place in range(1, table.shape[1]):
        if (table[:, starts[-1] : place + 1].sum(1) > most).any():
            starts.append(place)
    return list(map(slice, starts, [*starts[1:], table.shape[1]]))
