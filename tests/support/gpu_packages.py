"""Stand-ins for the packages that need a GPU. They take the real ones' arguments and compute by a dense mask.

The signatures are those of Transformer Engine 2.21, flash-attn 2.8 and Apex, as far as a caller may rely on them.
"""

import contextlib
import dataclasses
import itertools
import os
import sys
import types
from unittest import mock

import torch
from torch.nn.attention import varlen

import pretrain_vlm
from megamm.training import kernel_setup


def note(name):
    os.write(1, f"called {name}\n".encode())


def dense(query, key, value, query_starts, key_starts, most_queries, most_keys, scale, window):
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert (query_starts[-1], key_starts[-1]) == (len(query), len(key))
    assert most_queries >= query_starts.diff().max() and most_keys >= key_starts.diff().max()
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    seen = torch.zeros(len(query), len(key), dtype=torch.bool)
    for rows, columns in zip(*(itertools.pairwise(x.tolist()) for x in (query_starts, key_starts)), strict=True):
        back = (torch.arange(*rows) - rows[1])[:, None] - (torch.arange(*columns) - columns[1])
        left, right = (len(key) if side < 0 else side for side in window)
        seen[slice(*rows), slice(*columns)] = (back <= left) & (-back <= right)
    scores = torch.einsum("qhd,khd->hqk", query.float(), key.float()) * (scale or query.shape[2] ** -0.5)
    weights = scores.masked_fill(~seen, -torch.inf).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights, value.float()).to(query.dtype)


def torch_varlen(query, key, value, *sequences, scale=None, window_size=(-1, -1), enable_gqa=False):
    assert enable_gqa or query.shape[1] == key.shape[1]
    note("varlen_attn")
    return dense(query, key, value, *sequences, scale, window_size)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
):  # fmt: skip
    note("flash_attn_varlen_func")
    window = (window_size[0], 0 if causal else window_size[1])
    return dense(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, window)


class DotProductAttention(torch.nn.Module):
    def __init__(
        self, num_attention_heads, kv_channels, num_gqa_groups=None, attention_dropout=0.0, qkv_format="sbhd",
        attn_mask_type="causal", softmax_scale=None,
    ):  # fmt: skip
        super().__init__()
        assert qkv_format == "thd" and "padding" in attn_mask_type
        self.shapes, self.scale = ((num_attention_heads, kv_channels), (num_gqa_groups, kv_channels)), softmax_scale

    def forward(
        self, q, k, v, *, cu_seqlens_q, cu_seqlens_kv, max_seqlen_q, max_seqlen_kv, attn_mask_type, window_size
    ):
        note("DotProductAttention")
        assert k.stride() == v.stride()
        assert (q.shape[1:], k.shape[1:]) == self.shapes and ("causal" in attn_mask_type) == (window_size[1] == 0)
        assert attn_mask_type.endswith("bottom_right") or torch.equal(cu_seqlens_q, cu_seqlens_kv)
        sequences = cu_seqlens_q, cu_seqlens_kv, max_seqlen_q, max_seqlen_kv
        return dense(q, k, v, *sequences, self.scale, window_size).flatten(1)


class Linear(torch.nn.Module):
    recipe = None

    def __init__(self, in_features, out_features, *, fuse_wgrad_accumulation, init_method, bias, params_dtype, device):
        super().__init__()
        assert not bias
        self.weight = torch.nn.Parameter(torch.full((out_features, in_features), torch.nan, dtype=params_dtype))
        self.fuses = fuse_wgrad_accumulation

    def forward(self, inp):
        note(f"Linear under {Linear.recipe}")
        if self.fuses:
            assert self.weight.main_grad.shape == self.weight.shape
        return torch.nn.functional.linear(inp, self.weight)


@contextlib.contextmanager
def fp8_autocast(enabled=True, calibrating=False, fp8_recipe=None):
    with mock.patch.object(Linear, "recipe", fp8_recipe if enabled else None):
        yield


class FusedAdam(torch.optim.AdamW):
    def __init__(self, params, lr, betas, eps, weight_decay, capturable, adam_w_mode):
        note("FusedAdam")
        assert adam_w_mode
        super().__init__(params, lr, betas, eps, weight_decay)


def _l2_norm(chunk, flag, lists, per_tensor):
    note("multi_tensor_l2norm")
    return torch.cat([x.flatten() for x in lists[0]]).norm().reshape(1), None


def _recipe(name):
    return lambda fp8_format: f"{name} {fp8_format}"


PACKAGES = {
    "flash_attn": {
        "flash_attn": {"flash_attn_varlen_func": flash_attn_varlen_func},
        "flash_attn.flash_attn_interface": {},
    },
    "transformer_engine": {
        "transformer_engine": {},
        "transformer_engine.pytorch": {
            "Linear": Linear,
            "DotProductAttention": DotProductAttention,
            "fp8_autocast": fp8_autocast,
        },
        "transformer_engine.common.recipe": {
            "Format": types.SimpleNamespace(E4M3="E4M3", HYBRID="HYBRID"),
            **{name: _recipe(name) for name in ("Float8CurrentScaling", "Float8BlockScaling", "MXFP8BlockScaling")},
        },
    },
    "apex": {
        "amp_C": {
            "multi_tensor_l2norm": _l2_norm,
            "multi_tensor_scale": lambda chunk, flag, lists, scale: torch._foreach_mul_(lists[0], scale),
        },
        "apex.optimizers": {"FusedAdam": FusedAdam},
        "apex.multi_tensor_apply": {"multi_tensor_applier": lambda op, *args: op(2048 * 32, *args)},
    },
}


@contextlib.contextmanager
def installed(*packages):
    """And torch's own kernel, behind its real signature."""
    modules = {name: types.SimpleNamespace(**held) for one in packages for name, held in PACKAGES[one].items()}
    with (
        mock.patch.object(varlen, "varlen_attn", mock.create_autospec(varlen.varlen_attn, side_effect=torch_varlen)),
        mock.patch.object(kernel_setup, "_capability", lambda device: (9, 0)),
        mock.patch.object(kernel_setup, "_has_triton", lambda: True),
    ):
        sys.modules.update(modules)
        try:
            yield
        finally:
            for name in modules:
                del sys.modules[name]


def main_with(packages, chosen, *args, main=pretrain_vlm.main, **hooks):
    """`main` with these packages, and `chosen` in place of the kernels that a CPU would get."""
    choose = kernel_setup.choose_kernels
    kernel_setup.choose_kernels = lambda *given: dataclasses.replace(choose(*given), **chosen)
    with installed(*packages):
        main(*args, **hooks)
