"""A stand-in for fla-core 0.6.2's `chunk_gated_delta_rule`, with its signature and its checks.

It computes token by token, inside one operator for each pass, so whatever counts operators sees two where the real one
launches `LAUNCHES`. It also refuses what would make the real one copy its inputs or wait for the device.
"""

import contextlib
import itertools
import os
import sys
import types

import torch
from torch import Tensor

# The real package's for megamm's call, counted under Triton's interpreter. The first layer of a pack has 5 more.
LAUNCHES = {"fla_stand_in::forward": 7, "fla_stand_in::backward": 10}


def _per_value_head(x, heads, normalises):
    """[tokens, value heads, 1, width] in fp32, and the lengths by which that was divided."""
    x = x.float().repeat_interleave(heads // x.shape[1], 1)[:, :, None]
    length = (x.square().sum(3, keepdim=True) + 1e-6).sqrt() if normalises else 1
    return x / length, length


def _states(k, v, g, beta, starts):
    """For each token: the decayed state, what that gets wrong of the value, and the corrected state."""
    for token in range(len(k)):
        if token in starts:
            state = k.new_zeros(v.shape[1], k.shape[3], v.shape[2])
        decayed = state * g[token, :, None, None].exp()
        error = v[token, :, None] - k[token] @ decayed
        state = decayed + k[token].mT @ (beta[token, :, None, None] * error)
        yield decayed, error, state


@torch.library.custom_op("fla_stand_in::forward", mutates_args=())
def _forward(inputs: list[Tensor], starts: Tensor, chunks: Tensor, size: int, scale: float, normalises: bool) -> Tensor:
    (q, k, v, g, beta), firsts = inputs, starts.tolist()
    counts = [-(-(stop - start) // size) for start, stop in itertools.pairwise(firsts)]
    assert (firsts[0], firsts[-1]) == (0, len(q))
    assert chunks.tolist() == [[sample, n] for sample, count in enumerate(counts) for n in range(count)]
    (q, _), (k, _) = (_per_value_head(x, v.shape[1], normalises) for x in (q, k))
    states = torch.stack([state for *_, state in _states(k, v, g, beta, firsts)])
    return ((q @ states).squeeze(2) * scale).to(v.dtype)


@torch.library.custom_op("fla_stand_in::backward", mutates_args=())
def _backward(grad: Tensor, inputs: list[Tensor], starts: Tensor, scale: float, normalises: bool) -> list[Tensor]:
    """By hand, as autograd is off inside an operator."""
    (q, k, v, g, beta), firsts, grad = inputs, starts.tolist(), grad.float()[:, :, None] * scale
    (q, q_length), (k, k_length) = (_per_value_head(x, v.shape[1], normalises) for x in (q, k))
    decayed, errors, states = map(torch.stack, zip(*_states(k, v, g, beta, firsts), strict=True))
    rate, of_states, of_decayed, later = beta[..., None, None], q.mT @ grad, torch.empty_like(states), 0
    for token in reversed(range(len(k))):
        of_states[token] += later
        of_decayed[token] = of_states[token] - k[token].mT @ (rate[token] * (k[token] @ of_states[token]))
        later = 0 if token in firsts else of_decayed[token] * g[token, :, None, None].exp()
    of_writes = k @ of_states

    def before_norm(of_unit, unit, length):
        of_x = (of_unit - unit * (of_unit * unit).sum(3, keepdim=True)) / length if normalises else of_unit
        return of_x.view(len(unit), inputs[0].shape[1], -1, unit.shape[3]).sum(2)

    gradients = (
        before_norm(grad @ states.mT, q, q_length),
        before_norm(rate * (errors @ of_states.mT - of_writes @ decayed.mT), k, k_length),
        (rate * of_writes).squeeze(2),
        (of_decayed * decayed).sum((2, 3)),
        (of_writes * errors).sum((2, 3)),
    )
    return [gradient.to(x.dtype) for gradient, x in zip(gradients, inputs, strict=True)]


class _Rule(torch.autograd.Function):
    @staticmethod
    def forward(ctx, starts, chunks, size, scale, normalises, *inputs):
        ctx.save_for_backward(starts, *inputs)
        ctx.options = scale, normalises
        return _forward(list(inputs), starts, chunks, size, scale, normalises)

    @staticmethod
    def backward(ctx, grad):
        starts, *inputs = ctx.saved_tensors
        return None, None, None, None, None, *_backward(grad, inputs, starts, *ctx.options)


def chunk_gated_delta_rule(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False,
    use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, state_v_first=False, cu_seqlens=None,
    cu_seqlens_cpu=None, chunk_indices=None, cp_context=None, return_intermediate_states=False,
    disable_recompute=False, use_graph=False, max_num_seqs=None, **kwargs,
):  # fmt: skip
    os.write(1, b"called chunk_gated_delta_rule\n")
    size = kwargs.pop("chunk_size", 64)
    assert size in (16, 32, 64) and not kwargs
    assert q.shape == k.shape and v.shape[2] % q.shape[2] == 0 and beta.shape == g.shape == v.shape[:3]
    assert q.dtype == k.dtype == v.dtype and g.dtype == torch.float32 and k.shape[3] <= 256
    assert len(q) == 1 and cu_seqlens.dtype == chunk_indices.dtype == torch.int64
    assert cu_seqlens.device == chunk_indices.device == q.device and cu_seqlens_cpu.device.type == "cpu"
    assert all(x.is_contiguous() for x in (q, k, v, g, beta))
    unwritten = output_final_state, use_beta_sigmoid_in_kernel, allow_neg_eigval, return_intermediate_states, use_graph
    assert initial_state is None and cp_context is None and not any(unwritten)
    inputs = (x.squeeze(0) for x in (q, k, v, g, beta))
    scale = k.shape[3] ** -0.5 if scale is None else scale
    return _Rule.apply(cu_seqlens, chunk_indices, size, scale, use_qk_l2norm_in_kernel, *inputs)[None], None


@contextlib.contextmanager
def installed(rule=chunk_gated_delta_rule):
    """For megamm. transformers keeps what it found when the model's file was imported, so that comes first."""
    import transformers.models.qwen3_5.modeling_qwen3_5
    import transformers.models.qwen3_5_moe.modeling_qwen3_5_moe  # noqa: F401

    name = "fla.ops.gated_delta_rule"
    real, sys.modules[name] = sys.modules.get(name), types.SimpleNamespace(chunk_gated_delta_rule=rule)
    try:
        yield
    finally:
        del sys.modules[name]
        if real is not None:
            sys.modules[name] = real
