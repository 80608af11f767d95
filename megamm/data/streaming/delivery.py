"""One rank fetches each shard. Rows go from there to the ranks whose workers are to read them."""

import functools
from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist

from megamm.data.findings import Finding
from megamm.data.loader.workers import Workers
from megamm.data.setup import DataSetup
from megamm.data.streaming.shard_list import SentRow, StreamedSet, shard_of
from megamm.data.streaming.shard_order import Cursor, Piece
from megamm.errors import UserError
from megamm.parallel.agreement import errors_shared, exchange_objects, gather_lists


def _streamed(setup: DataSetup, name: str) -> StreamedSet:
    dataset = setup.datasets[name]
    assert isinstance(dataset, StreamedSet)
    return dataset


class Fetcher:
    """Every rank of `group` must make the same calls in the same order."""

    def __init__(self, name: str, workers: Workers, group: dist.ProcessGroup, say: Callable[[Finding], None]) -> None:
        self.name, self.workers, self.group, self._say = name, workers, group, say
        self.dataset = _streamed(workers.setup, name)
        self._pieces: dict[int, set[Piece]] = defaultdict(set)  # by shard

    def __call__(self, cursors: Sequence[Cursor]) -> Callable[[], list[Piece]]:
        """Starts to fetch a piece at each cursor, and returns a function that waits for those of all ranks."""
        own = [cursor for cursor in cursors if self.holder(cursor.shard) == self.group.rank()]
        tasks = [self.workers.submit_download(_fetch, self.name, cursor) for cursor in own]
        return functools.partial(self._collect, cursors, tasks)

    def holder(self, shard: int) -> int:
        """Returns the shard's rank. It is the same in each epoch, which may then find it in that node's cache."""
        ranks, shards = self.group.size(), len(self.dataset.shards)
        return shard % ranks if shards >= ranks else shard * ranks // shards

    def keep_only(self, pieces: Iterable[Piece]) -> None:
        self._pieces.clear()
        self._note(pieces)

    def read(self, rows: Collection[int]) -> "Delivery":
        """Has the workers read those of the rows that this rank holds."""
        by_piece = defaultdict[Piece, list[int]](list)
        for row in rows:
            if self.holder(shard := shard_of(row)) == self.group.rank():
                by_piece[next(piece for piece in self._pieces[shard] if row in piece.rows)].append(row)
        tasks = [(held, self.workers.submit(_read, self.name, piece, held)) for piece, held in by_piece.items()]
        return Delivery(self, tasks, is_empty=not rows)

    def _collect(self, cursors: Sequence[Cursor], tasks: Sequence[Future]) -> list[Piece]:
        with errors_shared(self.group):
            own = [task.result() for task in tasks]
        fetched = {piece.cursor: (piece, notices) for piece, notices in gather_lists(own, self.group)}
        for piece, notices in fetched.values():
            for notice in notices:
                self._say(Finding(piece.rows.start, "notice", self.dataset.where(piece.rows.start), notice))
        self._note(pieces := [fetched[cursor][0] for cursor in cursors])
        return pieces

    def _note(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self._pieces[piece.cursor.shard].add(piece)


class Delivery:
    """Rows that their holders are reading. Every rank must call `send` and `ask_for` together."""

    def __init__(self, fetcher: Fetcher, tasks: list[tuple[list[int], Future]], is_empty: bool) -> None:
        self._fetcher, self._tasks, self._is_empty = fetcher, tasks, is_empty
        self._arrived: dict[int, SentRow] = {}

    @classmethod
    def joined(cls, parts: Sequence["Delivery"]) -> "Delivery":
        tasks = [task for part in parts for task in part._tasks]
        return cls(parts[0]._fetcher, tasks, all(part._is_empty for part in parts))

    def send(self, wanted: Sequence[Iterable[int]]) -> None:
        """Gives each rank its entry of `wanted`. A failure to read travels too, to the job that needs the row."""
        held: dict[int, SentRow] = {}
        for rows, task in self._tasks:
            try:
                held |= task.result()
            except UserError as error:
                held |= dict.fromkeys(rows, SentRow("", error=str(error)))
        outgoing = [{row: held[row] for row in rows if row in held} for rows in wanted]
        self._arrived = dict(ChainMap(*self._exchange(outgoing)))

    def ask_for(self, rows: Collection[int]) -> None:
        """Does the same where each rank knows only what it wants itself."""
        if not self._is_empty:
            requests: list[list[int]] = [[] for _ in range(self._fetcher.group.size())]
            for row in rows:
                requests[self._fetcher.holder(shard_of(row))].append(row)
            self.send(self._exchange(requests))

    def submit(self, rows: Iterable[int], job: Callable[..., Any], *args: Any) -> Future:
        """Starts a worker's job, in which the set has these rows."""
        sent = {row: self._arrived[row] for row in rows}
        return self._fetcher.workers.submit(_with_rows, self._fetcher.name, sent, job, *args)

    def _exchange[T](self, outgoing: list[T]) -> list[T]:
        return exchange_objects(outgoing, self._fetcher.group) if len(outgoing) > 1 else outgoing


def _fetch(setup: DataSetup, name: str, cursor: Cursor) -> tuple[Piece, list[str]]:
    from megamm.data.streaming.pieces import fetch_piece  # The containers take a while to import.

    return fetch_piece(_streamed(setup, name), cursor)


def _read(setup: DataSetup, name: str, piece: Piece, rows: Sequence[int]) -> dict[int, SentRow]:
    from megamm.data.streaming.pieces import read_rows

    return read_rows(_streamed(setup, name), piece, rows)


def _with_rows(setup: DataSetup, name: str, rows: dict[int, SentRow], job: Callable[..., Any], *args: Any) -> Any:
    with _streamed(setup, name).having(rows):
        return job(setup, *args)
