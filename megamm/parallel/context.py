"""Context parallelism: ranks that each hold part of the tokens gather keys, or trade heads. `ring.py` has a third way.

Tensors are [tokens, heads, head_dim]. `attend(spans, lengths, query, key, value)` is attention within each sample: the
queries are those spans, and the keys and values are whole samples of those lengths.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F

from megamm.parallel.token_split import Span, TokenSplit

from megatron.core.tensor_parallel.mappings import all_to_all, gather_from_sequence_parallel_region

Attend = Callable[[Sequence[Span], Sequence[int], torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def attend_per_sample(
    attend: Attend, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, lengths: Sequence[int]
) -> torch.Tensor:
    return attend([Span(sample, 0, length) for sample, length in enumerate(lengths)], lengths, query, key, value)


def attend_with_all_gather(
    attend: Attend,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    split: TokenSplit,
    group: dist.ProcessGroup,
) -> torch.Tensor:
    """Gives every rank all keys and values, and attends with this rank's queries."""
    gathered = gather_from_sequence_parallel_region(torch.stack([key, value], 1), group=group)
    pairs = gathered.index_select(0, split.order)  # [T, 2, heads, dim]
    own, padding = query.split([split.width - split.padding, split.padding])
    outputs = [attend(split.spans, split.lengths, own, *pairs.unbind(1))] if split.spans else []
    # Tying the padding to the gather keeps a rank that holds nothing else in the backward collective.
    return torch.cat([*outputs, padding * pairs[0, 0, 0] * 0])


def attend_with_all_to_all(
    attend: Attend,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    split: TokenSplit,
    group: dist.ProcessGroup,
) -> torch.Tensor:
    """Trades a share of the tokens for a share of the heads, attends, and trades back (Ulysses)."""
    ranks, (width, heads, dim) = group.size(), query.shape
    parts = [x.view(width, ranks, -1, dim) for x in _with_divisible_heads(query, key, value, ranks)]
    traded = trade_for_heads(torch.cat(parts, 2).flatten(1, 2), split, group)
    query, key, value = traded.split([part.shape[2] for part in parts], 1)
    return trade_for_tokens(attend_per_sample(attend, query, key, value, split.lengths), split, group)[:, :heads]


def trade_for_heads(x: torch.Tensor, split: TokenSplit, group: dist.ProcessGroup) -> torch.Tensor:
    """Exchanges [S, heads, dim] for [T, heads / CP, dim], in the order of the samples."""
    traded = all_to_all(group, x.unflatten(1, (group.size(), -1)).transpose(0, 1))
    return traded.flatten(0, 1).index_select(0, split.order)


def trade_for_tokens(x: torch.Tensor, split: TokenSplit, group: dist.ProcessGroup) -> torch.Tensor:
    """Undoes `trade_for_heads`."""
    by_rank = x.new_zeros(group.size() * split.width, *x.shape[1:]).index_copy(0, split.order, x)
    return all_to_all(group, by_rank).unflatten(0, (group.size(), -1)).transpose(0, 1).flatten(1, 2)


def _with_divisible_heads(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, ranks: int
) -> list[torch.Tensor]:
    """Repeats KV heads as little as it can, and adds zero heads only if that is not enough."""
    heads, kv_heads = query.shape[1], key.shape[1]
    per_kv = heads // kv_heads
    repeats = next((r for r in range(1, per_kv) if per_kv % r == 0 and kv_heads * r % ranks == 0), per_kv)
    tensors = [query, key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)]
    return [F.pad(x, (0, 0, 0, -heads % ranks)).contiguous() for x in tensors]
