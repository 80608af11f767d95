"""Hands out this rank's micro-batches, a step at a time, while the workers prepare the next steps."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from megamm.data.batch import Batch, Work
from megamm.data.lengths import Lengths
from megamm.data.stream import PackStream, Position, StreamOptions
from megamm.data.workers import Workers
from megamm.parallel.agreement import AgreedError, errors_shared
from megamm.parallel.layout import Layout


@dataclass(frozen=True)
class StepShape:
    packs: int  # over all ranks
    packs_per_micro_batch: int
    whole_epochs: bool  # a step stops at the end of an epoch instead of running on into the next


class Loader:
    """Ranks talk only in `start_step`, which they all call between steps.

    Inside a step, pipeline stages ask for the same micro-batch at different times, so a collective there
    could deadlock. Between steps a bad sample can stop every rank at once, with the weights intact.
    """

    def __init__(
        self, name: str, workers: Workers, options: StreamOptions, shape: StepShape, group: dist.ProcessGroup
    ) -> None:
        self.name, self.shape = name, shape
        self.rows = len(workers.collator.datasets[name])
        self.position = Position()  # of the first pack that no started step has taken
        self.work = Work()  # of the current step, over all ranks
        self._workers, self._options, self._group = workers, options, group
        self._lengths = Lengths(name, workers, group)
        self._batches: list[Batch] = []
        self.begin(Layout(), 0)

    def count_steps(self, epochs: int, at_most: int | None = None) -> int:
        if at_most is None:
            self._lengths.measure_all()
        stream, steps = PackStream(self.rows, self._lengths, self._options), 0
        while stream.position.epoch < epochs and steps != at_most:
            stream.take(self.shape.packs, stop_at_epoch_end=True)
            steps += 1
        return steps

    def state(self) -> dict[str, Any]:
        """Where the stream stands, as JSON for a checkpoint. Later releases must still read it."""
        return self.position._asdict()

    def restore(self, state: dict[str, Any]) -> None:
        """The next `begin` at `self.position` continues exactly where `state` was taken, in any layout."""
        self.position = Position(**state)

    def begin(self, layout: Layout, steps: int, position: Position = Position()) -> None:  # noqa: B008
        """Gets ready to hand out `steps` steps from `position` on."""
        self.position, self._layout, self._steps_to_plan = position, layout, steps
        self._stream = PackStream(self.rows, self._lengths, self._options, position)
        self._planned: deque[tuple[list[Future], Position] | AgreedError] = deque()

    def start_step(self, rescale_weights: bool) -> None:
        """With `rescale_weights` they add up to the supervised tokens, which Megatron divides gradients by."""
        self._batches = []
        if not self._planned:
            self._plan_step()
        step = self._planned.popleft()
        if isinstance(step, AgreedError):
            raise step
        tasks, position = step
        with errors_shared(self._group):
            batches = [task.result() for task in tasks]
        self.position, self.work = position, self._total_work(batches)
        scale = self.work.supervised_tokens / self.work.weight if rescale_weights and self.work.weight else 1
        self._batches = [dataclasses.replace(batch, weights=batch.weights * scale) for batch in batches]
        self._read_ahead(len(tasks))

    def micro_batches(self, device: torch.device) -> Iterator[Batch]:
        """Each chunk of an interleaved pipeline takes its own iterator over the same micro-batches."""
        while True:
            for index in range(len(self._batches)):
                yield self._batches[index].to(device)
            assert self._batches, "no step has started"

    def _read_ahead(self, micro_batches: int) -> None:
        steps = -(-self._workers.count // micro_batches)  # enough to keep every worker busy
        while self._steps_to_plan and len(self._planned) < steps:
            self._plan_step()
        if self._steps_to_plan and self._workers.count:
            self._lengths.request(self._stream.upcoming_rows())

    def _plan_step(self) -> None:
        self._steps_to_plan -= 1
        try:
            packs = self._stream.take(self.shape.packs, self.shape.whole_epochs)
        except AgreedError as error:  # The steps before this one are sound, so it waits for its turn.
            self._planned.append(error)
            self._steps_to_plan = 0
            return
        dp = self._layout.dp
        tasks = [
            self._workers.submit("collate", self.name, list(itertools.chain(*together)), self._layout)
            for together in itertools.batched(packs[dp.rank :: dp.size], self.shape.packs_per_micro_batch)
        ]
        self._planned.append((tasks, self._stream.position))

    def _total_work(self, batches: list[Batch]) -> Work:
        layout = self._layout
        total = torch.tensor([batch.work for batch in batches], dtype=torch.float64).sum(0)
        total *= layout.tp.rank == layout.cp.rank == layout.pp.rank == 0  # the others hold the same samples
        dist.all_reduce(total, group=self._group)
        return Work(*total.tolist())
