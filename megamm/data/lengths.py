"""The token count of each row, measured once, by all workers of all ranks together."""

from collections.abc import Iterator
from concurrent.futures import Future

import numpy as np
import torch
import torch.distributed as dist
from tqdm import tqdm

from megamm.data.workers import Workers
from megamm.parallel.agreement import errors_shared

_UNKNOWN, _REQUESTED = -1, -2
_ROWS_A_TASK = 32
_ROWS_A_ROUND = 1024  # per rank, between two updates of the progress bar


class Lengths:
    """Every rank of `group` must make the same calls in the same order."""

    def __init__(self, name: str, workers: Workers, group: dist.ProcessGroup) -> None:
        self._name, self._workers, self._group = name, workers, group
        self._lengths = np.full(len(workers.collator.datasets[name]), _UNKNOWN, dtype=np.int32)
        self._requests: list[tuple[np.ndarray, list[Future]]] = []

    def __call__(self, rows: np.ndarray) -> list[int]:
        self.request(rows)
        while (self._lengths[rows] == _REQUESTED).any():
            self._collect(*self._requests[0])
            del self._requests[0]
        return self._lengths[rows].tolist()

    def request(self, rows: np.ndarray) -> None:
        """Starts measuring this rank's share of the rows that are not known yet."""
        rows = rows[self._lengths[rows] == _UNKNOWN]
        if len(rows):
            self._lengths[rows] = _REQUESTED
            share = np.array_split(rows, self._group.size())[self._group.rank()]
            tasks = [self._workers.submit("measure", self._name, part.tolist()) for part in _parts(share)]
            self._requests.append((rows, tasks))

    def measure_all(self) -> None:
        total, quiet = len(self._lengths), self._group.rank() > 0
        with tqdm(total=total, desc=f"measuring {self._name} rows", delay=2, disable=quiet) as progress:
            for rows in _parts(np.arange(total), _ROWS_A_ROUND * self._group.size()):
                self(rows)
                progress.update(len(rows))

    def _collect(self, rows: np.ndarray, tasks: list[Future]) -> None:
        lengths = np.zeros(len(rows), dtype=np.int32)
        with errors_shared(self._group):
            share = np.array_split(lengths, self._group.size())[self._group.rank()]
            share[:] = [length for task in tasks for length in task.result()]
        dist.all_reduce(torch.from_numpy(lengths), group=self._group)
        self._lengths[rows] = lengths


def _parts(rows: np.ndarray, size: int = _ROWS_A_TASK) -> Iterator[np.ndarray]:
    return (rows[start : start + size] for start in range(0, len(rows), size))
