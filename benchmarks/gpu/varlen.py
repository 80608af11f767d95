"""Variable-length attention for a stock Qwen3-VL's decoder and tower. It shares no code with megamm.

The kernel is flash-attn's where that is installed, and else torch's. A CPU has neither, and takes a sample at a time.
"""

import importlib.util
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

_NAME = "flash_varlen"  # The tower attends to all images in one call only if "flash" is in the name.
_FLASH_ATTN = importlib.util.find_spec("flash_attn") is not None


def use_in(model: Any) -> None:
    AttentionInterface.register(_NAME, attend)
    # `set_attn_implementation` would take such a name for a kernel on the Hub.
    for config in (model.config, model.config.text_config, model.config.vision_config):
        config._attn_implementation = _NAME


def pack_inputs(lengths: list[int]) -> dict[str, Any]:
    """Further inputs of the model, so that no layer waits for the GPU to find the samples.

    transformers' own names for them would also reach the tower, which passes its own under those names.
    """
    starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return {"sample_starts": starts, "longest_sample": max(lengths)}


def attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *, scaling: float, dropout: float, **inputs: Any
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, tokens, dim] and returns [1, tokens, heads, dim]."""
    assert attention_mask is None and not dropout and len(query) == 1
    if module.is_causal:
        starts, longest = inputs["sample_starts"], inputs["longest_sample"]
    else:
        starts, longest = inputs["cu_seq_lens_q"], inputs["max_length_q"]
    # Under autocast, norms and RoPE may have left the queries and keys in fp32.
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    kernel = (_by_flash_attn if _FLASH_ATTN else _by_torch) if query.is_cuda else _by_sample
    return kernel(query, key, value, starts, longest, module.is_causal, scaling)[None], None


def _by_flash_attn(query: Any, key: Any, value: Any, starts: Any, longest: int, causal: bool, scale: float) -> Any:
    from flash_attn import flash_attn_varlen_func as kernel

    return kernel(query, key, value, starts, starts, longest, longest, softmax_scale=scale, causal=causal)


def _by_torch(query: Any, key: Any, value: Any, starts: Any, longest: int, causal: bool, scale: float) -> Any:
    """Calls the kernel itself, since torch 2.11's `varlen_attn` would need the keys and values repeated."""
    kernel = torch.ops.aten._flash_attention_forward
    return kernel(query, key, value, starts, starts, longest, longest, 0.0, causal, False, scale=scale)[0]


@torch.compiler.disable
def _by_sample(query: Any, key: Any, value: Any, starts: Any, longest: int, causal: bool, scale: float) -> Any:
    pieces = (x.transpose(0, 1).split(starts.diff().tolist(), 1) for x in (query, key, value))
    outputs = [
        F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)
        for q, k, v in zip(*pieces, strict=True)
    ]
    return torch.cat(outputs, 1).transpose(0, 1)
