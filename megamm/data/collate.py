"""The two jobs of a data worker: measuring rows, and building this rank's `Batch` from rows."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from megamm.data.batch import Batch, MediaBatch, Work
from megamm.data.dataset import Dataset
from megamm.data.encode import EncodedSample, Encoder
from megamm.errors import BadSample
from megamm.losses.normalization import token_weight
from megamm.parallel.layout import Layout
from megamm.parallel.media_spread import spread_media
from megamm.parallel.token_split import TokenSplit, split_tokens

# Stands in for an empty micro-batch, which must still take part in every collective.
_FILLER = EncodedSample(torch.zeros(1, dtype=torch.long), torch.zeros(1, dtype=torch.bool))


@dataclass(frozen=True)
class Collator:
    datasets: Mapping[str, Dataset]
    encoder: Encoder
    seq_length: int
    normalization: str
    dtype: torch.dtype

    def measure(self, name: str, rows: Sequence[int]) -> list[int]:
        return [len(self._encode(self.datasets[name], row)) for row in rows]

    def collate(self, name: str, rows: Sequence[int], layout: Layout) -> Batch:
        dataset = self.datasets[name]
        real = [self._encode(dataset, row) for row in rows]
        samples = real or [_FILLER]
        multiple = layout.tp.size if layout.sequence_parallel else 1
        split = split_tokens([len(sample) for sample in samples], *layout.cp, multiple)
        held = split.order // split.width == layout.cp.rank

        def local(per_sample: list[torch.Tensor]) -> torch.Tensor:  # [..., T] -> [..., S]
            whole = torch.cat(per_sample, -1)
            padded = whole.new_zeros(*whole.shape[:-1], split.width)
            return padded.index_copy(-1, split.order[held] % split.width, whole[..., held])

        # Rolling within each sample: its last token would predict its first, which is never supervised.
        predicting = local([sample.supervised.roll(-1) for sample in samples]).nonzero()[:, 0]
        targets = local([sample.input_ids.roll(-1) for sample in samples])
        weights = local([torch.full((len(sample),), self._weight(sample)) for sample in samples])
        kinds = self.encoder.family.modalities if layout.pp.rank == 0 else ()
        media = (self._media_batch(kind, dataset, rows, real, split, layout) for kind in kinds)
        return Batch(
            input_ids=local([sample.input_ids for sample in samples]),
            position_ids=local([self.encoder.positions(sample) for sample in samples]).unsqueeze(-2),
            split=split,
            media=tuple(batch for batch in media if batch is not None),
            predicting=predicting,
            targets=targets[predicting],
            weights=weights[predicting],
            num_tokens=torch.tensor(len(predicting), dtype=torch.int),
            work=Work(*map(sum, zip(Work(), *map(self._work, real), strict=True))),
        )

    def _encode(self, dataset: Dataset, row: int) -> EncodedSample:
        with _naming(dataset, row):
            sample = self.encoder.encode(dataset[row])
            if len(sample) > self.seq_length:
                media_tokens = sum(len(item.tokens) for item in sample.media)
                raise BadSample(
                    f"has {len(sample)} tokens ({media_tokens} for media), more than --seq-length "
                    f"{self.seq_length}. Raise --seq-length, lower --max-pixels, or shorten the row."
                )
            return sample

    def _media_batch(
        self,
        kind: str,
        dataset: Dataset,
        rows: Sequence[int],
        samples: Sequence[EncodedSample],
        split: TokenSplit,
        layout: Layout,
    ) -> MediaBatch | None:
        starts = itertools.accumulate(split.lengths, initial=0)
        items = [
            (row, item, item.tokens + start)
            for row, sample, start in zip(rows, samples, starts, strict=False)
            for item in sample.media
            if item.media.kind == kind
        ]
        if not items and not layout.fsdp:
            return None
        tokens = [places for _, _, places in items]
        mine, route = spread_media([item.plan.patches for _, item, _ in items], tokens, split, layout)
        decoded = []
        for row, item, _ in (items[index] for index in mine):
            with _naming(dataset, row):
                decoded.append(self.encoder.tower_inputs(item.media))
        if not decoded and layout.fsdp:  # FSDP gathers the tower's weights as it runs, so every rank runs it.
            decoded.append(self.encoder.tower_inputs(self.encoder.blank(kind)))

        dim = self.encoder.family.modalities[kind].concat_dim
        joined = {name: torch.cat([one[name] for one in decoded], dim) for name in (decoded or [{}])[0]}
        inputs = {name: x.to(self.dtype) if x.is_floating_point() else x for name, x in joined.items()}
        places = split.order[torch.cat([torch.empty(0, dtype=torch.long), *tokens])]
        return MediaBatch(kind, inputs, route, places[places // split.width == layout.cp.rank] % split.width)

    def _weight(self, sample: EncodedSample) -> float:
        return token_weight(self.normalization, int(sample.supervised.sum()))

    def _work(self, sample: EncodedSample) -> Work:
        supervised = int(sample.supervised.sum())
        return Work(
            samples=1,
            tokens=len(sample),
            supervised_tokens=supervised,
            weight=supervised * self._weight(sample),
            attended=len(sample) * (len(sample) + 1) // 2,
            media_tokens=sum(len(item.tokens) for item in sample.media),
            patches=sum(item.plan.patches for item in sample.media),
            patches_attended=sum(item.plan.attended for item in sample.media),
        )


@contextlib.contextmanager
def _naming(dataset: Dataset, row: int) -> Iterator[None]:
    try:
        yield
    except BadSample as error:
        raise BadSample(f"{dataset.where(row)}: {error}") from None
