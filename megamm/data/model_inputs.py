"""Adds to a micro-batch what the processor makes of each whole sample, for the model's own `forward`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from megamm.data.batch import Batch, Work
from megamm.data.batch_parts import BatchInputs, BatchPart
from megamm.data.encoding.encoder import EncodedSample, Encoder
from megamm.data.encoding.group import Group
from megamm.data.encoding.whole_sample import ModelInputs, WholeSampleEncoder
from megamm.data.sample import Sample
from megamm.data.sources.dataset import Dataset
from megamm.errors import BadSample


@dataclass(frozen=True)
class ProcessedSamples:
    inputs: tuple[ModelInputs, ...]  # for each of the batch's samples; none in an empty micro-batch


@dataclass(frozen=True)
class ProcessingPart(BatchPart):
    """Only the first stage gets them. Its workers read each row again, so that no pixels go from rank to rank."""

    datasets: Mapping[str, Dataset] | None = None
    encoder: WholeSampleEncoder | None = None
    reads_rows = True

    def opened(self, datasets: Mapping[str, Dataset], encoder: Encoder) -> Self:
        assert isinstance(encoder, WholeSampleEncoder)
        return replace(self, datasets=datasets, encoder=encoder)

    def work(self, group: Group, work: Work) -> Work:
        return work._replace(media_tokens=sum(sample.media_tokens for sample in group.sequences))

    def add(self, batch: Batch, inputs: BatchInputs) -> Batch:
        if inputs.layout.pp.rank:
            return batch
        assert self.datasets and self.encoder
        processed: list[ModelInputs] = []
        for row, group in zip(inputs.request.rows, inputs.groups, strict=True):
            try:
                if group.targets is not None:  # Only a document without media is split.
                    processed.append(self.encoder.text_inputs(group.sequences[0].input_ids))
                    continue
                samples = self.encoder.read(self.datasets[inputs.request.dataset], row)
                processed += [_inputs_of(self.encoder, *pair) for pair in zip(samples, group.sequences, strict=True)]
            except BadSample as error:
                inputs.refuse(row, error)
        return batch.with_part(ProcessedSamples(tuple(processed)))


def _inputs_of(encoder: WholeSampleEncoder, sample: Sample, measured: EncodedSample) -> ModelInputs:
    whole, inputs = encoder.process(sample)
    if not torch.equal(whole.input_ids[: len(measured)], measured.input_ids):
        raise BadSample("has other tokens than when it was measured. Start the run again.")

    def cut(value: Any) -> Any:
        has_tokens = isinstance(value, torch.Tensor) and value.shape[:2] == (1, len(whole))
        return value[:, : len(measured)] if has_tokens and not value.is_floating_point() else value

    return {name: cut(value) for name, value in inputs.items()}
