"""Gives this rank its micro-batches, a step at a time, while the workers prepare the next steps."""

import dataclasses
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megamm.data.batch import Batch, Work
from megamm.data.batch_parts import BatchRequest
from megamm.data.loader.lengths import Lengths
from megamm.data.loader.pending_step import PendingStep, Report, Rewrite
from megamm.data.loader.row_reader import RowReader
from megamm.data.loader.skipped_rows import Counts, Policy, SkippedRows
from megamm.data.loader.staging import Stager, copied_ahead, without_media
from megamm.data.loader.workers import Workers
from megamm.data.sample import KINDS
from megamm.data.segments import row_of
from megamm.data.stream.joining import Load, joined_runs
from megamm.data.stream.mixture import Mixture, Progress, Step, StepShape
from megamm.data.stream.packing import assign_runs_by_cost
from megamm.data.stream.packs import NothingUsable, Pack, StreamOptions
from megamm.data.stream.position.carry import carry_over
from megamm.data.stream.position.contents import SourceContent, describe_sources
from megamm.data.stream.position.saved import SavedPosition
from megamm.data.streaming.carry import carry_streams
from megamm.data.streaming.lengths import StreamedLengths
from megamm.data.streaming.mixture import StreamedMixture
from megamm.data.streaming.position import StreamedPosition
from megamm.data.streaming.shard_list import StreamedSet
from megamm.data.towers.feature_cache import FeatureCache
from megamm.data.towers.step_share import StepShare
from megamm.losses.normalization import MICRO_BATCH
from megamm.parallel.agreement import AgreedError, gather_objects
from megamm.parallel.layout import Layout


class Loader:
    """Ranks talk only between steps: in `begin`, `start_step` and `prepare_step`, which they must all call.

    Inside a step, pipeline stages ask for the same micro-batch at different times, so a collective there
    could deadlock. Between steps a bad sample can stop every rank at once, with the weights intact.
    """

    def __init__(
        self,
        name: str,
        workers: Workers,
        options: StreamOptions,
        shape: StepShape,
        group: dist.ProcessGroup,
        policy: Policy = Policy(),  # noqa: B008
        stored_lengths: Path | None = None,
        stager: Stager | None = None,
        cache: FeatureCache | None = None,
    ) -> None:
        self.name, self.shape, self.options = name, shape, options
        self.dataset = workers.setup.datasets[name]
        self.rows = None if isinstance(self.dataset, StreamedSet) else len(self.dataset)
        self.skipped_rows = SkippedRows(name, self.rows, policy)
        self.work = Work()  # of the current step, over all ranks
        self.source = ""  # of the current step, where steps keep sources apart
        self.packs: list[Pack] = []  # of the current step, over all ranks
        self.shares: dict[int, StepShare] = {}  # of its media, by model, if the towers are on all stages
        self.reader = RowReader(workers)  # of its rows
        self.keeps_rows = False  # Whether that can read all rows of a streamed step, and not only those with media.
        self.joins_up_to: Load | None = None  # a micro-batch's, in place of a fixed number of packs
        self.waited = 0.0  # seconds that this rank spent getting the current step
        self._workers, self._group, self._cache = workers, group, cache
        self._stager = stager or Stager(torch.device("cpu"), threaded=workers.count > 0)
        self._lengths: Lengths | StreamedLengths
        if isinstance(self.dataset, StreamedSet):
            self._lengths = StreamedLengths(name, workers, group, self.skipped_rows)
        else:
            self._lengths = Lengths(name, workers, group, self.skipped_rows, stored_lengths)
        self._batches: list[Batch] = []
        self._contents: list[SourceContent] | None = None
        self.position: tuple[Progress, ...] = ()  # of the first packs that no started step has taken
        self.step_sizes: Callable[[], Iterator[int]] = lambda: itertools.repeat(shape.packs)  # in packs, from there on
        self.begin(Layout(), 0)

    @property
    def batches(self) -> Sequence[Batch]:
        """This rank's micro-batches of the current step."""
        return self._batches

    def count_steps(self, epochs: int, at_most: int | None = None) -> int:
        """Returns the number of steps from `self.position` until that many epochs have ended."""
        if at_most is None and isinstance(self._lengths, Lengths):
            self._lengths.measure_all()
        mixture, sizes, steps = self._mixture_at(self.position), self.step_sizes(), 0
        while mixture.epoch < epochs and steps != at_most:
            self._next_step(mixture, next(sizes))
            steps += 1
        return steps

    def mean_cost_of_first_packs(self) -> float:
        """Returns the operations a pack in the first step, also of a resumed run. Every rank must call it."""
        step = self._next_step(self._mixture_at(()), self.shape.packs)
        return sum(float(self._lengths.records_of(pack)["cost"].sum()) for pack in step.packs) / len(step.packs)

    def state(self) -> dict[str, Any]:
        """Returns where the stream stands, as JSON for a checkpoint. Only rank 0's is whole."""
        if isinstance(self.dataset, StreamedSet):
            return StreamedPosition.of(self.dataset, self.position, self.options, self.skipped_rows.counts).to_json()
        if self._contents is None:
            self._contents = describe_sources(self.dataset, with_fingerprints=self._group.rank() == 0)
        return SavedPosition(self.position, self.options, self._contents, self.skipped_rows.counts).to_json()

    def restore(self, state: dict[str, Any], data: dict[str, Any] | None = None) -> list[str]:
        """Sets `self.position` to where `state` was taken, in any layout, and returns notices. Every rank must call it.

        `data` is the checkpoint's description of its data, which a state of version 1 needs.
        """
        saved: SavedPosition | StreamedPosition
        if isinstance(self.dataset, StreamedSet):
            saved = StreamedPosition.from_json(state)
            self.position, notices = carry_streams(saved, self.dataset, self.options)
        else:
            saved = SavedPosition.from_json(state, data)
            self.position, notices = carry_over(saved, self.dataset, self._lengths, self.options)
        self.skipped_rows.counts = saved.counts
        return notices

    def begin(self, layout: Layout, steps: int, position: tuple[Progress, ...] = ()) -> None:
        """Gets ready for `steps` steps from `position` on, or from the start."""
        if not position:
            self.skipped_rows.counts = Counts()
        self._layout, self._steps_to_plan, self._sizes = layout, steps, self.step_sizes()
        self._mixture = self._mixture_at(position)
        self.position = self._mixture.progress
        self._replicas = gather_objects(layout.dp.rank, self._group)  # of each rank
        if isinstance(self._lengths, Lengths):
            self._lengths.rows_are_shared = layout.dp.size < self._group.size() or self._workers.setup.splits
            self._lengths.keep_segments()
        self._pending: deque[PendingStep | AgreedError] = deque()
        self._prepared: tuple[PendingStep, list[Report]] | None = None

    def prepare_step(self) -> None:
        """Holds the next `start_step`'s collectives ahead of time, unless some rank's batches are late or faulty.

        Calling it is optional, and is for when the host has queued a step and the device is still working on it. The
        position stays that of the current step.
        """
        pending = self._pending[0] if self._pending else None
        if self._prepared or not isinstance(pending, PendingStep) or pending.batches is None:
            return
        started = time.perf_counter()
        reports = gather_objects(pending.report() if pending.is_ready else Report(), self._group)
        if all(report.totals for report in reports):
            self._pending.popleft()
            self._prepared = pending, reports
            self._read_ahead(pending)
        self.waited += time.perf_counter() - started

    def start_step(self, rescale_weights: bool, rewrite: Rewrite | None = None) -> None:
        """With `rescale_weights`, the step's weights add up to its supervised tokens, which Megatron divides by.

        `rewrite` may replace its rows' tokens. If that fails, the position is still the one before the step.
        """
        started = time.perf_counter()
        self._stager.submit(self._batches.clear)  # Unmapping their pixels takes milliseconds.
        self._stager.submit(self.shares.clear)
        self._batches, self.shares = [], {}
        prepared, self._prepared = self._prepared, None
        pending, reports = prepared or self._collect()
        if rewrite:
            waited = time.perf_counter() - started
            rewrite(pending)
            started, reports = time.perf_counter() - waited, self._reports_on(pending)
        step, totals = pending.step, np.sum([report.totals for report in reports], 0).tolist()
        work, term_weights = Work(*totals[: len(Work())]), totals[len(Work()) :]
        failures = [pending.failed[row] for pack in step.packs for row in pack if row in pending.failed]
        epoch = max(one.position.epoch for one in step.after)
        self.skipped_rows.add_step(len(step.entered), pending.left_out + failures, not work.weight, epoch)
        self.position, self.work, self.source = step.after, work, step.source

        self._batches = [dataclasses.replace(batch, step=work) for batch in pending.take()]
        self.shares, self.reader = pending.shares, pending.reader
        if rescale_weights:
            for batch in self._batches:
                tensors = batch.weights, *(term.weights for term in batch.terms.values())
                for weights, total in zip(tensors, (work.weight, *term_weights), strict=True):
                    weights.mul_(work.supervised_tokens / total if total else 1)  # in place, where they are pinned
        if not prepared:
            self._read_ahead(pending)
        self.packs, self.waited = step.packs, time.perf_counter() - started

    def micro_batches(self, device: torch.device, with_media: bool = True) -> Iterator[Batch]:
        """Yields the current step's micro-batches. Each chunk of an interleaved pipeline takes its own iterator."""
        stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        while True:
            assert self._batches, "no step has started"
            batches = self._batches if with_media else map(without_media, self._batches)
            yield from batches if stream is None else copied_ahead(batches, device, stream)

    def _collect(self) -> tuple[PendingStep, list[Report]]:
        if not self._pending:
            self._plan_step()
        pending = self._pending.popleft()
        if isinstance(pending, AgreedError):
            raise pending
        pending.start()
        return pending, self._reports_on(pending)

    def _reports_on(self, pending: PendingStep) -> list[Report]:
        """Waits for the step. Only one rank sees a row fail, and then all build the step again without it."""
        while True:
            reports = gather_objects(pending.report(), self._group)
            if errors := [report.error for report in reports if report.error is not None]:
                raise AgreedError(errors[0])
            if not (found := [finding for report in reports for finding in report.findings]):
                return reports
            changed = [finding.row for finding in found if finding.kind == "changed"]
            if changed and isinstance(self._lengths, Lengths):
                self._lengths.forget_stored()
            self.skipped_rows.refuse(sorted(found))
            self._forget(list(map(row_of, changed)))
            pending.build(found)

    def _read_ahead(self, current: PendingStep) -> None:
        """A step's rows are exchanged one step after the workers were asked for them, so that nobody waits for that."""
        steps = -(-2 * self._workers.count // len(current.requests))  # so that each worker has a task, and one waiting
        while steps and self._steps_to_plan and len(self._pending) <= steps:
            self._plan_step()
        for pending in itertools.islice(self._pending, steps):
            if isinstance(pending, PendingStep):
                pending.start()
        if self._steps_to_plan and self._workers.count:
            # A window is asked for once half of the one before is taken, so twice the pace of training would just do.
            self._lengths.work_ahead(self._mixture.upcoming_rows(), pace=3 * sum(map(len, current.step.packs)))

    def _plan_step(self) -> None:
        self._steps_to_plan -= 1
        epoch = sum(one.position.epoch for one in self._mixture.progress)
        try:
            step = self._next_step(self._mixture, next(self._sizes))
        except AgreedError as error:  # The steps before this one are sound, so it is raised after them.
            self._pending.append(error)
            self._steps_to_plan = 0
            return
        records, dp = [self._lengths.records_of(pack) for pack in step.packs], self._layout.dp
        present = np.bitwise_or.reduce(np.concatenate(records)["kinds"])
        kinds = [kind for bit, kind in enumerate(KINDS) if present >> bit & 1]
        # Where the loss depends on which packs share a micro-batch, consecutive ones do, in every layout.
        together = self.shape.packs_per_micro_batch if self._workers.setup.normalization == MICRO_BATCH else 1
        assigned = assign_runs_by_cost([float(pack["cost"].sum()) for pack in records], dp.size, together)
        requests = [
            BatchRequest(self.name, tuple(row for pack in packs for row in step.packs[pack]), step.source, epoch)
            for packs in self._by_micro_batch(assigned, records)
        ]
        of_replicas = [{row for pack in packs for row in step.packs[pack]} for packs in assigned]
        wanted = [of_replicas[replica] for replica in self._replicas]
        rows = list(itertools.chain(*step.packs))
        if isinstance(self._lengths, Lengths):
            encoding, delivery = self._lengths.encode(rows, of_replicas[dp.rank]), None
        else:
            encoding, delivery = self._lengths.encode(rows), self._lengths.read_again(rows, self.keeps_rows)
        left_out = [self._lengths.findings[row] for row in step.entered.tolist() if row in self._lengths.findings]
        shared = self._workers, self._stager, self._cache, self._layout, self._group
        self._pending.append(PendingStep(*shared, step, left_out, requests, wanted, kinds, encoding, delivery))
        self._forget([finding.row for finding in left_out if finding.kind == "bad"])
        if isinstance(self._lengths, Lengths) and self._workers.setup.splits and len(step.entered):
            self._lengths.keep_segments(self._mixture.rows_in_reach().tolist())

    def _by_micro_batch(self, assigned: list[list[int]], records: list[np.ndarray]) -> Iterable[Sequence[int]]:
        """Returns this replica's packs. `assigned` has each replica's, as places among the step's `records`."""
        own = assigned[self._layout.dp.rank]
        if self.joins_up_to is None:
            return itertools.batched(own, self.shape.packs_per_micro_batch)
        loads = [Load(pack["length"].sum(), pack["cost"].sum()) for pack in records]
        runs = joined_runs([[loads[pack] for pack in packs] for packs in assigned], self.joins_up_to)
        return [own[run] for run in runs]

    def _mixture_at(self, position: tuple[Progress, ...]) -> Mixture:
        if isinstance(self._lengths, Lengths):
            return Mixture(self.dataset, self._lengths, self.options, self.shape, position)
        return StreamedMixture(self._lengths, self.options, self.shape, position)

    def _forget(self, rows: list[int]) -> None:
        """Training tries a failed row again in each epoch. A held-out set stays as it was, so that losses compare."""
        if rows and not self.shape.by_source:
            self._lengths.forget(rows)

    def _next_step(self, mixture: Mixture, size: int) -> Step:
        try:
            return mixture.step(size)
        except NothingUsable as error:
            finding = self._lengths.findings[error.args[0]]
            raise AgreedError(f"every {self.name} row that was tried is skipped, such as {finding}") from None
