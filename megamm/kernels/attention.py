"""Attention over one sequence by SDPA, and over many at once by a flash kernel. Tensors are [tokens, heads, dim]."""

import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen

from megamm.kernels.choice import active
from megamm.kernels.cpu_attention import attend_on_cpu
from megamm.kernels.engine import attention_module
from megamm.kernels.upload import upload

NAMES = {
    "sdpa": "SDPA",
    "torch": "torch",
    "cudnn": "cuDNN",
    "flash_attn": "flash-attn",
    "flash_attn_3": "FlashAttention-3",
    "transformer_engine": "Transformer Engine",
}
_WITH_DROPOUT = ("flash_attn", "transformer_engine")
_WIDEST_HEAD = 256


class AttentionShape(NamedTuple):
    """One way in which a model calls attention, with one rank's heads."""

    heads: int
    kv_heads: int
    head_dim: int
    causal: bool
    sliding: bool = False
    dropout: float = 0.0


class Sequences(NamedTuple):
    """Where each of several sequences starts among the queries and among the keys, and the longest of each."""

    query_starts: torch.Tensor  # [n + 1] int32
    key_starts: torch.Tensor
    most_queries: int
    most_keys: int

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int], device: torch.device) -> "Sequences":
        def starts(lengths: Sequence[int]) -> torch.Tensor:
            return upload(torch.tensor([*itertools.accumulate(lengths, initial=0)]), device, torch.int32)

        if active().attention == "cudnn" and queries == keys:
            # It builds a plan for each count of sequences and each greatest length, so both are rounded up.
            shared = starts([*queries, *[0] * (_next_power_of_two(len(queries)) - len(queries))])
            longest = min(_next_power_of_two(max(queries)), sum(queries))
            return cls(shared, shared, longest, longest)
        query_starts = starts(queries)
        return cls(query_starts, query_starts if queries == keys else starts(keys), max(queries), max(keys))


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def keep_sdpa_off_cudnn() -> None:
    """Turns SDPA's cuDNN backend off for the whole process. It builds a plan for each new length, and samples vary."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def sdpa(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor:
    if active().cpu_attention and _is_plain(query, key, value, options):
        return attend_on_cpu(query, key, value, options.get("is_causal", False), options.get("scale"))
    per_kv = query.shape[1] // key.shape[1]
    # On CUDA only the flash kernel groups heads itself; the fallback would build the whole score matrix.
    if query.is_cuda and (query.dtype == torch.float32 or "attn_mask" in options):
        key, value, per_kv = key.repeat_interleave(per_kv, 1), value.repeat_interleave(per_kv, 1), 1
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    output = F.scaled_dot_product_attention(query, key, value, enable_gqa=per_kv > 1, **options)
    return output.squeeze(0).transpose(0, 1)


def _is_plain(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: dict[str, Any]) -> bool:
    has_mask = "attn_mask" in options or (options.get("is_causal") and len(query) != len(key))
    # torch's flash kernel is called directly, and checks neither of these.
    is_dense = all(len(x) and x.stride(2) == 1 for x in (query, key, value))
    return (
        query.is_cpu and is_dense and query.shape[2] == value.shape[2] and not has_mask and not options.get("dropout_p")
    )


def takes_many(head_dim: int, dropout: float) -> bool:
    """Returns whether `attend_many` can run."""
    kind = active().attention
    return kind != "sdpa" and head_dim % 8 == 0 and head_dim <= _WIDEST_HEAD and (kind in _WITH_DROPOUT or not dropout)


def attend_many(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sequences: Sequences,
    *,
    causal: bool,
    window: int | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> torch.Tensor:
    """Attends within each sequence, whose last query stands at its last key. A `window` counts the query's place."""
    sides = (-1 if window is None else window - 1, 0) if causal else (-1, -1)
    return _KERNELS[active().attention](query, key, value, sequences, sides, scale, dropout)


def torch_flash(query: Any, key: Any, value: Any, sequences: Sequences, sides: Any, scale: Any) -> Any:
    """Returns the kernel's results, of which the first two are the output and the log-sum-exp.

    It is called directly, since torch 2.11's `varlen_attn` would need the keys and values repeated.
    """
    options = {"scale": scale, "window_size_left": sides[0], "window_size_right": sides[1]}
    kernel = torch.ops.aten._flash_attention_forward
    return kernel(query, key, value, *sequences, 0.0, sides == (-1, 0), False, **options)


def _by_torch(query: Any, key: Any, value: Any, sequences: Sequences, sides: Any, scale: Any, dropout: float) -> Any:
    return torch_flash(query, key, value, sequences, sides, scale)[0]


def _by_cudnn(query: Any, key: Any, value: Any, sequences: Sequences, sides: Any, scale: Any, dropout: float) -> Any:
    """Uses cuDNN only for plain causal attention. It has no sliding window, and a tower's number of tokens varies."""
    if sides != (-1, 0):
        return _by_torch(query, key, value, sequences, sides, scale, dropout)
    options: dict[str, Any] = {"scale": scale, "window_size": sides, "enable_gqa": key.shape[1] < query.shape[1]}
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]):  # The backward pass follows suit.
        return varlen.varlen_attn(query, key, value, *sequences, **options)


def _by_flash_attn(
    package: str, query: Any, key: Any, value: Any, sequences: Sequences, sides: Any, scale: Any, dropout: float
) -> Any:
    options = {"softmax_scale": scale, "causal": sides[1] == 0, "window_size": sides}
    if package == "flash_attn":  # FlashAttention-3 has no dropout.
        options["dropout_p"] = dropout
    options["deterministic"] = torch.are_deterministic_algorithms_enabled()
    output = importlib.import_module(package).flash_attn_varlen_func(
        query,
        key,
        value,
        cu_seqlens_q=sequences.query_starts,
        cu_seqlens_k=sequences.key_starts,
        max_seqlen_q=sequences.most_queries,
        max_seqlen_k=sequences.most_keys,
        **options,
    )
    return output[0] if isinstance(output, tuple) else output  # Early builds of version 3 also return the log-sum-exp.


def _by_engine(query: Any, key: Any, value: Any, sequences: Sequences, sides: Any, scale: Any, dropout: float) -> Any:
    causal = "padding_causal" if sequences.query_starts is sequences.key_starts else "padding_causal_bottom_right"
    output = attention_module(query.shape[1], key.shape[1], query.shape[2], scale, dropout)(
        *(x.contiguous().view(-1).view(x.shape) for x in (query, key, value)),  # It compares all strides.
        cu_seqlens_q=sequences.query_starts,
        cu_seqlens_kv=sequences.key_starts,
        max_seqlen_q=sequences.most_queries,
        max_seqlen_kv=sequences.most_keys,
        attn_mask_type=causal if sides[1] == 0 else "padding",
        window_size=sides,
    )
    return output.view(query.shape)


_KERNELS: dict[str, Callable[..., torch.Tensor]] = {
    "torch": _by_torch,
    "cudnn": _by_cudnn,
    "flash_attn": functools.partial(_by_flash_attn, "flash_attn"),
    "flash_attn_3": functools.partial(_by_flash_attn, "flash_attn_interface"),
    "transformer_engine": _by_engine,
}
