"""Stand-ins for the packages that need a GPU. They take the real ones' arguments and compute by a dense mask.

The signatures are those of Transformer Engine 2.21, flash-attn 2.8, FlashAttention-3 and Apex, as far as a caller may
rely on them.
"""

import contextlib
import dataclasses
import itertools
import os
import sys
import types
from unittest import mock

import torch
from torch.nn.attention import flex_attention, varlen
from torch.torch_version import TorchVersion

import pretrain_vlm
from megamm.kernels import machine
from megamm.training.kernels import setup as kernel_setup


def note(name):
    os.write(1, f"called {name}\n".encode())


def dense(query, key, value, *mask_and_scale):
    return (scores_of(query, key, *mask_and_scale).softmax(2) @ by_head(value, query)).transpose(0, 1).to(query.dtype)


def by_head(tensor, query):
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], 1).transpose(0, 1)


def dense_backward(dout, q, k, v, out, softmax_lse, gradients, *mask_and_scale):
    """As the kernels do, it trusts the output and the log-sum-exp that it is given."""
    assert softmax_lse.is_contiguous() and dout.dtype == out.dtype == q.dtype
    with torch.enable_grad():
        q, k, v = leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        weights = (scores_of(q, k, *mask_and_scale) - softmax_lse[..., None]).exp()
        beside_output = weights @ by_head(v, q) - weights.sum(2, keepdim=True) * by_head(out.detach(), q)
        found = torch.autograd.grad(beside_output, leaves, by_head(dout, q))
    for gradient, value in zip(gradients, found, strict=True):
        gradient.copy_(value)


def scores_of(query, key, query_starts, key_starts, most_queries, most_keys, scale, window):
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert (query_starts[-1], key_starts[-1]) == (len(query), len(key))
    assert most_queries >= query_starts.diff().max() and most_keys >= key_starts.diff().max()
    seen = torch.zeros(len(query), len(key), dtype=torch.bool)
    for rows, columns in zip(*(itertools.pairwise(x.tolist()) for x in (query_starts, key_starts)), strict=True):
        back = (torch.arange(*rows) - rows[1])[:, None] - (torch.arange(*columns) - columns[1])
        left, right = (len(query) + len(key) if side < 0 else side for side in window)
        seen[slice(*rows), slice(*columns)] = (back <= left) & (-back <= right)
    scores = by_head(query, query) @ by_head(key, query).mT * (scale or query.shape[2] ** -0.5)
    return scores.masked_fill(~seen, -torch.inf)


def masked(query, key, value, seen, scale):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key.float()) * (scale or query.shape[2] ** -0.5)
    weights = scores.masked_fill(~seen, -torch.inf).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights, value.float()).to(query.dtype)


def torch_varlen(query, key, value, *sequences, scale=None, window_size=(-1, -1), enable_gqa=False):
    assert enable_gqa or query.shape[1] == key.shape[1]
    note("varlen_attn on cuDNN" if torch.backends.cuda.cudnn_sdp_enabled() else "varlen_attn on flash")
    return dense(query, key, value, *sequences, scale, window_size)


def torch_flash(query, key, value, *sizes_and_options, scale, window_size_left, window_size_right):
    *sequences, dropout, is_causal, _ = sizes_and_options
    assert not dropout
    note("torch's flash kernel")
    return (dense(query, key, value, *sequences, scale, (window_size_left, 0 if is_causal else window_size_right)),)


def torch_flex(query, key, value, block_mask, scale, enable_gqa, kernel_options):
    """torch's uncompiled one reads only the mask's function. This also skips blocks as the compiled kernel does."""
    note("flex_attention")
    assert block_mask.seq_lengths == (query.shape[2], key.shape[2]) and (enable_gqa or query.shape[1] == key.shape[1])
    seen = seen_through(block_mask)
    return masked(*(x[0].transpose(0, 1) for x in (query, key, value)), seen, scale).transpose(0, 1)[None]


def seen_through(block_mask):
    (queries, keys), (height, width) = block_mask.seq_lengths, block_mask.BLOCK_SIZE

    def listed(counts, indices):
        assert counts.dtype == indices.dtype == torch.int32 and indices.is_contiguous()
        counted = torch.arange(indices.shape[3]) < counts[0, 0, :, None]
        return torch.zeros_like(counted).scatter(1, indices[0, 0].long(), counted)

    partial = listed(block_mask.kv_num_blocks, block_mask.kv_indices)
    full = listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    assert not (partial & full).any()
    assert torch.equal(partial.T, listed(block_mask.q_num_blocks, block_mask.q_indices))  # the backward pass's
    assert torch.equal(full.T, listed(block_mask.full_q_num_blocks, block_mask.full_q_indices))
    rows, columns = torch.arange(queries)[:, None], torch.arange(keys)
    blocks = rows // height, columns // width
    return full[blocks] | (partial[blocks] & block_mask.mask_mod(0, 0, rows, columns))


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), *, deterministic=False,
    return_attn_probs=False,
):  # fmt: skip
    note("flash_attn_varlen_func")
    assert deterministic == torch.are_deterministic_algorithms_enabled()
    window = (window_size[0], 0 if causal else window_size[1])
    mask = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, window
    output = dense(q, k, v, *mask)
    return (output, scores_of(q, k, *mask).logsumexp(2), None) if return_attn_probs else output


def flash_attn_varlen_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes, deterministic,
):  # fmt: skip
    note("_flash_attn_varlen_backward")
    window = (window_size_left, 0 if causal else window_size_right)
    mask = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, window
    dense_backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), *mask)


def flash_attn_3_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    seqused_q=None, seqused_k=None, softmax_scale=None, causal=False, qv=None,
    q_descale=None, k_descale=None, v_descale=None, window_size=(-1, -1), *, deterministic=False,
    return_attn_probs=False,
):  # fmt: skip
    note("flash_attn_3_varlen_func")
    assert deterministic == torch.are_deterministic_algorithms_enabled()
    assert seqused_q is seqused_k is qv is q_descale is k_descale is v_descale is None
    window = (window_size[0], 0 if causal else window_size[1])
    mask = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, window
    output = dense(q, k, v, *mask)
    return (output, scores_of(q, k, *mask).logsumexp(2)) if return_attn_probs else output


def flash_attn_3_backward(
    dout, q, k, v, out, softmax_lse, cu_seqlens_q=None, cu_seqlens_k=None, sequed_q=None, sequed_k=None,
    max_seqlen_q=None, max_seqlen_k=None, dq=None, dk=None, dv=None, softmax_scale=None, is_causal=False,
    window_size_left=-1, window_size_right=-1, softcap=0.0, deterministic=False,
):  # fmt: skip
    note("_flash_attn_backward")
    window = (window_size_left, 0 if is_causal else window_size_right)
    mask = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, window
    dense_backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), *mask)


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
        return _Accumulating.apply(inp, self.weight) if self.fuses else torch.nn.functional.linear(inp, self.weight)


class _Accumulating(torch.autograd.Function):
    """Adds to `main_grad`. Releases before 2.15 then look for Megatron's mark on the weight that autograd saved."""

    @staticmethod
    def forward(ctx, inp, weight):
        ctx.save_for_backward(inp, weight)
        ctx.weight = weight
        return torch.nn.functional.linear(inp, weight)

    @staticmethod
    def backward(ctx, grad):
        inp, saved = ctx.saved_tensors
        ctx.weight.main_grad.add_(grad.flatten(0, -2).float().T @ inp.flatten(0, -2).float())
        is_old = TorchVersion(sys.modules["transformer_engine"].__version__) < "2.15"
        marked = saved if is_old else ctx.weight
        if not hasattr(marked, "grad_added_to_main_grad"):
            return grad @ saved, None
        marked.grad_added_to_main_grad = True
        return grad @ saved, torch.full_like(saved, torch.nan)  # for the hook, which must not read it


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


_CLIPPING = {
    "multi_tensor_l2norm": _l2_norm,
    "multi_tensor_scale": lambda chunk, flag, lists, scale: torch._foreach_mul_(lists[0], scale),
}
_APPLIER = {"multi_tensor_applier": lambda op, *args: op(2048 * 32, *args)}
PACKAGES = {
    "flash_attn_3": {
        "flash_attn_interface": {
            "flash_attn_varlen_func": flash_attn_3_varlen_func,
            "_flash_attn_backward": flash_attn_3_backward,
        }
    },
    "flash_attn": {
        "flash_attn": {"flash_attn_varlen_func": flash_attn_varlen_func},
        "flash_attn.flash_attn_interface": {"_flash_attn_varlen_backward": flash_attn_varlen_backward},
    },
    "transformer_engine": {
        "transformer_engine": {"__version__": "2.21.0"},
        "transformer_engine.pytorch.optimizers": {"FusedAdam": FusedAdam, **_CLIPPING, **_APPLIER},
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
        "amp_C": _CLIPPING,
        "apex.optimizers": {"FusedAdam": FusedAdam},
        "apex.multi_tensor_apply": _APPLIER,
    },
}


@contextlib.contextmanager
def installed(*packages, capability=(9, 0)):
    """And torch's own kernels, behind their real signatures."""
    modules = {name: types.SimpleNamespace(**held) for one in packages for name, held in PACKAGES[one].items()}
    flex = mock.create_autospec(flex_attention.flex_attention, side_effect=torch_flex)
    with (
        mock.patch.object(varlen, "varlen_attn", mock.create_autospec(varlen.varlen_attn, side_effect=torch_varlen)),
        mock.patch.object(torch.ops.aten, "_flash_attention_forward", torch_flash),
        mock.patch.object(flex_attention, "flex_attention", flex),
        mock.patch.object(machine, "capability", lambda device: capability if device.type == "cuda" else (0, 0)),
        mock.patch.object(machine, "has_triton", lambda: True),
    ):
        sys.modules.update(modules)
        try:
            yield
        finally:
            for name in modules:
                del sys.modules[name]


def main_with(packages, chosen, *args, main=pretrain_vlm.main, **hooks):
    """`main` with these packages, and `chosen` in place of the kernels that a CPU would get."""
    listed = kernel_setup.kernel_choices

    def only_the_chosen(choice):
        if choice.field not in chosen:
            return choice
        return dataclasses.replace(choice, candidates={chosen[choice.field]: f"{choice.field} {chosen[choice.field]}"})

    def choices(*given):
        found = listed(*given)
        assert chosen.keys() <= {choice.field for choice in found}
        return [only_the_chosen(choice) for choice in found]

    with installed(*packages), mock.patch.object(kernel_setup, "kernel_choices", choices):
        main(*args, **hooks)
