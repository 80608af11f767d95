"""Takes one step's encoded rows to the ranks that train on them, and has them made into micro-batches there."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch.distributed as dist

from megamm.data.batch import Batch
from megamm.data.batch_parts import BatchRequest
from megamm.data.collate import collate
from megamm.data.encoding.group import Group
from megamm.data.encoding.rows import EncodedRow
from megamm.data.findings import Finding
from megamm.data.loader.row_reader import RowReader
from megamm.data.loader.staging import Stager
from megamm.data.loader.workers import Workers
from megamm.data.segments import row_of
from megamm.data.stream.mixture import Step
from megamm.data.streaming.delivery import Delivery
from megamm.data.towers.decoding import decode_media
from megamm.data.towers.feature_cache import FeatureCache
from megamm.data.towers.media_assignment import Assignment, Item, assign_media
from megamm.data.towers.step_share import StepShare, step_share
from megamm.data.towers.tower_round import TowerRound, tower_rounds
from megamm.errors import UserError
from megamm.parallel.agreement import exchange_objects
from megamm.parallel.layout import Layout

_ITEMS_A_TASK = 8

type Rewrite = Callable[[PendingStep], None]  # Every rank calls it, and it calls `replace_rows`.


class Report(NamedTuple):
    """What a rank tells the others of its part of a step."""

    error: str | None = None
    findings: Sequence[Finding] = ()
    totals: Sequence[float] = ()  # the `Work`, then each further term's weight; zeros but on one rank of a replica


@dataclass
class PendingStep:
    """Every rank must make the same calls. What fails along the way is raised only by `report`."""

    workers: Workers
    stager: Stager
    cache: FeatureCache | None
    layout: Layout
    group: dist.ProcessGroup
    step: Step
    left_out: list[Finding]  # of the rows of the windows that the step begins
    requests: list[BatchRequest]  # this rank's micro-batches
    wanted: list[set[int]]  # for each rank, the rows of its replica
    kinds: list[str]  # of the media on any rank
    encoding: list[Future]  # of the rows that this rank sends
    delivery: Delivery | None = None  # of a streamed set's rows

    def __post_init__(self) -> None:
        self.reader = RowReader(self.workers, self.delivery)
        self.failed: dict[int, Finding] = {}
        self.batches: Future | None = None  # once the step is started
        self.shares: dict[int, StepShare] = {}  # by model, with the towers on all stages, once `batches` are ready
        self._rows: dict[int, EncodedRow] = {}
        self._assignments: list[Assignment] = []
        self._decoding: dict[Item, Future] = {}  # for all that was ever needed

    def start(self) -> None:
        """Exchanges the encoded rows and has the micro-batches built, unless that has been done."""
        if self.batches is None:
            results = (task.result().items() for task in self.encoding if not task.exception())
            self._rows = {row: one for row, one in itertools.chain(*results) if isinstance(one, EncodedRow)}
            stay_where_measured = self.delivery or self.workers.setup.splits
            has_own_rows = self.group.size() == (1 if stay_where_measured else self.layout.dp.size)
            if not has_own_rows:
                outgoing = [{row: self._rows[row] for row in self._rows.keys() & rows} for rows in self.wanted]
                self._rows = dict(ChainMap(*exchange_objects(outgoing, self.group)))
            self.build()

    def build(self, failed: Sequence[Finding] = ()) -> None:
        """Assigns the media, and has the workers collate and decode all but the rows that have `failed`."""
        setup, layout = self.workers.setup, self.layout
        self.failed |= {finding.row: finding for finding in failed}
        usable = self._rows.keys() - self.failed.keys()
        requests = [replace(one, rows=tuple(row for row in one.rows if row in usable)) for one in self.requests]
        items = [[item for row in request.rows for item in self._rows[row].items] for request in requests]
        self._assignments = assign_media(items, setup.towers, layout, self.group, self.cache or (), self._assignments)
        rounds = list(tower_rounds(setup, layout, self._assignments, len(requests), self.kinds))
        self._needed = dict.fromkeys(item for one in rounds for held in one.to_decode.values() for item in held)
        reads_rows = any(part.reads_rows for part in setup.parts) and not layout.pp.rank
        self.reader.make_readable([*_rows_of(self._needed), *(usable if reads_rows else ())])
        self._collating = []
        for number, request in enumerate(requests):
            rows = [self._rows[row] for row in request.rows]
            owners = {one.model: one.owners[number] for one in rounds if number in one.owners}
            self._collating.append(
                self.reader.submit(request.rows if reads_rows else (), collate, request, rows, owners, layout)
            )
        for part in itertools.batched([item for item in self._needed if item not in self._decoding], _ITEMS_A_TASK):
            task = self.reader.submit(_rows_of(part), decode_media, requests[0].dataset, part)
            self._decoding |= dict.fromkeys(part, task)
        self.batches = self.stager.submit(self._complete, rounds, self._collating, list(self._needed))

    @property
    def own_rows(self) -> dict[int, EncodedRow]:
        """Those that this rank's replica trains on, in order."""
        return {row: self._rows[row] for request in self.requests for row in request.rows if row not in self.failed}

    def replace_rows(self, groups: Mapping[int, list[Group]]) -> None:
        """Builds the step again with other tokens in those rows. Their media must stay, and is not decoded anew."""
        self._rows |= {row: EncodedRow.of(self._rows[row].items, of_row) for row, of_row in groups.items()}
        self.build()

    @property
    def is_ready(self) -> bool:
        return all(task and task.done() and not task.exception() for task in (*self.encoding, self.batches))

    def report(self) -> Report:
        """Waits for this rank's workers, and returns what they found."""
        try:
            results = [result for task in self.encoding for result in task.result().values()]
            results += [self._decoding[item].result()[item] for item in self._needed]
            batches = [task.result() for task in self._collating]
        except UserError as error:
            return Report(error=str(error))
        results += [finding for refused in batches if isinstance(refused, list) for finding in refused]
        if findings := [one for one in results if isinstance(one, Finding) and one.row not in self.failed]:
            return Report(findings=findings)
        totals = np.sum([[*batch.work, *(term.total for term in batch.terms.values())] for batch in batches], 0, float)
        if self.layout.local_rank or self.layout.pp.rank:  # Such a rank repeats another's samples.
            totals.fill(0)
        return Report(totals=totals.tolist())

    def take(self) -> list[Batch]:
        """Returns the micro-batches, and frees the decoded media off the training thread."""
        assert self.batches and self.wanted[self.group.rank()] <= {*self._rows, *self.failed}, "a row was lost"
        self.stager.submit(self._decoding.clear)
        return self.batches.result()

    def _complete(self, rounds: list[TowerRound], collating: list[Future], needed: list[Item]) -> list[Batch]:
        batches = [task.result() for task in collating]
        decoded = {item: self._decoding[item].result()[item] for item in needed}
        for_gpu, self.shares = self.stager.device.type == "cuda", {}
        for one in rounds:
            if self.workers.setup.towers.all_stages:
                calls, computed = one.calls(decoded, self.cache, for_gpu)
                self.shares[one.model] = step_share(one, self.stager.pinned(calls), computed)
                continue
            first, work = one.micro_batches[0], one.work(decoded, self.cache, for_gpu)
            if one.model == 0:
                batches[first] = replace(batches[first], towers=work)
            else:
                batches[first] = replace(batches[first], reference=replace(batches[first].reference, towers=work))
        return list(map(self.stager.pinned, batches))


def _rows_of(items: Iterable[Item]) -> set[int]:
    return {row_of(item.row) for item in items if item.row >= 0}
