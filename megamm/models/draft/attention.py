"""What a slot sees: its sample's context before the anchor, and its own block."""

import itertools
from collections.abc import Sequence

import torch
from torch.utils.checkpoint import checkpoint

from megamm.data.batch import Blocks
from megamm.kernels.attention import sdpa

_QUERIES_AT_ONCE = 512  # A mask has this many rows, and the columns of one sample.


def attend_in_pack(
    blocks: Blocks, lengths: Sequence[int], layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    """The `Attend` of training. Each group of blocks is recomputed, so neither its mask nor its keys are kept."""
    size = len(query) // len(blocks.positions)
    groups = [
        (sample, anchors)
        for sample, held in enumerate(blocks.by_sample)
        for anchors in itertools.batched(held, max(1, _QUERIES_AT_ONCE // size))
    ]
    counts = [len(anchors) for _, anchors in groups]
    slots = [count * size for count in counts]
    pairs = torch.stack([key, value], 1).split([*lengths, *slots])  # each sample's context, then each group's own
    parts = zip(groups, blocks.positions.split(counts), query.split(slots), pairs[len(lengths) :], strict=True)
    outputs = [
        checkpoint(_attend_group, at, asking, pairs[sample][: anchors[-1]], own, use_reentrant=False)
        for (sample, anchors), at, asking, own in parts
    ]
    return torch.cat(outputs)


def _attend_group(anchors: torch.Tensor, query: torch.Tensor, context: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    block = torch.arange(len(query), device=query.device) // (len(query) // len(anchors))
    before = torch.arange(len(context), device=query.device) < anchors[block, None]
    seen = torch.cat([before, block == block[:, None]], 1)
    return sdpa(query, *torch.cat([context, own]).unbind(1), attn_mask=seen)


class CachedContext:
    """The `Attend` of decoding, one block at a time. A call brings only the context that is new."""

    def __init__(self) -> None:
        self._kept: dict[int, torch.Tensor] = {}

    def __call__(self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        pairs = torch.stack([key, value], 1)
        pairs = torch.cat([self._kept[layer], pairs]) if layer in self._kept else pairs
        self._kept[layer] = pairs[: -len(query)]
        return sdpa(query, *pairs.unbind(1))
