"""The CPU's attention by oneDNN, against SDPA in fp64."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
import transformers as tf

from megamm.kernels import choice, cpu_attention
from megamm.kernels.attention import sdpa
from megamm.kernels.choice import Kernels
from megamm.kernels.cpu_library import mkl_is_held_back
from megamm.models.towers.kernels import adapt_tower


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """On other CPUs the same code runs on torch's own library."""
    monkeypatch.setattr(choice, "_active", Kernels(cpu_attention=True))
    if not mkl_is_held_back():
        monkeypatch.setattr(cpu_attention, "fp32_on_onednn", contextlib.nullcontext)
    seen = []
    for function in (cpu_attention._ByFlash, cpu_attention._ByMatmuls):
        monkeypatch.setattr(function, "apply", lambda *args, apply=function.apply: seen.append(1) or apply(*args))
    return seen


def exact(query, key, value, **options):
    heads = (x.double().transpose(0, 1)[None] for x in (query, key, value))
    return F.scaled_dot_product_attention(*heads, enable_gqa=True, **options)[0].transpose(0, 1)


def errors(queries, keys, dtype=torch.float32, size=1, **options):
    torch.manual_seed(0)
    shapes = (queries, 6, 8), (keys, 2, 8), (keys, 2, 8)
    inputs = [(size * torch.randn(shape)).to(dtype).requires_grad_() for shape in shapes]
    upstream = torch.randn(shapes[0]).to(dtype)
    ours, theirs = sdpa(*inputs, **options), exact(*inputs, **options)
    assert ours.dtype == dtype
    found = [ours, *torch.autograd.grad(ours, inputs, upstream)]
    wanted = [theirs, *torch.autograd.grad(theirs, inputs, upstream.double())]
    return [
        float((a.double() - b).detach().norm() / b.detach().norm().clamp(min=1))
        for a, b in zip(found, wanted, strict=True)
    ]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("tokens", [1, 15, 16, 128, 129, 301, 767, 768, 1100])
def test_outputs_and_gradients_are_sdpas(calls, tokens, causal):
    assert max(errors(tokens, tokens, is_causal=causal, scale=0.7)) < 2e-6 and calls
    assert torch.backends.mkldnn.matmul.fp32_precision != "bf16"


@pytest.mark.parametrize(("queries", "keys"), [(5, 200), (200, 5), (3, 800)])
def test_queries_and_keys_may_differ_in_number(calls, queries, keys):
    assert max(errors(queries, keys)) < 2e-6 and calls


@pytest.mark.parametrize("tokens", [100, 800])
def test_in_bf16_the_scores_are_not_rounded(tokens):
    """Scores of some hundreds would be off by 1 in bf16, and the output by a tenth."""
    assert errors(tokens, tokens, torch.bfloat16, size=8, is_causal=True)[0] < 3e-3
    assert max(errors(tokens, tokens, torch.bfloat16, is_causal=True)) < 5e-3


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.ones(5, 9, dtype=torch.bool).tril(2)}])
def test_other_masks_are_left_to_sdpa(calls, options):
    assert max(errors(5, 9, **options)) < 2e-6 and not calls


def test_heads_that_lie_apart_in_memory_or_have_no_query_are_left_to_sdpa(calls):
    query, key, value = (torch.randn(2, 8, 800).permute(2, 0, 1) for _ in range(3))
    torch.testing.assert_close(sdpa(query, key, value), exact(query, key, value).float())
    assert sdpa(*(x.contiguous() for x in (query[:0], key, value))).shape == (0, 2, 8) and not calls


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_tower_of_tiles_takes_it_unless_it_masks_padding(calls, is_padded):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = tf.Idefics3VisionConfig(**sizes, image_size=16, patch_size=4, attn_implementation="sdpa")
    torch.manual_seed(0)
    tower, pixels = tf.Idefics3VisionTransformer(config), torch.randn(3, 3, 16, 16)
    seen = torch.ones(3, 4, 4, dtype=torch.bool)
    seen[1, 2:] = not is_padded
    wanted = tower(pixels, seen).last_hidden_state
    adapt_tower(tower)
    torch.testing.assert_close(tower(pixels, seen).last_hidden_state, wanted)
    assert len(calls) == (0 if is_padded else 6)
