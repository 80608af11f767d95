"""A training step's figures, timed in the same way on every side."""

import statistics
import time
from typing import NamedTuple


class Step(NamedTuple):
    tokens: int
    seconds: float
    loss: float
    grad_norm: float
    peak_bytes: int  # allocated on the GPU; on a CPU, resident or 0
    mfu: float | None = None  # Only megamm counts FLOPs.

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


def median_speed(steps: list[Step]) -> float:
    return statistics.median(step.speed for step in steps)


class Stopwatch:
    """A step runs from the end of the one before, so it holds all that a trainer does, data loading included."""

    def __init__(self) -> None:
        self._start = time.perf_counter()

    def lap(self) -> float:
        import torch

        if torch.cuda.is_available():
            torch.cuda.synchronize()
        start, self._start = self._start, time.perf_counter()
        return self._start - start
