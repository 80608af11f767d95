"""Gives a micro-batch the blocks that a draft learns from: an anchor token each, and the tokens that follow it."""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F

from megamm.data.batch import Batch, Work
from megamm.data.batch_parts import BatchInputs, BatchPart
from megamm.data.encoding.encoder import EncodedSample
from megamm.data.encoding.group import Group


@dataclass(frozen=True)
class Blocks:
    """A draft's A blocks of B slots, of which this rank runs n. N of its slots predict a supervised token."""

    places: torch.Tensor  # [A]: the anchors among the T tokens of all ranks, in order
    reach: torch.Tensor  # [A]: how many tokens of its reply follow each, up to B
    own: torch.Tensor  # [n] indexes into A
    tokens: torch.Tensor  # [n]: the anchors' ids
    positions: torch.Tensor  # [n]: the anchors' places in their samples
    by_sample: tuple[list[int], ...]  # the same, for the host
    context_positions: torch.Tensor  # [T]
    predicting: torch.Tensor  # [N] indexes into n * B
    targets: torch.Tensor  # [N]
    ordinals: torch.Tensor  # [N]: which of all ranks' supervised tokens each target is


@dataclass(frozen=True, kw_only=True)
class DraftBatch(Batch):
    """A batch with blocks. Its `weights` are those of the slots that predict a token."""

    blocks: Blocks


@dataclass(frozen=True)
class AddBlocks(BatchPart):
    block_size: int
    anchors: int  # at most, in a sample
    decay: float
    seed: int
    windows: tuple[int | None, ...] = (None,)  # of the draft's layers

    def add(self, batch: Batch, inputs: BatchInputs) -> DraftBatch:
        samples, layout, size = inputs.samples, inputs.layout, self.block_size
        lengths = batch.split.lengths
        starts = torch.tensor([*itertools.accumulate(lengths, initial=0)])
        tokens = torch.cat([sample.input_ids for sample in samples])
        supervised = torch.cat([sample.supervised for sample in samples])
        drawn = [
            self._draw(sample, row, inputs.request.epoch) + start
            for row, sample, start in zip(batch.rows, samples, starts, strict=False)
        ]
        places = torch.cat([torch.empty(0, dtype=torch.long), *drawn])
        # Every context-parallel rank needs a block, to join the others' collectives. The last token's predicts nothing.
        places = F.pad(places, (0, max(0, layout.cp.size - len(places))), value=len(tokens) - 1)
        sample_of = torch.searchsorted(starts, places, right=True) - 1

        steps = torch.arange(size + 1)  # the slots, and the token that the target adds to a block that is all right
        ahead = places[:, None] + steps
        inside, ahead = ahead < starts[sample_of + 1, None], ahead.clamp(max=len(tokens) - 1)
        follows = supervised[ahead] & inside & (steps > 0)
        scored, ahead = follows[:, :size], ahead[:, :size]  # [A, B]
        weights = scored * torch.exp(-(steps[:size] - 1).clamp(min=0) / self.decay)

        own = torch.arange(layout.cp.rank, len(places), layout.cp.size)  # in turn, as late blocks see more keys
        predicting = scored[own].flatten().nonzero()[:, 0]
        positions, predicted = (places - starts[sample_of])[own], ahead[own].flatten()[predicting]
        blocks = Blocks(
            places=places,
            reach=follows[:, 1:].cumprod(1).sum(1),
            own=own,
            tokens=tokens[places[own]],
            positions=positions,
            by_sample=tuple(positions[sample_of[own] == sample].tolist() for sample in range(len(lengths))),
            context_positions=torch.cat([torch.arange(length) for length in lengths]),
            predicting=predicting,
            targets=tokens[predicted],
            ordinals=(supervised.cumsum(0) - 1)[predicted],
        )
        batch = dataclasses.replace(
            batch,
            weights=weights[own].flatten()[predicting],
            row_of=sample_of[own][predicting // size],
            work=batch.work._replace(weight=float(weights.double().sum())),
        )
        return DraftBatch(**vars(batch), blocks=blocks)

    def work(self, group: Group, work: Work) -> Work:
        places = self._candidates(group.sequences[0])
        slots = min(self.anchors, len(places)) * self.block_size
        seen = sum(int((places.clamp(max=window) if window else places).sum()) for window in self.windows)
        keys = seen / len(self.windows) / max(len(places), 1) + self.block_size  # of an average slot and layer
        return work._replace(slots=slots, slots_attended=slots * keys)

    def scaled(self, share: float) -> Self:
        return dataclasses.replace(self, anchors=math.ceil(self.anchors * share))

    def _draw(self, sample: EncodedSample, row: int, epoch: int) -> torch.Tensor:
        """Draws a sample's anchors. Neither the layout nor the other samples of the pack change them."""
        places = self._candidates(sample)
        chosen = np.random.default_rng([self.seed, epoch, row]).permutation(len(places))[: self.anchors]
        return places[torch.from_numpy(np.sort(chosen))]

    def _candidates(self, sample: EncodedSample) -> torch.Tensor:
        """Returns the supervised tokens, less those whose blocks would have nothing to predict."""
        places = sample.supervised.nonzero()[:, 0]
        return places[:-1][places.diff() < self.block_size]
