"""Has each streamed row encoded on one rank, which keeps it for its step. Only the current windows are remembered."""

import itertools
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import torch.distributed as dist

from megamm.data.encoding.rows import EncodedRows, measure_rows
from megamm.data.findings import Finding, Measure
from megamm.data.loader.lengths import as_records
from megamm.data.loader.skipped_rows import SkippedRows
from megamm.data.loader.workers import Workers, run_now
from megamm.data.segments import Length, row_of, sample_keys
from megamm.data.streaming.delivery import Delivery, Fetcher
from megamm.parallel.agreement import errors_shared, gather_objects

_ROWS_A_TASK = 32


@dataclass
class _Request:
    rows: list[int]
    delivery: Delivery | None  # until the rows have been sent
    tasks: list[Future] = field(default_factory=list)  # that measure this rank's share


class StreamedLengths:
    """Stands in for `Lengths`. Every rank of `group` must make the same calls in the same order."""

    def __init__(self, name: str, workers: Workers, group: dist.ProcessGroup, skipped_rows: SkippedRows) -> None:
        self._name, self._setup, self._group, self._skipped_rows = name, workers.setup, group, skipped_rows
        self.fetcher = Fetcher(name, workers, group, skipped_rows.notice)
        self.findings: dict[int, Finding] = {}  # why a row is left out or cut
        self._measures: dict[int, Measure] = {}
        self._kept: EncodedRows = {}
        self._asked: set[int] = set()  # measured, or about to be
        self._requests: list[_Request] = []

    def __call__(self, rows: np.ndarray) -> list[Length]:
        """Returns the rows' lengths, with 0 for one that is left out. Raises if the policy is to stop at such a row."""
        wanted = rows.tolist()
        self._request([row for row in wanted if row not in self._asked])
        needed = set(wanted)
        self._collect([request for request in self._requests if not needed.isdisjoint(request.rows)])
        self._skipped_rows.refuse([self.findings[row] for row in wanted if not self._measures[row].length])
        return [self._measures[row].lengths for row in wanted]

    def records_of(self, keys: Iterable[int]) -> np.ndarray:
        return as_records(map(self._measure_of, keys))

    def encode(self, keys: Sequence[int]) -> list[Future]:
        """Returns a task that gives the `EncodedRows` that this rank is to provide, of all ranks' samples of a step."""
        provided = {key: self._kept[key] for key in keys if key in self._kept}
        # A small set's row may have been measured for the next epoch already, and have failed or changed there.
        for key in keys:
            if not (measure := self._measure_of(key)).length or measure.segments:
                other = self._setup.finding(self._name, key, "changed", "has changed. Start the run again.")
                provided[key] = self.findings.get(row_of(key), other)._replace(row=key, kind="changed")
        if self._setup.towers.cached:  # A cached item is known by its bytes, which may change until the next epoch.
            self.forget(list(map(row_of, keys)))
        return [run_now(dict, provided)]

    def read_again(self, keys: Iterable[int], needs_all: bool) -> Delivery:
        """Starts to read those of a step's rows that some worker needs besides their tokens."""
        needs_all = needs_all or any(part.reads_rows for part in self._setup.parts)
        return self.fetcher.read({row_of(key): None for key in keys if needs_all or self._measure_of(key).kinds})

    def forget(self, rows: list[int]) -> None:
        """Has the rows measured again when they are next asked for."""
        self._asked.difference_update(rows)

    def keep_only(self, rows: np.ndarray) -> None:
        for row in self._measures.keys() - set(rows.tolist()):
            self._drop(row)
            self._asked.discard(row)

    def work_ahead(self, rows: np.ndarray, pace: int) -> None:
        """Has about `pace` of the rows read, and those of the call before measured."""
        self._send(self._requests)
        fill = _ROWS_A_TASK * self._group.size()
        self._request([row for row in rows.tolist() if row not in self._asked][: -(-pace // fill) * fill])

    def _measure_of(self, key: int) -> Measure:
        return self._measures[row_of(key)].of(key)

    def _request(self, rows: list[int]) -> None:
        if rows:
            self._asked.update(rows)
            self._requests.append(_Request(rows, self.fetcher.read(rows)))

    def _send(self, requests: Sequence[_Request]) -> None:
        for request in requests:
            if delivery := request.delivery:
                shares = self._shares(request)
                delivery.send(shares)
                for part in itertools.batched(shares[self._group.rank()], _ROWS_A_TASK):
                    task = delivery.submit(part, measure_rows, self._name, part, self._setup.seq_length, True)
                    request.tasks.append(task)
                request.delivery = None

    def _shares(self, request: _Request) -> list[list[int]]:
        return [request.rows[rank :: self._group.size()] for rank in range(self._group.size())]

    def _collect(self, requests: Sequence[_Request]) -> None:
        if not requests:
            return
        self._send(requests)
        with errors_shared(self._group):
            results = [task.result() for request in requests for task in request.tasks]
        self._requests = [one for one in self._requests if not any(one is request for request in requests)]
        for row in itertools.chain.from_iterable(request.rows for request in requests):
            self._drop(row)
        rows = [row for request in requests for row in self._shares(request)[self._group.rank()]]
        measures = dict(zip(rows, (measure for measured, _, _ in results for measure in measured), strict=True))
        for _, _, kept in results:
            self._kept |= kept
        found = [finding for _, findings, _ in results for finding in findings]
        for of_rank, findings in gather_objects((measures, found), self._group):
            self._measures |= of_rank
            for finding in findings:
                if finding.kind == "notice":
                    self._skipped_rows.notice(finding)
                else:
                    self.findings[finding.row] = finding

    def _drop(self, row: int) -> None:
        for key in sample_keys(row, len(self._measures.pop(row, Measure()).segments) or 1):
            self._kept.pop(key, None)
        self.findings.pop(row, None)
