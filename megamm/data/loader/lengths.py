"""Has each row encoded on one rank: to measure its length and cost and, unless it can be kept, again for its step."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from tqdm import tqdm

from megamm.data.cache import cache_file
from megamm.data.encoding.rows import EncodedRow, encode_rows, measure_rows
from megamm.data.findings import Finding, Measure
from megamm.data.loader.skipped_rows import SkippedRows
from megamm.data.loader.workers import Workers, run_now
from megamm.data.segments import Length, row_of, sample_keys, segment_of
from megamm.errors import UserError
from megamm.parallel.agreement import errors_shared, gather_lists

_UNKNOWN, _REQUESTED, _KNOWN = range(3)
RECORD = np.dtype([("length", "<i4"), ("cost", "<f4"), ("kinds", "u1"), ("state", "u1")])
_ROWS_A_TASK = 32
_ROWS_A_STEP_TASK = 8
_KEPT_TOKENS = 2**25  # for each rank
_ROWS_A_ROUND = 1024  # per rank, between two updates of the progress bar
_SPOT_CHECKS = 256


def as_records(measures: Iterable[Measure]) -> np.ndarray:
    return np.array([(one.length, one.cost, one.kinds, _KNOWN) for one in measures], dtype=RECORD)


class _Request(NamedTuple):
    rows: np.ndarray
    keeps_segments: bool  # whatever their length, or each would need its whole document tokenised again
    longest_kept: int  # Rows of up to so many tokens are kept for their step.
    parts: list[tuple[int, ...]]  # of this rank's share
    tasks: list[Future]  # for the parts that have been started


class Lengths:
    """Every rank of `group` must make the same calls in the same order."""

    def __init__(
        self, name: str, workers: Workers, group: dist.ProcessGroup, skipped_rows: SkippedRows, stored: Path | None
    ) -> None:
        """`stored` is where a pass over all rows is kept. Its name must stand for all that lengths depend on."""
        self._name, self._workers, self._group, self._skipped_rows = name, workers, group, skipped_rows
        self.records = np.zeros(len(workers.setup.datasets[name]), dtype=RECORD)
        self._stored = stored if len(self.records) > 2 * _SPOT_CHECKS else None
        self.findings: dict[int, Finding] = {}  # why a row is left out or cut
        self._noticed: dict[str, int] = {}  # the first row of each notice
        self._requests: list[_Request] = []
        self._kept: dict[int, EncodedRow | Finding | None] = {}  # None where another rank has the sample
        self._split: dict[int, Measure] = {}  # the rows that have segments
        self.rows_are_shared = False  # by the ranks of a replica. Only then do ranks send each other rows.

    def __call__(self, rows: np.ndarray, keep: bool = True) -> list[Length]:
        """Returns the rows' lengths, with 0 for one that is left out. Raises if the policy is to stop at such a row."""
        self._measure(rows, keep)
        lengths = self.records["length"][rows]
        self._skipped_rows.refuse([self.findings[row] for row in rows[lengths == 0].tolist()])
        pairs = zip(rows.tolist(), lengths.tolist(), strict=True)
        return [self._split[row].lengths if row in self._split else length for row, length in pairs]

    def records_of(self, keys: Sequence[int]) -> np.ndarray:
        records = self.records[list(map(row_of, keys))]
        for place, key in enumerate(keys):
            if segment_of(key):
                (records[place],) = as_records([self._split.get(row_of(key), Measure()).of(key)])
        return records

    def encode(self, rows: Iterable[int], of_replica: set[int]) -> list[Future]:
        """Returns tasks that give the `EncodedRows` that this rank is to provide, of all ranks' `rows` of a step."""
        rows = dict.fromkeys(rows)
        kept = {row: self._kept.pop(row) for row in rows if row in self._kept}
        if self.rows_are_shared:
            missing = [row for row in rows if row not in kept][self._group.rank() :: self._group.size()]
        else:
            missing = [row for row in of_replica if kept.get(row) is None]
        tasks = [run_now(dict, {row: encoded for row, encoded in kept.items() if encoded})]
        for part in itertools.batched(missing, _ROWS_A_STEP_TASK):
            lengths = dict(zip(part, self.records_of(part)["length"].tolist(), strict=True))
            tasks.append(self._workers.submit(encode_rows, self._name, lengths))
        return tasks

    def forget(self, rows: list[int]) -> None:
        """Has the rows measured again when they are next asked for. Media that is away now may be back by then."""
        self.records["state"][[row for row in rows if self.records["state"][row] == _KNOWN]] = _UNKNOWN
        for row in rows:
            self._kept.pop(row, None)

    def keep_segments(self, rows: Iterable[int] = ()) -> None:
        """Forgets every other row that is split, or memory would grow with them. It is kept when next measured."""
        gone = list(self._split.keys() - set(rows))
        self.forget(gone)
        for row in gone:
            self._drop_segments(row)

    def work_ahead(self, rows: np.ndarray, pace: int) -> None:
        """Notes rows that will be needed, and has all ranks start on about `pace` of those noted.

        All of a window at once would hold up the next steps' batches, which queue for the same workers.
        """
        self._note(rows, keep=True)
        tasks = -(-pace // (_ROWS_A_TASK * self._group.size()))
        for request in self._requests:
            tasks -= self._start(request, tasks)

    def _note(self, rows: np.ndarray, keep: bool) -> None:
        rows, setup, longest_kept = rows[self.records["state"][rows] == _UNKNOWN], self._workers.setup, 0
        if not len(rows):
            return
        # A cached item is known by its bytes, which may change until its step.
        if keep and (self.rows_are_shared or self._group.size() == 1) and not setup.towers.cached:
            taken = self.records_of(list(self._kept))["length"].sum()
            taken += sum(len(request.rows) * request.longest_kept for request in self._requests)
            longest_kept = min(setup.seq_length, (_KEPT_TOKENS * self._group.size() - int(taken)) // len(rows))
        self.records["state"][rows] = _REQUESTED
        share = np.array_split(rows, self._group.size())[self._group.rank()].tolist()
        self._requests.append(_Request(rows, keep, longest_kept, list(itertools.batched(share, _ROWS_A_TASK)), []))

    def _start(self, request: _Request, most: int | None = None) -> int:
        parts = request.parts[len(request.tasks) :][:most]
        keeping = request.longest_kept, request.keeps_segments
        request.tasks.extend(self._workers.submit(measure_rows, self._name, part, *keeping) for part in parts)
        return len(parts)

    def measure_all(self) -> None:
        total, quiet = len(self.records), self._group.rank() > 0
        is_stored = self._load()
        with tqdm(total=total, desc=f"measuring {self._name} rows", delay=2, disable=quiet) as progress:
            for start in range(0, total, size := _ROWS_A_ROUND * self._group.size()):
                self(rows := np.arange(start, min(start + size, total)), keep=False)
                progress.update(len(rows))
        if self._stored is not None and not is_stored and self._group.rank() == 0:
            records = self.records.copy()
            records["state"][list(self.findings)] = _UNKNOWN  # They may be mended before the next run.
            records["state"][list(self._noticed.values())] = _UNKNOWN  # So the next run gives the notices too.
            records["state"][list(self._split)] = _UNKNOWN  # The file has no room for segments.
            with contextlib.suppress(UserError, OSError), cache_file(self._stored) as file:
                file.write(records.data)

    def forget_stored(self) -> None:
        if self._stored is not None:
            with contextlib.suppress(OSError):
                self._stored.unlink()

    def _load(self) -> bool:
        """Returns whether stored lengths were taken. Their name covers no media, so some rows are measured again."""
        if self._stored is None:
            return False
        stored, found = np.zeros_like(self.records), torch.tensor(0)
        if self._group.rank() == 0:
            with contextlib.suppress(OSError), self._stored.open("rb") as file:
                found += file.readinto(stored.view(np.uint8)) == stored.nbytes
        dist.broadcast(found, group=self._group, group_src=0)
        if not found:
            return False
        dist.broadcast(torch.from_numpy(stored.view(np.uint8)), group=self._group, group_src=0)
        spots = np.linspace(0, len(stored) - 1, _SPOT_CHECKS, dtype=np.int64)
        self._measure(spots, keep=False)
        spots = spots[stored["state"][spots] == _KNOWN]
        if (stored[spots] != self.records[spots]).any():
            return False
        np.copyto(self.records, stored, where=self.records["state"] == _UNKNOWN)
        return True

    def _measure(self, rows: np.ndarray, keep: bool) -> None:
        self._note(rows, keep)
        while (self.records["state"][rows] == _REQUESTED).any():
            self._collect(self._requests[0])
            del self._requests[0]

    def _collect(self, request: _Request) -> None:
        self._start(request)
        rows, keeps_segments, longest_kept, parts, tasks = request
        measures = np.zeros((len(rows), 3))
        with errors_shared(self._group):
            results = [task.result() for task in tasks]
        share = np.array_split(measures, self._group.size())[self._group.rank()]
        measured = [measure for of_task, _, _ in results for measure in of_task]
        share[:] = np.reshape([measure[:3] for measure in measured], (-1, 3))
        dist.all_reduce(torch.from_numpy(measures), group=self._group)
        for field, column in zip(("length", "cost", "kinds"), measures.T, strict=True):
            self.records[field][rows] = column
        self.records["state"][rows] = _KNOWN
        own, lengths = {row: one for _, _, kept in results for row, one in kept.items()}, measures[:, 0]
        if self._workers.setup.splits:
            for row in self._split.keys() & set(rows.tolist()):
                self._drop_segments(row)
            split = [pair for pair in zip(itertools.chain(*parts), measured, strict=True) if pair[1].segments]
            for row, measure in gather_lists(split, self._group):
                self._split[row] = measure
                if keeps_segments:
                    self._kept |= {key: own.get(key) for key in sample_keys(row, len(measure.segments))}
        short = rows[(lengths > 0) & (lengths <= longest_kept)].tolist()
        self._kept |= {row: own.get(row) for row in short if row not in self._split}
        for row in self.findings.keys() & set(rows.tolist()):
            del self.findings[row]
        for finding in gather_lists([finding for _, found, _ in results for finding in found], self._group):
            if finding.kind == "notice":
                self._skipped_rows.notice(finding)
                self._noticed.setdefault(finding.cause, finding.row)
            else:
                self.findings[finding.row] = finding

    def _drop_segments(self, row: int) -> None:
        for key in sample_keys(row, len(self._split.pop(row).segments)):
            self._kept.pop(key, None)
