"""Which tokens of a packed micro-batch each context-parallel rank holds."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch


class Span(NamedTuple):
    """Tokens `start` to `stop` of one sample."""

    sample: int
    start: int
    stop: int


@dataclass(frozen=True)
class TokenSplit:
    """T tokens over C ranks. Each rank holds `width` rows: its spans in order, then padding."""

    lengths: tuple[int, ...]  # of the samples; their sum is T
    width: int
    rank: int
    spans: tuple[Span, ...]  # this rank's
    order: torch.Tensor  # [T]: token t is row `order[t] % width` of rank `order[t] // width`

    @property
    def padding(self) -> int:
        return self.width - sum(span.stop - span.start for span in self.spans)

    def local(self, per_sample: Sequence[torch.Tensor]) -> torch.Tensor:
        """Returns this rank's [..., width] of [..., T], with zeros for padding."""
        whole, starts = torch.cat(list(per_sample), -1), [*itertools.accumulate(self.lengths, initial=0)]
        held = [whole.narrow(-1, starts[span.sample] + span.start, span.stop - span.start) for span in self.spans]
        return torch.cat([*held, whole.new_zeros(*whole.shape[:-1], self.padding)], -1)


def split_tokens(lengths: Sequence[int], rank: int, ranks: int, multiple: int = 1) -> TokenSplit:
    """Splits the samples over the ranks. `width` is a multiple of `multiple`, as sequence parallelism needs."""
    spans = _zigzag(lengths, ranks) if ranks > 1 else [[Span(i, 0, n) for i, n in enumerate(lengths)]]
    most = max(sum(span.stop - span.start for span in held) for held in spans)
    width = -(-most // multiple) * multiple
    rows: dict[Span, torch.Tensor] = {}
    for holder, held in enumerate(spans):
        row = holder * width
        for span in held:
            rows[span] = torch.arange(row, row + span.stop - span.start)
            row += span.stop - span.start
    order = torch.cat([rows[span] for span in sorted(rows)])
    return TokenSplit(tuple(lengths), width, rank, tuple(spans[rank]), order)


def held_tokens(lengths: Sequence[int], ranks: int) -> list[torch.Tensor]:
    """Returns each rank's tokens, by their places among all T."""
    starts, none = [*itertools.accumulate(lengths, initial=0)], torch.arange(0)
    return [
        torch.cat([none, *(starts[span.sample] + torch.arange(span.start, span.stop) for span in held)])
        for held in _zigzag(lengths, ranks)
    ]


def _zigzag(lengths: Sequence[int], ranks: int) -> list[list[Span]]:
    """Cuts each sample into 2C chunks and gives rank r the r-th from either end.

    Late tokens attend to more keys, so this evens out causal attention however the pack is made up.
    """
    holders = [*range(ranks), *reversed(range(ranks))]
    spans: list[list[Span]] = [[] for _ in range(ranks)]
    next_rank = 0  # Left-over tokens go round the ranks, so no rank collects them.
    for sample, length in enumerate(lengths):
        sizes = [length // len(holders)] * len(holders)
        for extra in range(length % len(holders)):
            sizes[next_rank if extra < ranks else -1 - next_rank] += 1
            next_rank = (next_rank + 1) % ranks
        start = 0
        for holder, size in zip(holders, sizes, strict=True):
            if size:
                spans[holder].append(Span(sample, start, start + size))
            start += size
    return spans
