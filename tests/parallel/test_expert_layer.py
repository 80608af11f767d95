"""One layer of experts on one rank: its numbers, and the operators that it runs."""

import copy
import importlib
import re
from types import SimpleNamespace

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from megamm.kernels import choice
from megamm.kernels.choice import Kernels
from megamm.parallel.experts import dispatch_tokens
from tests.support.operators import Operators
from tests.support.parity import assert_close_per_tensor

ALONE = SimpleNamespace(size=lambda: 1)


@pytest.fixture(autouse=True)
def grouped_matmul(monkeypatch):
    monkeypatch.setattr(choice, "_active", Kernels(grouped_matmul=True))


def stock_layer(experts):
    torch.manual_seed(0)
    config = Qwen3MoeConfig(hidden_size=16, moe_intermediate_size=8, num_experts=experts)
    config._experts_implementation = "eager"
    layer = Qwen3MoeExperts(config)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return layer


def dispatching(stock, in_place=False):
    layer = copy.deepcopy(stock)
    dispatch_tokens(layer, ALONE, in_place)
    return layer


def inputs(experts, chosen, tokens=11):
    generator = torch.Generator().manual_seed(1)
    weights, index = torch.rand(tokens, experts, generator=generator).topk(chosen)
    return torch.randn(tokens, 16, generator=generator).requires_grad_(), index, weights.requires_grad_()


def results(layer, rows, index, weights):
    output = layer(rows, index, weights)
    output.square().sum().backward()
    gradients = {name: parameter.grad for name, parameter in layer.named_parameters()}
    return {"output": output.detach(), "rows": rows.grad, "weights": weights.grad, **gradients}


def operators(experts):
    layer, given = dispatching(stock_layer(experts)), inputs(experts, 3)
    with Operators() as seen:
        results(layer, *given)
    return seen.names


@pytest.mark.parametrize(("experts", "chosen"), [(4, 1), (4, 4), (64, 3)])
def test_outputs_and_gradients_are_the_stock_layers(experts, chosen):
    stock = stock_layer(experts)
    ours = results(dispatching(stock), *inputs(experts, chosen))
    assert_close_per_tensor(ours, results(stock, *inputs(experts, chosen)), 1e-6, 0)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("model_type", ["gpt_oss", "nemotron_h", "aria_text", "muse_spark_text", "ergo"])
def test_biased_transposed_ungated_and_normalised_experts_give_their_own_codes_numbers(model_type, in_place):
    if model_type not in CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the model")
    config = AutoConfig.for_model(model_type)
    for name in ("hidden_size", "moe_hidden_size", "intermediate_size", "moe_intermediate_size"):
        setattr(config, name, 16 if "hidden" in name else 8)
    config._experts_implementation = "eager"
    code = importlib.import_module(type(config).__module__.replace("configuration", "modeling"))
    if hasattr(code, "AriaGroupedExpertsGemm") and not hasattr(code.AriaExperts, "_apply_gate"):
        pytest.skip("in this release of transformers, Aria's experts lack the common interface")
    (kind,) = (kind for kind in vars(code).values() if isinstance(kind, type) and hasattr(kind, "_apply_gate"))
    stock = kind(config)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    layer, experts = dispatching(stock, in_place), len(stock.down_proj)
    for parameter in layer.parameters():
        parameter.main_grad = torch.zeros_like(parameter)
    ours = results(layer, *inputs(experts, 2))
    ours |= {name: x.main_grad for name, x in layer.named_parameters() if hasattr(x, "grad_added_to_main_grad")}
    assert_close_per_tensor(ours, results(stock, *inputs(experts, 2)), 1e-5, 0)


def test_compiled_a_layer_adds_the_stock_layers_gradients_to_megatrons_buffer(monkeypatch):
    monkeypatch.setattr(choice, "_active", Kernels(grouped_matmul=True, compiled=True))
    stock = stock_layer(64)
    layer = dispatching(stock, in_place=True)
    buffer = torch.ones(sum(parameter.numel() for parameter in layer.parameters()))
    for parameter, part in zip(layer.parameters(), buffer.split(layer.gate_up_proj.numel()), strict=True):
        parameter.main_grad = part.view_as(parameter)
    ours = results(layer, *inputs(64, 3)) | {name: x.main_grad - 1 for name, x in layer.named_parameters()}
    assert_close_per_tensor(ours, results(stock, *inputs(64, 3)), 1e-6, 0)


def test_a_layer_runs_the_same_operators_whatever_the_number_of_experts():
    assert operators(4) == operators(64)


def test_no_pass_adds_rows_into_place_which_cuda_does_in_no_fixed_order():
    unordered = re.compile(r"scatter_add|scatter_reduce|index_add|index_reduce|index_put")
    assert not list(filter(unordered.search, operators(4)))


def test_a_tokens_rows_are_summed_in_fp32_so_the_order_of_its_experts_does_not_show():
    layer, (rows, index, weights) = dispatching(stock_layer(16)).bfloat16(), inputs(16, 8, tokens=50)
    rows, weights = rows.bfloat16(), weights.bfloat16()
    assert torch.equal(layer(rows, index, weights), layer(rows, index.flip(1), weights.flip(1)))
