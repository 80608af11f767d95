"""The kernels that stand in for stock element-wise code, against that code."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.cohere import modeling_cohere as cohere
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.glm4 import modeling_glm4 as glm4
from transformers.models.llama import modeling_llama as llama
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.qwen3_next import modeling_qwen3_next as partial_rope

from megamm.kernels.eager.gating import silu_gate
from megamm.models.layers.stock_eager import _eager_rope, replace_plain_norms

DTYPES = pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-6), (torch.bfloat16, 8e-3)])


def drawn(*shape, dtype):
    return torch.randn(shape).to(dtype).requires_grad_()


def results(output, inputs):
    torch.manual_seed(1)
    return [output, *torch.autograd.grad(output, inputs, torch.randn(output.shape).to(output.dtype))]


def assert_alike(found, wanted, limit):
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert (ours.float() - theirs.float()).norm() <= limit * theirs.float().norm()


@DTYPES
@pytest.mark.parametrize("gate_is_first", [False, True])
def test_the_gate_is_the_stock_mlps(dtype, limit, gate_is_first):
    torch.manual_seed(0)
    projected = drawn(1, 37, 96, dtype=dtype)
    gates, values = projected.chunk(2, -1)[:: 1 if gate_is_first else -1]
    wanted = results(F.silu(gates) * values, [projected])
    assert_alike(results(silu_gate(projected, gate_is_first), [projected]), wanted, limit)


@DTYPES
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("tokens", [0, 37])
def test_llamas_norm_is_replaced_and_gives_the_same(dtype, limit, trains, tokens):
    torch.manual_seed(0)
    norm, x = llama.LlamaRMSNorm(24, eps=0.1), drawn(1, tokens, 3, 24, dtype=dtype)
    norm.weight = torch.nn.Parameter(drawn(24, dtype=dtype), requires_grad=trains)
    inputs = [x, norm.weight] if trains else [x]
    wanted = results(norm(x.transpose(1, 2)), inputs)
    assert replace_plain_norms(norm) == [norm]
    found = results(norm(x.transpose(1, 2)), inputs)
    assert torch.equal(found[0], wanted[0])
    assert_alike(found, wanted, limit)


class NormWithEpsilonOutside(llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * (x.float() / (x.float().square().mean(-1, True).sqrt() + self.variance_epsilon)).to(
            x.dtype
        )


@pytest.mark.parametrize("kind", [Gemma3RMSNorm, Olmo2RMSNorm, cohere.CohereLayerNorm, NormWithEpsilonOutside])
def test_a_norm_that_differs_if_only_in_its_rounding_stays(kind):
    assert not replace_plain_norms(kind(24))


@DTYPES
@pytest.mark.parametrize(
    ("model", "turned", "is_replaced"),
    [(llama, 8, True), (partial_rope, 4, True), (glm4, 8, False), (cohere, 8, False)],
)
def test_rope_is_the_stock_one_whichever_way_that_pairs(dtype, limit, model, turned, is_replaced):
    torch.manual_seed(0)
    stock, heads = model.apply_rotary_pos_emb, [drawn(1, 5, count, 8, dtype=dtype) for count in (4, 2)]
    arguments = *(x.transpose(1, 2) for x in heads), *torch.randn(2, 1, 5, turned).to(dtype)
    found, wanted = (results(torch.cat(rope(*arguments), 1), heads) for rope in (_eager_rope(stock), stock))
    assert_alike(found, wanted, limit)
    assert (_eager_rope(stock) is not stock) == is_replaced
