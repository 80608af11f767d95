"""Ring attention: keys and values go round the context-parallel ranks, and no rank ever holds all of them.

Tensors are [tokens, heads, dim]. Every transfer starts before a part of the attention that does not need it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megamm.kernels.attention_tiles import Tiles, cut_into_tiles
from megamm.kernels.partial_attention import Merged, Part, attend_part, part_gradients
from megamm.kernels.scores import ScoreRule
from megamm.parallel.token_split import TokenSplit, held_tokens


class RingMask(NamedTuple):
    """Which keys this rank's queries see. Its own keys are in two halves, to have work for both ends of a pass."""

    own_late: list[Tiles]
    own_early: list[Tiles]
    visiting: list[list[Tiles]]  # the keys of the rank before this one, then of the rank before that, and so on

    @classmethod
    def of(cls, visible: torch.Tensor, split: TokenSplit, ranks: int, device: torch.device) -> "RingMask":
        """`visible` is [this rank's tokens, 2], on the host: where each one's keys start and stop among all tokens."""
        # A rank holds its tokens in order, so those that a query sees are one range of its rows.
        held = held_tokens(split.lengths, ranks)
        own, half = torch.searchsorted(held[split.rank], visible), split.width // 2
        others = (torch.searchsorted(held[split.rank - hops], visible) for hops in range(1, ranks))
        return cls(
            cut_into_tiles(own.clamp(min=half), device),
            cut_into_tiles(own.clamp(max=half), device),
            [cut_into_tiles(ranges, device) for ranges in others],
        )


def attend_in_ring(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: RingMask,
    rule: ScoreRule,
    group: dist.ProcessGroup,
) -> torch.Tensor:
    """Attends with this rank's queries over all ranks' keys. Every rank of the group must call it."""
    assert not rule.dropout, "the backward pass could not repeat the dropout"
    return _RingAttention.apply(query, torch.cat([key, value], 2), rule.sinks, mask, rule, group)


class _Hop:
    """A tensor on its way to the next rank, while that of the rank before is on its way here."""

    def __init__(self, sent: torch.Tensor, group: dist.ProcessGroup) -> None:
        rank, ranks = group.rank(), group.size()
        sending, receiving = [0] * ranks, [0] * ranks
        sending[(rank + 1) % ranks] = receiving[rank - 1] = len(sent)
        self._received = torch.empty_like(sent)
        # An all-to-all with one peer each way is a send and a receive that start together, on every backend.
        self._work = dist.all_to_all_single(self._received, sent, receiving, sending, group, async_op=True)

    def wait(self) -> torch.Tensor:
        assert self._work is not None
        self._work.wait()
        self._work = None  # It holds on to what was sent.
        return self._received


def _circulate(pairs: torch.Tensor, group: dist.ProcessGroup) -> Iterator[torch.Tensor]:
    """Yields this rank's keys and values and then each other rank's, always with the next ones already under way."""
    for _ in range(group.size() - 1):
        hop = _Hop(pairs, group)
        yield pairs
        pairs = hop.wait()
    yield pairs


def _part(tiles: Tiles, query: torch.Tensor, pairs: torch.Tensor, rule: ScoreRule) -> Part:
    seen, width = pairs[tiles.keys], query.shape[2]
    return Part(tiles, query[tiles.queries], seen[..., :width], seen[..., width:], rule.scale, rule.cap)


def _add(total: torch.Tensor, rows: slice | torch.Tensor, part: torch.Tensor) -> None:
    if isinstance(rows, slice):
        total[rows].add_(part)
    else:
        total.index_add_(0, rows, part.float())


class _RingAttention(torch.autograd.Function):
    """`pairs` are this rank's keys and values side by side. Sums over the ring's steps are in fp32."""

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        pairs: torch.Tensor,
        sinks: torch.Tensor | None,
        mask: RingMask,
        rule: ScoreRule,
        group: dist.ProcessGroup,
    ) -> torch.Tensor:
        tokens, heads, width = query.shape
        output = query.new_zeros(tokens, heads, pairs.shape[2] - width, dtype=torch.float32)
        log_sums = output.new_full((tokens, heads), -torch.inf)
        if sinks is not None:  # A sink is a part whose output is zero.
            log_sums.copy_(sinks)
        steps = [mask.own_late + mask.own_early, *mask.visiting]
        for visitor, calls in zip(_circulate(pairs, group), steps, strict=True):
            for tiles in calls:
                found, its_sums = attend_part(_part(tiles, query, visitor, rule))
                rows, so_far = tiles.queries, log_sums[tiles.queries]
                output[rows] = output[rows].lerp_(found.float(), (its_sums - so_far).sigmoid()[..., None])
                log_sums[rows] = so_far.logaddexp(its_sums)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, pairs, sinks, output, log_sums)
        ctx.mask, ctx.rule, ctx.group = mask, rule, group
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, pairs, sinks, output, log_sums = ctx.saved_tensors
        mask, width = ctx.mask, query.shape[2]
        to_query = query.new_zeros(query.shape, dtype=torch.float32)

        def attend_back(calls: list[Tiles], visitor: torch.Tensor, to_visitor: torch.Tensor) -> torch.Tensor:
            for tiles in calls:
                merged = Merged(*(x[tiles.queries] for x in (output, log_sums, gradient)))
                found = part_gradients(_part(tiles, query, visitor, ctx.rule), merged)
                _add(to_query, tiles.queries, found[0])
                _add(to_visitor[..., :width], tiles.keys, found[1])
                _add(to_visitor[..., width:], tiles.keys, found[2])
            return to_visitor

        visitors = _circulate(pairs, ctx.group)
        to_pairs = attend_back(mask.own_late, next(visitors), torch.zeros_like(pairs, dtype=torch.float32))
        # A visitor's gradient follows it one step behind, so its last hop brings it home.
        following: _Hop | None = None
        for calls in mask.visiting:
            to_visitor = attend_back(calls, next(visitors), torch.zeros_like(to_pairs))
            following = _Hop(to_visitor if following is None else following.wait().add_(to_visitor), ctx.group)
            del to_visitor
        assert following is not None
        attend_back(mask.own_early, pairs, to_pairs).add_(following.wait())

        to_sinks = None
        if sinks is not None:
            to_sinks = -((sinks - log_sums).exp() * (gradient.float() * output).sum(2)).sum(0).to(sinks.dtype)
        return to_query.to(query.dtype), to_pairs.to(pairs.dtype), to_sinks, None, None, None
