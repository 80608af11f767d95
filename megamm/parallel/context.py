"""Context parallelism: the two ways for ranks that each hold part of the tokens to attend over all of them.

Tensors are [tokens, heads, head_dim]. `attend(query, key, value)` is causal attention within one sample,
with the queries as its last tokens.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F

from megamm.parallel.token_split import TokenSplit

from megatron.core.tensor_parallel.mappings import all_to_all, gather_from_sequence_parallel_region

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def attend_per_sample(
    attend: Attend, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, lengths: list[int]
) -> torch.Tensor:
    outputs = list(map(attend, query.split(lengths), key.split(lengths), value.split(lengths)))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def attend_with_all_gather(
    attend: Attend,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    split: TokenSplit,
    group: dist.ProcessGroup,
) -> torch.Tensor:
    """Every rank gets all keys and values, and keeps its own queries."""
    gathered = gather_from_sequence_parallel_region(torch.stack([key, value], 1), group=group)
    samples = gathered.index_select(0, split.order).split(split.lengths)  # each [length, 2, heads, dim]
    *queries, padding = query.split([span.stop - span.start for span in split.spans] + [split.padding])
    outputs = [
        attend(part, *samples[span.sample][: span.stop].unbind(1))
        for part, span in zip(queries, split.spans, strict=True)
    ]
    # Tying the padding to the gather keeps a rank that holds nothing else in the backward collective.
    outputs.append(padding * samples[0][0, 0, 0] * 0)
    return torch.cat(outputs)


def attend_with_all_to_all(
    attend: Attend,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    split: TokenSplit,
    group: dist.ProcessGroup,
) -> torch.Tensor:
    """Ranks trade a share of the tokens for a share of the heads, and back (Ulysses)."""
    ranks, (width, heads, dim) = group.size(), query.shape
    parts = [x.view(width, ranks, -1, dim) for x in _with_divisible_heads(query, key, value, ranks)]
    traded = all_to_all(group, torch.cat(parts, 2).transpose(0, 1)).flatten(0, 1)  # [ranks * width, ., dim]
    query, key, value = traded.index_select(0, split.order).split([part.shape[2] for part in parts], 1)
    output = attend_per_sample(attend, query, key, value, list(split.lengths))
    output = output.new_zeros(ranks * width, *output.shape[1:]).index_copy(0, split.order, output)
    output = all_to_all(group, output).view(ranks, width, -1, dim)
    return output.transpose(0, 1).flatten(1, 2)[:, :heads]


def _with_divisible_heads(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, ranks: int
) -> list[torch.Tensor]:
    """Repeats KV heads as little as it can, and adds zero heads only if that is not enough."""
    heads, kv_heads = query.shape[1], key.shape[1]
    per_kv = heads // kv_heads
    repeats = next((r for r in range(1, per_kv) if per_kv % r == 0 and kv_heads * r % ranks == 0), per_kv)
    tensors = [query, key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)]
    return [F.pad(x, (0, 0, 0, -heads % ranks)).contiguous() for x in tensors]
