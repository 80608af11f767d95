"""Gives the towers the run's kernels. Their stock code stays."""

import copy
import functools
import inspect
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface

from megamm.kernels.attention import Sequences, attend_many, sdpa, takes_many
from megamm.kernels.choice import active
from megamm.kernels.linear import linear
from megamm.kernels.upload import upload
from megamm.models.layers.kernels import adapt_whole

_NAME = "megamm_flash"  # With "flash" in it, a tower passes all its items in one call, and does not read their lengths.
_ON_CPU = "megamm_cpu"
_COPIES = WeakIdKeyDictionary()  # of the items' starts, which all blocks of a tower's call share


def adapt_tower(tower: nn.Module) -> None:
    AttentionInterface.register(_NAME, _attend_within_items)
    AttentionInterface.register(_ON_CPU, _attend_within_tiles)
    module: Any
    for module in tower.modules():
        if joins_items(module):
            module.config._attn_implementation = _NAME
        elif active().cpu_attention and _calls_stock_sdpa(module):
            module.config = copy.copy(module.config)  # The code that makes masks goes on seeing "sdpa".
            module.config._attn_implementation = _ON_CPU
        elif type(module) is nn.Conv3d and module.groups == 1 and not any(module.padding):
            module.forward = functools.partial(_embed_patches, module, module.forward)  # type: ignore[method-assign]
    adapt_whole(tower)


def joins_items(module: nn.Module) -> bool:
    """Returns whether this is an attention that takes all of a tower's items as one sequence."""
    return type(module).__name__.endswith("Attention") and "cu_seqlens" in inspect.signature(module.forward).parameters


def _calls_stock_sdpa(module: Any) -> bool:
    is_attention = type(module).__name__.endswith("Attention") and hasattr(module, "config")
    return is_attention and module.config._attn_implementation == "sdpa"


def _attend_within_tiles(
    module: nn.Module,
    query: torch.Tensor,  # [tiles, heads, patches, head_dim]
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Leaves all but attention of every patch to every other to the stock function."""
    is_causal = options.get("is_causal") or getattr(module, "is_causal", True)
    changes_scores = options.get("dropout") or any(map(torch.is_tensor, (attention_mask, *options.values())))
    if is_causal or changes_scores or not len(query):
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    tiles = zip(*(x.transpose(1, 2).unbind() for x in (query, key, value)), strict=True)
    return torch.stack([sdpa(*tile, scale=options.get("scaling")) for tile in tiles]), None


def _attend_within_items(
    module: nn.Module,
    query: torch.Tensor,  # [1, heads, patches, head_dim]
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    cu_seq_lens_q: torch.Tensor,
    max_length_q: int,
    scaling: float | None = None,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if takes_many(query.shape[-1], dropout):
        starts = _on_device(cu_seq_lens_q, query.device)
        sequences = Sequences(starts, starts, int(max_length_q), int(max_length_q))
        return attend_many(query, key, value, sequences, causal=False, scale=scaling, dropout=dropout)[None], None
    lengths = cu_seq_lens_q.diff().tolist()
    items = zip(*(x.split(lengths) for x in (query, key, value)), strict=True)
    return torch.cat([sdpa(*item, scale=scaling, dropout_p=dropout) for item in items])[None], None


def _on_device(starts: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns the starts as int32. Those on the host are copied once, from pinned memory, so that nothing waits."""
    if starts.is_cuda or device.type != "cuda":
        return starts.to(device, torch.int32)
    if starts not in _COPIES:
        _COPIES[starts] = upload(starts, device, torch.int32)
    return _COPIES[starts]


def _embed_patches(convolution: Any, stock: Any, patches: torch.Tensor) -> torch.Tensor:
    """Runs a convolution whose kernel is as large as its input as a matmul, which is far faster."""
    if patches.shape[2:] != convolution.kernel_size:
        return stock(patches)
    return linear(patches.flatten(1), convolution.weight.flatten(1), convolution.bias)[..., None, None, None]
