"""Gives a micro-batch of the training set its teacher's stored log-probabilities, or marks the student's own tokens."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import torch

from megamm.data.batch import Batch
from megamm.data.batch_parts import BatchInputs, BatchPart
from megamm.data.encoding.encoder import Encoder
from megamm.data.sources.dataset import Dataset
from megamm.errors import BadSample, TeacherMismatch, UserError
from megamm.losses.top_k import TopK
from megamm.objectives.distillation.stored import TeacherLogits


@dataclass(frozen=True)
class StoredTopK:
    top: TopK  # [N]
    shared: int  # the ids that teacher and student both have


@dataclass(frozen=True)
class AddStoredTopK(BatchPart):
    open_logits: Callable[[Dataset, Encoder], TeacherLogits]
    source: tuple[Dataset, TeacherLogits] | None = None  # once it is open

    def opened(self, datasets: Mapping[str, Dataset], encoder: Encoder) -> Self:
        if "train" not in datasets:  # under --skip-train
            return self
        return dataclasses.replace(self, source=(datasets["train"], self.open_logits(datasets["train"], encoder)))

    def check_files(self, rank: int, ranks: int) -> None:
        if self.source is not None:
            self.source[1].check_rows(rank, ranks)

    def add(self, batch: Batch, inputs: BatchInputs) -> Batch:
        on_last_stage = inputs.layout.pp.rank == inputs.layout.pp.size - 1
        if self.source is None or inputs.request.dataset != "train" or not on_last_stage:
            return batch
        (dataset, logits), found = self.source, []
        for row, sample in zip(batch.rows, inputs.samples, strict=False):
            try:
                found.append(logits.lookup(dataset[row], sample.input_ids[sample.supervised], row))
            except BadSample as error:
                inputs.refuse(row, error)
            except TeacherMismatch as error:
                raise UserError(f"{dataset.where(row)}: {error}") from None
        if len(found) < len(batch.rows):
            return batch
        return batch.with_part(StoredTopK(TopK.join(found)[batch.ordinals], logits.shared))


@dataclass(frozen=True)
class Labelled:
    """A batch has it where the student has written some of the replies."""

    tokens: torch.Tensor  # [N] bool: the supervised tokens that are the data's own


class MarkLabelled(BatchPart):
    reads_rows = True  # A streamed set must keep each row at hand, for its question.

    def add(self, batch: Batch, inputs: BatchInputs) -> Batch:
        are_labelled = [not group.is_generated for group in inputs.groups]
        return batch if all(are_labelled) else batch.with_part(Labelled(torch.tensor(are_labelled)[batch.row_of]))
