"""The decoder's attention. It owns the whole mask: samples of a pack never see each other."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from megamm.parallel import context
from megamm.parallel.token_split import TokenSplit

_NAME = "megamm_packed"
_QUERY_BLOCK = 512  # where a mask is needed, it has this many rows at most
_ACROSS_RANKS = {"a2a": context.attend_with_all_to_all, "all_gather": context.attend_with_all_gather}


@dataclass(frozen=True)
class Packing:
    """Travels through the stock decoder's `**kwargs` to every layer's attention."""

    split: TokenSplit
    cp_group: dist.ProcessGroup | None = None
    cp_comm_type: str = "all_gather"
    recompute: bool = False
    masks: dict[tuple[int, int, int | None], torch.Tensor] = field(default_factory=dict)  # shared by layers


def use_packed_attention(decoder: Any) -> None:
    """No mask function is registered under this name, so Hugging Face builds no mask."""
    AttentionInterface.register(_NAME, _packed_attention)
    decoder.config._attn_implementation = _NAME


def _packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, S, head_dim]
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    packing: Packing,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    attend = functools.partial(_attend, packing.masks, sliding_window, scale=scaling, dropout_p=dropout)
    split, group = packing.split, packing.cp_group
    if group is None or group.size() == 1:
        lengths = [*split.lengths, split.padding] if split.padding else list(split.lengths)
        run = functools.partial(context.attend_per_sample, attend, lengths=lengths)
    else:
        run = functools.partial(_ACROSS_RANKS[packing.cp_comm_type], attend, split=split, group=group)
    inputs = [x.squeeze(0).transpose(0, 1) for x in (query, key, value)]
    output = checkpoint(run, *inputs, use_reentrant=False) if packing.recompute else run(*inputs)
    return output[None], None  # [1, S, heads, head_dim]


def _attend(
    masks: dict[Any, torch.Tensor],
    window: int | None,
    query: torch.Tensor,  # [queries, heads, head_dim]: the last tokens of those that `key` covers
    key: torch.Tensor,
    value: torch.Tensor,
    **options: Any,
) -> torch.Tensor:
    queries, keys = len(query), len(key)
    if window is None or window >= keys:
        if queries == keys:
            return _sdpa(query, key, value, is_causal=True, **options)
        if query.is_cuda:  # CUDA's kernels take this alignment without a mask
            return _sdpa(query, key, value, attn_mask=causal_lower_right(queries, keys), **options)
    outputs, stop = [], keys - queries
    for block in query.split(_QUERY_BLOCK):
        start, stop = max(0, stop + 1 - (window or keys)), stop + len(block)
        shape = (len(block), stop - start, window)
        if shape not in masks:
            masks[shape] = _band_mask(*shape, like=query)
        outputs.append(_sdpa(block, key[start:stop], value[start:stop], attn_mask=masks[shape], **options))
    return torch.cat(outputs)


def _band_mask(queries: int, keys: int, window: int | None, like: torch.Tensor) -> torch.Tensor:
    places = torch.arange(keys, device=like.device)
    distance = places[keys - queries :, None] - places
    hidden = (distance < 0) | (distance >= (window or keys))
    return like.new_zeros(queries, keys).masked_fill_(hidden, -torch.inf)


def _sdpa(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor:
    per_kv = query.shape[1] // key.shape[1]
    # On CUDA only the flash kernel groups heads itself; the fallback would build the whole score matrix.
    if query.is_cuda and (query.dtype == torch.float32 or "attn_mask" in options):
        key, value, per_kv = key.repeat_interleave(per_kv, 1), value.repeat_interleave(per_kv, 1), 1
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    output = F.scaled_dot_product_attention(query, key, value, enable_gqa=per_kv > 1, **options)
    return output.squeeze(0).transpose(0, 1)
