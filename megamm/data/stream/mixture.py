"""Makes steps out of the pack streams of a dataset's sources."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from megamm.data.segments import Length
from megamm.data.sources.dataset import Dataset
from megamm.data.stream.packs import Measuring, Pack, PackStream, Position, StreamOptions


@dataclass(frozen=True)
class StepShape:
    packs: int  # over all ranks
    packs_per_micro_batch: int
    whole_epochs: bool  # a step stops at the end of an epoch instead of running on into the next
    by_source: bool = False  # each step is from one source, so that its loss is that source's


class Progress(NamedTuple):
    """How far one stream has come. `PackStream` describes `packed_from` and `remaining`."""

    number: int  # It seeds the stream, and stays with a source when others are added or removed.
    position: Position = Position()
    packs: int = 0  # since the weights last changed; rows, where the weights are shares of those
    packed_from: tuple[Length, ...] = ()
    remaining: bytes = b""
    reading: Any = None  # under --streaming, a `Reading`

    @property
    def is_at_epoch_start(self) -> bool:
        is_within = self.position.window or self.position.offset or self.remaining
        return not is_within and (self.reading is None or self.reading.is_at_epoch_start)


class Step(NamedTuple):
    packs: list[Pack]
    entered: np.ndarray  # the rows of the windows that this step began, the unusable ones included
    source: str
    after: tuple[Progress, ...]


class Stream(Protocol):
    """What a mixture needs of a `PackStream`."""

    position: Position
    packed_from: tuple[Length, ...]
    remaining: bytes
    reading: Any
    entered: list[np.ndarray]

    def take(self, count: int, stop_at_epoch_end: bool = False) -> list[Pack]: ...
    def upcoming_rows(self) -> np.ndarray: ...


class Mixture:
    """Without weights, all rows are one stream. With them each source is one, and a weight is its share of packs.

    Where a mixture file means its weights as shares of rows, rows are counted in place of packs.
    """

    def __init__(
        self,
        dataset: Dataset,
        lengths: Measuring,
        options: StreamOptions,
        shape: StepShape,
        progress: Sequence[Progress] = (),
    ) -> None:
        ranges = stream_ranges(dataset, shape.by_source)
        progress = progress or [Progress(number) for number in range(len(ranges))]
        streams = [stream_at(rows, lengths, options, one) for rows, one in zip(ranges, progress, strict=True)]
        self._pack_streams = streams
        self._mix(dataset, shape, streams, progress)

    def _mix(self, dataset: Dataset, shape: StepShape, streams: Sequence[Stream], progress: Sequence[Progress]) -> None:
        self._shape, self._streams, self._names = shape, streams, [source.name for source in dataset.sources]
        self._numbers = [one.number for one in progress]
        self._weights = np.array(dataset.weights or ())
        self._weighs_rows = all(source.weighs_rows for source in dataset.sources)
        self._taken = np.array([one.packs for one in progress], dtype=np.int64)

    @property
    def epoch(self) -> int:
        return min(stream.position.epoch for stream in self._streams)

    @property
    def progress(self) -> tuple[Progress, ...]:
        return tuple(
            Progress(number, stream.position, int(taken), stream.packed_from, stream.remaining, stream.reading)
            for number, stream, taken in zip(self._numbers, self._streams, self._taken, strict=True)
        )

    def step(self, size: int | None = None) -> Step:
        """Returns the next step, of `size` packs if it is not to have the usual number."""
        shape, streams, source = dataclasses.replace(self._shape, packs=size or self._shape.packs), self._streams, ""
        if shape.by_source or len(streams) == 1:
            number = min(range(len(streams)), key=lambda n: (streams[n].position.epoch, self._taken[n]))
            packs = streams[number].take(shape.packs, shape.whole_epochs)
            self._taken[number] += shape.packs
            source = self._names[number] if len(streams) > 1 else ""
        else:
            packs = []
            for _ in range(shape.packs):  # The source that is furthest behind its share goes next.
                number = int(np.argmax(self._weights * (self._taken.sum() + 1) - self._taken))
                packs += streams[number].take(1)
                self._taken[number] += len(packs[-1]) if self._weighs_rows else 1
        entered = np.concatenate([np.empty(0, dtype=np.int64), *(rows for one in streams for rows in one.entered)])
        for stream in streams:
            stream.entered.clear()
        return Step(packs, entered, source, self.progress)

    def upcoming_rows(self) -> np.ndarray:
        return np.concatenate([stream.upcoming_rows() for stream in self._streams])

    def rows_in_reach(self) -> np.ndarray:
        return np.concatenate([stream.rows_in_reach() for stream in self._pack_streams])


def source_streams(dataset: Dataset, lengths: Measuring, options: StreamOptions, by_source: bool) -> list[PackStream]:
    ranges = stream_ranges(dataset, by_source)
    return [stream_at(rows, lengths, options, Progress(number)) for number, rows in enumerate(ranges)]


def stream_ranges(dataset: Dataset, by_source: bool) -> list[range]:
    return dataset.ranges if by_source or dataset.weights else [range(len(dataset))]


def stream_at(rows: range, lengths: Measuring, options: StreamOptions, progress: Progress) -> PackStream:
    seeded = options.of_stream(progress.number)
    return PackStream(rows, lengths, seeded, progress.position, progress.packed_from, progress.remaining)
