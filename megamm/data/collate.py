"""A worker's job of joining encoded rows into this rank's `Batch`."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch

from megamm.data.batch import Batch, MediaBatch, Work
from megamm.data.batch_parts import BatchInputs, BatchRequest
from megamm.data.encoding.encoder import EncodedSample
from megamm.data.encoding.rows import EncodedRow
from megamm.data.findings import Finding
from megamm.data.setup import DataSetup
from megamm.data.towers.media_assignment import Owners
from megamm.losses.normalization import MICRO_BATCH, token_weights, total_weight
from megamm.parallel.layout import Layout
from megamm.parallel.media_spread import route_to_tokens
from megamm.parallel.token_split import Span, TokenSplit, split_tokens


def collate(
    setup: DataSetup, request: BatchRequest, rows: Sequence[EncodedRow], owners: dict[int, Owners], layout: Layout
) -> Batch | list[Finding]:
    """Returns the batch, or every row that the objective's parts refuse. `owners` are those of each model's media."""
    refused, groups = [], [row.groups() for row in rows]

    def refuse(row: int, cause: object) -> None:
        refused.append(setup.finding(request.dataset, row, "bad", cause))

    def build(model: int) -> Batch:
        inputs = BatchInputs(request, [of_row[model] for of_row in groups], layout, refuse)
        return build_batch(setup, inputs, owners.get(model, {}), model)

    batch = dataclasses.replace(build(0), reference=build(1) if setup.reference else None)
    return refused or batch


def build_batch(setup: DataSetup, inputs: BatchInputs, owners: Owners, model: int = 0) -> Batch:
    samples, layout, encoder = inputs.samples, inputs.layout, setup.encoders[model]
    split = split_tokens([len(sample) for sample in samples], *layout.cp, layout.row_multiple)
    local = split.local
    marks, targets = zip(*(sample.predictions() for sample in samples), strict=True)
    predicting = local(marks).nonzero()[:, 0]
    positions = [encoder.positions(x) if x.position_ids is None else x.position_ids for x in samples]
    counts = [int(x.supervised.sum()) for x in samples]
    weights = [
        torch.full((len(x),), w) for x, w in zip(samples, token_weights(setup.normalization, counts), strict=True)
    ]
    work = Work(*map(sum, zip(Work(), *map(setup.work, inputs.groups), strict=True)))
    if setup.normalization == MICRO_BATCH:  # Its weight is not the sum of its rows' own.
        work = work._replace(weight=total_weight(MICRO_BATCH, counts))
    sample_of = len(samples) - local([torch.full((len(x),), len(samples) - i) for i, x in enumerate(samples)])
    row_of_sample = [number for number, group in enumerate(inputs.groups) for _ in group.sequences]
    batch = Batch(
        input_ids=local([sample.input_ids for sample in samples]),
        position_ids=local(positions).unsqueeze(-2),
        split=split,
        media=tuple(_media(kind, ranks, inputs, split) for kind, ranks in owners.items()),
        predicting=predicting,
        targets=local(targets)[predicting],
        weights=local(weights)[predicting],
        row_of=torch.tensor(row_of_sample, dtype=torch.long)[sample_of[predicting]],
        num_tokens=torch.tensor(len(predicting), dtype=torch.int),
        work=work,
        sample_of=sample_of,
        ordinals=local([torch.cat(marks).cumsum(0) - 1])[predicting],
        two_way=tuple(_media_spans(samples)) if encoder.family.bidirectional_media else (),
        source=inputs.request.source,
        rows=inputs.request.rows,
    )
    if model == 0:
        for part in setup.parts:
            batch = part.add(batch, inputs)
    return batch


def _media(kind: str, owners: list[int], inputs: BatchInputs, split: TokenSplit) -> MediaBatch:
    layout, width, orders = inputs.layout, split.width, iter(split.order.split(split.lengths))
    places = list[torch.Tensor]()  # of each item, [uses, features]: its tokens among all context-parallel ranks' rows
    for group in inputs.groups:
        held = [[order[x.tokens] for x in sample.media] for sample, order in zip(group.sequences, orders, strict=False)]
        for item, uses in zip(group.media, group.uses, strict=True):
            if item.media.kind == kind:
                whole = torch.stack([held[sequence][number] for sequence, number in uses])
                places += whole.split(list(item.parts), 1) if item.parts else [whole]
    rows = sum(x.shape[1] for x, owner in zip(places, owners, strict=True) if owner == layout.local_rank)
    tokens = torch.cat([torch.empty(0, dtype=torch.long), *(x.flatten() for x in places)])
    placeholders = tokens[tokens // width == layout.cp.rank] % width
    return MediaBatch(kind, rows, route_to_tokens(owners, places, width, layout), placeholders)


def _media_spans(samples: Sequence[EncodedSample]) -> Iterator[Span]:
    for number, sample in enumerate(samples):
        for item in sample.media:
            for run in item.tokens.tensor_split((item.tokens.diff() > 1).nonzero()[:, 0] + 1):
                yield Span(number, int(run[0]), int(run[-1]) + 1)
