"""How an objective adds its part to each micro-batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from megamm.data.batch import Batch, Work
from megamm.data.encoding.encoder import EncodedSample, Encoder
from megamm.data.encoding.group import Group
from megamm.data.sources.dataset import Dataset
from megamm.parallel.layout import Layout

# Stands in for an empty micro-batch, which must still take part in every collective.
_FILLER = EncodedSample(torch.zeros(1, dtype=torch.long), torch.zeros(1, dtype=torch.bool))


@dataclass(frozen=True)
class BatchRequest:
    """What one micro-batch is to hold."""

    dataset: str
    rows: tuple[int, ...]
    source: str = ""
    epoch: int = 0  # as its step began; of a mixture, the sum over the sources


class BatchInputs(NamedTuple):
    """What a micro-batch is built from."""

    request: BatchRequest
    groups: Sequence[Group]  # one for each of the request's rows. Their media has no content.
    layout: Layout
    refuse: Callable[[int, object], None]  # Reports a row and why it is bad. The batch is then built again without it.

    @property
    def samples(self) -> list[EncodedSample]:
        """Returns all sequences in order. There is always one."""
        return [sample for group in self.groups for sample in group.sequences] or [_FILLER]


class BatchPart:
    """A part is added in the data workers of every rank."""

    reads_rows = False  # whether `add` reads its rows from their set again, on the first stage

    def add(self, batch: Batch, inputs: BatchInputs) -> Batch:
        raise NotImplementedError

    def work(self, group: Group, work: Work) -> Work:
        """Returns the work of a row, with what this part changes in it."""
        return work

    def opened(self, datasets: Mapping[str, Dataset], encoder: Encoder) -> Self:
        """Returns the part with any files open that it reads. `plan` and `inspect` use it unopened."""
        return self

    def check_files(self, rank: int, ranks: int) -> None:
        """Raises a `UserError` if this rank's share of those files does not fit the data."""

    def scaled(self, share: float) -> Self:
        """Returns the part for sequences of that share of the length, on which `plan` measures memory."""
        return self
