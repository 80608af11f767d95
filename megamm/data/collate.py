"""The two jobs of a data worker: measuring rows, and building this rank's `Batch` from rows."""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from megamm.data.batch import Batch, Further, MediaBatch, Work
from megamm.data.dataset import Dataset
from megamm.data.encode import EncodedSample, Encoder
from megamm.data.findings import Finding, Kind, Measure
from megamm.data.sample import KINDS
from megamm.errors import BadSample
from megamm.losses.normalization import token_weight
from megamm.parallel.layout import Layout
from megamm.parallel.media_spread import spread_media
from megamm.parallel.token_split import Span, TokenSplit, split_tokens

# Stands in for an empty micro-batch, which must still take part in every collective.
_FILLER = EncodedSample(torch.zeros(1, dtype=torch.long), torch.zeros(1, dtype=torch.bool))


@dataclass(frozen=True)
class Order:
    """What one micro-batch is to hold."""

    dataset: str
    rows: tuple[tuple[int, int], ...]  # (row, its measured length)
    kinds: tuple[str, ...] = ()  # of the media anywhere in its step
    source: str = ""
    epoch: int = 0  # as its step began; of a mixture, the sum over the sources


@dataclass(frozen=True)
class Collator:
    datasets: Mapping[str, Dataset]
    encoder: Encoder
    seq_length: int
    normalization: str
    dtype: torch.dtype
    truncate: bool = False
    cost: Callable[[Work], float] = operator.attrgetter("tokens")  # what ranks are balanced by
    mtp_depths: int = 0

    def measure(self, name: str, rows: Sequence[int]) -> tuple[list[Measure], list[Finding]]:
        measures, findings = [], []
        for row in rows:
            sample, found = self.encode(name, row)
            findings += found
            if sample is None:
                measures.append(Measure())
            else:
                kinds = sum({1 << KINDS.index(item.media.kind) for item in sample.media})
                measures.append(Measure(len(sample), self.cost(self._work(sample)), kinds))
        return measures, findings

    def encode(self, name: str, row: int) -> tuple[EncodedSample | None, list[Finding]]:
        """The sample as it is trained, or None if it cannot be."""
        try:
            sample = self.encoder.encode(self.datasets[name][row])
        except BadSample as error:
            return None, [self.finding(name, row, "bad", error)]
        findings = [self.finding(name, row, "notice", sample.notice)] if sample.notice else []
        if len(sample) <= self.seq_length:
            return sample, findings
        excess = f"has {len(sample)} tokens ({sample.media_tokens} for media), more than --seq-length {self.seq_length}"
        if self.truncate and (cut := sample.cut(self.seq_length)):
            return cut, [*findings, self.finding(name, row, "truncated", f"{excess}, and is cut to {len(cut)}.")]
        excess += ", and no supervised one among those that fit" * self.truncate
        remedy = "Raise --seq-length, lower --max-pixels, or shorten the row."
        return None, [self.finding(name, row, "long", f"{excess}. {remedy}")]

    def finding(self, name: str, row: int, kind: Kind, cause: object) -> Finding:
        return Finding(row, kind, self.datasets[name].where(row), str(cause))

    def collate(self, order: Order, layout: Layout) -> Batch | list[Finding]:
        """Either the batch, or every row that this rank found it cannot be built with."""
        real, failures = [], []
        for row, length in order.rows:
            sample, found = self.encode(order.dataset, row)
            if sample is None:
                failures.append(found[-1]._replace(kind="changed"))
            elif len(sample) != length:
                cause = f"has {len(sample)} tokens, and had {length} when it was measured. Start the run again."
                failures.append(self.finding(order.dataset, row, "changed", cause))
            else:
                real.append(sample)
        if failures:
            return failures
        batch = self.build(order, real, layout, failures)
        return failures or batch

    def build(self, order: Order, real: list[EncodedSample], layout: Layout, failures: list[Finding]) -> Batch:
        """Adds to `failures` the rows that it cannot be built with."""
        samples = real or [_FILLER]
        split = split_tokens([len(sample) for sample in samples], *layout.cp, layout.row_multiple)
        local = split.local
        marks, targets = zip(*(sample.predictions() for sample in samples), strict=True)
        predicting = local(marks).nonzero()[:, 0]
        weights = local([torch.full((len(sample),), self._weight(sample)) for sample in samples])
        kinds = self.encoder.family.modalities if layout.pp.rank == 0 else ()
        media = (self._media_batch(kind, order, real, split, layout, failures) for kind in kinds)
        return Batch(
            input_ids=local([sample.input_ids for sample in samples]),
            position_ids=local([self.encoder.positions(sample) for sample in samples]).unsqueeze(-2),
            split=split,
            media=tuple(batch for batch in media if batch is not None),
            predicting=predicting,
            targets=local(targets)[predicting],
            weights=weights[predicting],
            num_tokens=torch.tensor(len(predicting), dtype=torch.int),
            work=Work(*map(sum, zip(Work(), *map(self._work, real), strict=True))),
            sample_of=len(samples) - local([torch.full((len(x),), len(samples) - i) for i, x in enumerate(samples)]),
            ordinals=local([torch.cat(marks).cumsum(0) - 1])[predicting],
            two_way=tuple(_media_spans(samples)) if self.encoder.family.bidirectional_media else (),
            further=tuple(self._further(samples, split, depth + 1) for depth in range(self.mtp_depths)),
            source=order.source,
            rows=tuple(row for row, _ in order.rows),
        )

    def _further(self, samples: list[EncodedSample], split: TokenSplit, depth: int) -> Further:
        """Token t predicts token t + depth + 1, if that is in its sample."""
        reached = [F.pad(sample.supervised[depth + 1 :], (0, min(depth + 1, len(sample)))) for sample in samples]
        weights = [mask * token_weight(self.normalization, int(mask.sum())) for mask in reached]
        predicting = split.local(reached).nonzero()[:, 0]
        return Further(
            inputs=split.local([rows.roll(-depth) for rows in split.order.split(split.lengths)]),
            predicting=predicting,
            targets=split.local([sample.input_ids.roll(-depth - 1) for sample in samples])[predicting],
            weights=split.local(weights)[predicting],
            weight=float(torch.cat(weights).double().sum()),
        )

    def _media_batch(
        self,
        kind: str,
        order: Order,
        samples: Sequence[EncodedSample],
        split: TokenSplit,
        layout: Layout,
        failures: list[Finding],
    ) -> MediaBatch | None:
        starts = itertools.accumulate(split.lengths, initial=0)
        items = [
            (row, item, item.tokens + start)
            for (row, _), sample, start in zip(order.rows, samples, starts, strict=False)
            for item in sample.media
            if item.media.kind == kind
        ]
        # FSDP gathers a tower's weights as it runs, so every rank runs it. The first one always, for its gradients.
        in_step = layout.fsdp and (kind in order.kinds or kind == next(iter(self.encoder.family.modalities)))
        if not items and not in_step:
            return None
        tokens = [places for _, _, places in items]
        mine, route = spread_media([item.plan.patches for _, item, _ in items], tokens, split, layout)
        decoded = []
        for row, item, _ in (items[index] for index in mine):
            try:
                decoded.append(self.encoder.tower_inputs(item.media))
            except BadSample as error:
                failures.append(self.finding(order.dataset, row, "bad", error))
        if not decoded and in_step:
            decoded.append(self.encoder.tower_inputs(self.encoder.blank(kind)))

        dim = self.encoder.family.modalities[kind].concat_dim
        joined = {name: join_padded([one[name] for one in decoded], dim) for name in (decoded or [{}])[0]}
        inputs = {name: x.to(self.dtype) if x.is_floating_point() else x for name, x in joined.items()}
        places = split.order[torch.cat([torch.empty(0, dtype=torch.long), *tokens])]
        return MediaBatch(kind, inputs, route, places[places // split.width == layout.cp.rank] % split.width)

    def _weight(self, sample: EncodedSample) -> float:
        return token_weight(self.normalization, int(sample.supervised.sum()))

    def _work(self, sample: EncodedSample) -> Work:
        supervised = int(sample.supervised.sum())
        seen = [item for item in sample.media if item.media.kind != "audio"]
        heard = [item for item in sample.media if item.media.kind == "audio"]
        return Work(
            samples=1,
            tokens=len(sample),
            supervised_tokens=supervised,
            weight=supervised * self._weight(sample),
            attended=len(sample) * (len(sample) + 1) // 2,
            media_tokens=sample.media_tokens,
            patches=sum(item.plan.patches for item in seen),
            patches_attended=sum(item.plan.attended for item in seen),
            audio_tokens=sum(len(item.tokens) for item in heard),
            audio_rows=sum(item.plan.patches for item in heard),
            audio_attended=sum(item.plan.attended for item in heard),
            audio_stem=sum(item.plan.stem for item in heard),
        )


def _media_spans(samples: Sequence[EncodedSample]) -> Iterator[Span]:
    for number, sample in enumerate(samples):
        for item in sample.media:
            for run in item.tokens.tensor_split((item.tokens.diff() > 1).nonzero()[:, 0] + 1):
                yield Span(number, int(run[0]), int(run[-1]) + 1)


def join_padded(tensors: list[torch.Tensor], dim: int) -> torch.Tensor:
    """Padded as a processor pads a batch."""
    largest = [max(sizes) for sizes in zip(*(x.shape for x in tensors), strict=True)]

    def padded(x: torch.Tensor) -> torch.Tensor:
        missing = [0 if axis == dim else size - x.shape[axis] for axis, size in enumerate(largest)]
        return F.pad(x, [side for count in reversed(missing) for side in (0, count)]) if any(missing) else x

    return torch.cat(list(map(padded, tensors)), dim)
