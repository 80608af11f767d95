"""Makes steps of a streamed set's packs."""

from collections.abc import Sequence

import numpy as np

from megamm.data.stream.mixture import Mixture, Progress, Step, StepShape
from megamm.data.stream.packs import StreamOptions
from megamm.data.streaming.lengths import StreamedLengths
from megamm.data.streaming.shard_stream import ShardStream, stream_sources


class StreamedMixture(Mixture):
    """Before each step, all that no stream can still take is forgotten, so memory does not grow with the rows."""

    def __init__(
        self,
        lengths: StreamedLengths,
        options: StreamOptions,
        shape: StepShape,
        progress: Sequence[Progress],
    ) -> None:
        dataset = lengths.fetcher.dataset
        groups = stream_sources(dataset, shape.by_source)
        progress = progress or [Progress(number) for number in range(len(groups))]
        self._lengths, self._has_moved_on = lengths, True
        self._shard_streams = [
            ShardStream(dataset, sources, lengths.fetcher, lengths, options, one)
            for sources, one in zip(groups, progress, strict=True)
        ]
        self._mix(dataset, shape, self._shard_streams, progress)

    def step(self, size: int | None = None) -> Step:
        if self._has_moved_on:
            rows, pieces = zip(*(stream.in_use() for stream in self._shard_streams), strict=True)
            self._lengths.keep_only(np.concatenate(rows))
            self._lengths.fetcher.keep_only(piece for held in pieces for piece in held)
        step = super().step(size)
        self._has_moved_on = len(step.entered) > 0
        return step
