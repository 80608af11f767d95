"""Gives a micro-batch the targets of each depth of multi-token prediction."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from megamm.data.batch import Batch, Term
from megamm.data.batch_parts import BatchInputs, BatchPart
from megamm.losses.normalization import token_weights


@dataclass(frozen=True)
class MtpTargets:
    """At depth d, token t predicts token t + d + 1, if that is in its sample. The fields mean what a batch's do."""

    depth: int
    inputs: torch.Tensor  # [S]: token t + d, as a row of all context-parallel ranks' tokens
    predicting: torch.Tensor
    targets: torch.Tensor


def term_name(depth: int) -> str:
    return f"mtp_loss_{depth}"


@dataclass(frozen=True)
class AddMtpTargets(BatchPart):
    depth: int  # from 1
    normalization: str

    def add(self, batch: Batch, inputs: BatchInputs) -> Batch:
        samples, split, ahead = inputs.samples, batch.split, self.depth + 1
        reached = [F.pad(sample.supervised[ahead:], (0, min(ahead, len(sample)))) for sample in samples]
        by_sample = token_weights(self.normalization, [int(mask.sum()) for mask in reached])
        weights = [mask * weight for mask, weight in zip(reached, by_sample, strict=True)]
        predicting = split.local(reached).nonzero()[:, 0]
        targets = MtpTargets(
            depth=self.depth,
            inputs=split.local([rows.roll(-self.depth) for rows in split.order.split(split.lengths)]),
            predicting=predicting,
            targets=split.local([sample.input_ids.roll(-ahead) for sample in samples])[predicting],
        )
        term = Term(split.local(weights)[predicting], float(torch.cat(weights).double().sum()))
        return batch.with_part(targets, **{term_name(self.depth): term})
