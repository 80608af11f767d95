"""Lets the workers' jobs read a set's rows, whether or not it is streamed."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

from megamm.data.loader.workers import Workers
from megamm.data.segments import row_of
from megamm.data.streaming.delivery import Delivery


class RowReader(NamedTuple):
    workers: Workers
    delivery: Delivery | None = None  # of a streamed set's rows, which only the rank that fetched them can read

    @classmethod
    def joined(cls, workers: Workers, readers: Sequence[Self]) -> Self:
        """Returns one that can read the rows of all."""
        deliveries = [reader.delivery for reader in readers if reader.delivery]
        return cls(workers, Delivery.joined(deliveries) if deliveries else None)

    def make_readable(self, rows: Iterable[int]) -> None:
        """Says which rows this rank's next jobs read. Every rank must call it."""
        if self.delivery:
            self.delivery.ask_for(set(map(row_of, rows)))

    def submit(self, rows: Iterable[int], job: Callable[..., Any], *args: Any) -> Future:
        """Starts a job that reads `rows` from their set. Only this rank need call it."""
        return self.delivery.submit(map(row_of, rows), job, *args) if self.delivery else self.workers.submit(job, *args)
