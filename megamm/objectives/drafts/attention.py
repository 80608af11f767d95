"""What a slot sees: its sample's context before the anchor, and its own block, as far as its layer's mask allows."""

import itertools
from collections.abc import Sequence

import torch
from torch.utils.checkpoint import checkpoint

from megamm.kernels.attention import sdpa
from megamm.kernels.flex import RangeMask, attend_ranges, takes_ranges
from megamm.objectives.drafts.blocks import Blocks
from megamm.objectives.drafts.spec import DraftSpec, LayerMask

_QUERIES_AT_ONCE = 512  # A mask has this many rows, and the columns of one sample.


class PackedContext:
    """The `Attend` of training, for one micro-batch. Layers that see alike share one mask."""

    def __init__(self, spec: DraftSpec, blocks: Blocks, lengths: Sequence[int]) -> None:
        self._masks, self._size, self._blocks, self._lengths = spec.layer_masks, spec.block_size, blocks, lengths
        self._ranges: dict[LayerMask, RangeMask] = {}

    def __call__(self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        mask = self._masks[layer]
        if not takes_ranges(query.shape[-1], dropout=0.0):
            return _attend_in_groups(mask, self._blocks, self._lengths, query, key, value)
        if mask not in self._ranges:
            ranges = _visible_keys(mask, self._blocks, self._lengths, self._size)
            self._ranges[mask] = RangeMask.of(ranges, len(key), query.device)
        return attend_ranges(query, key, value, self._ranges[mask])


def _visible_keys(mask: LayerMask, blocks: Blocks, lengths: Sequence[int], size: int) -> torch.Tensor:
    """Returns [slots, 2, 2], on the host: where each slot's context and its block start and stop among the keys."""
    *firsts, tokens = itertools.accumulate(lengths, initial=0)
    contexts = [
        (first, first + anchor) for first, anchors in zip(firsts, blocks.by_sample, strict=True) for anchor in anchors
    ]
    first, anchor = torch.tensor(contexts).T[..., None]  # [n, 1] each
    own = tokens + size * torch.arange(len(contexts))[:, None]
    slot, window = torch.arange(size), mask.window or tokens + size
    earliest = slot - window + 1  # counted from the anchor
    stop = (slot + (1 if mask.causal else window)).clamp(max=size)
    bounds = (anchor + earliest).clamp(first, anchor), anchor, own + earliest.clamp(min=0), own + stop
    return torch.stack(torch.broadcast_tensors(*bounds), -1).view(-1, 2, 2)


def _allowed(mask: LayerMask, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Returns [Q, K] for those positions."""
    ahead = keys - queries[:, None]
    allowed = ahead <= 0 if mask.causal else torch.ones_like(ahead, dtype=torch.bool)
    return allowed & (ahead.abs() < mask.window) if mask.window else allowed


def _attend_in_groups(
    mask: LayerMask, blocks: Blocks, lengths: Sequence[int], query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    """Runs SDPA on groups of blocks. Each group is recomputed, so neither its mask nor its keys are kept."""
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
        checkpoint(_attend_group, mask, at, asking, pairs[sample][: anchors[-1]], own, use_reentrant=False)
        for (sample, anchors), at, asking, own in parts
    ]
    return torch.cat(outputs)


def _attend_group(
    mask: LayerMask, anchors: torch.Tensor, query: torch.Tensor, context: torch.Tensor, own: torch.Tensor
) -> torch.Tensor:
    size = len(query) // len(anchors)
    slots, places = (torch.arange(len(x), device=query.device) for x in (query, context))
    block = slots // size
    seen = torch.cat([places < anchors[block, None], block == block[:, None]], 1)
    if mask != LayerMask():
        positions = anchors[block] + slots % size
        seen &= _allowed(mask, positions, torch.cat([places, positions]))
    return sdpa(query, *torch.cat([context, own]).unbind(1), attn_mask=seen)


class CachedContext:
    """The `Attend` of decoding, one block at a time. A call brings only the context that is new."""

    def __init__(self, spec: DraftSpec) -> None:
        self._masks = spec.layer_masks
        self._kept: dict[int, torch.Tensor] = {}

    def __call__(self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        pairs = torch.stack([key, value], 1)
        pairs = torch.cat([self._kept[layer], pairs]) if layer in self._kept else pairs
        mask, context = self._masks[layer], pairs[: -len(query)]
        self._kept[layer] = context[-mask.window :] if mask.window else context
        if mask == LayerMask():
            return sdpa(query, *pairs.unbind(1))
        places = torch.arange(len(pairs), device=query.device)
        return sdpa(query, *pairs.unbind(1), attn_mask=_allowed(mask, places[len(context) :], places))
