import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from megamm.kernels import choice, cpu_library
from megamm.kernels.choice import Fp8, Kernels
from megamm.kernels.linear import joined_linear, linear
from megamm.kernels.matmul import add_product, product


@pytest.fixture(params=["blas", "onednn", "onednn without the switch", "mixed"])
def library(request, monkeypatch):
    """oneDNN is reached in two ways, of which only some CPUs have the first."""
    monkeypatch.setattr(choice, "_active", Kernels(cpu_matmul=request.param.split()[0]))
    if "without" in request.param:
        monkeypatch.setattr(cpu_library, "mkl_is_held_back", lambda: False)


def operands(dtype=torch.float32, rows=37):
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape).to(dtype)) for shape in ((1, rows, 50), (70, 50), (70,))]


def errors(inputs, **options):
    exact = [x.detach().double().requires_grad_() for x in inputs]
    outputs = linear(*inputs, **options), torch.nn.functional.linear(*exact)
    upstream = torch.randn_like(outputs[0])
    ours = [outputs[0], *torch.autograd.grad(outputs[0], inputs, upstream)]
    if options.get("in_place"):
        ours[2] = inputs[1].main_grad - 1
    wanted = [outputs[1], *torch.autograd.grad(outputs[1], exact, upstream.double())]
    return [float((a - b).detach().norm() / b.detach().norm().clamp(min=1)) for a, b in zip(ours, wanted, strict=True)]


@pytest.mark.parametrize("rows", [0, 37])
@pytest.mark.parametrize("in_place", [False, True])
def test_outputs_and_gradients_are_torchs(library, in_place, rows):
    inputs = operands(rows=rows)
    inputs[1].main_grad = torch.ones(70, 50)
    assert max(errors(inputs, in_place=in_place)) < 1e-6


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("library", ["onednn", "onednn without the switch", "mixed"], indirect=True)
def test_a_long_sum_is_as_exact_as_a_short_one(library, transposed):
    torch.manual_seed(0)

    def error(terms):
        a, b = (torch.rand(terms, 64).T if transposed else torch.rand(64, terms) for _ in range(2))
        exact = a.double() @ b.double().T + 100
        return (product(a, b, torch.full([64], 100.0)) - exact).norm() / exact.norm()

    assert error(20_001) < 2 * error(1000) < 2e-6


def test_a_bf16_product_is_added_to_every_row_of_a_large_fp32_total():
    torch.manual_seed(0)
    a, b, total = torch.randn(1001, 8).bfloat16(), torch.randn(700, 8).bfloat16(), torch.randn(1001, 700)
    wanted = total + (a @ b.T).float()
    add_product(total, a, b)
    assert torch.equal(total, wanted)


@pytest.mark.parametrize(("form", "of_gradients"), [("e4m3", 0.05), ("hybrid", 0.08)])
def test_fp8_is_as_exact_as_its_mantissas(form, of_gradients):
    """A value with m bits is off by about 0.21 / 2^m, and a product by the root of both sides' squares."""
    output, *gradients, _ = errors(operands(torch.bfloat16), fp8=Fp8(form))
    assert 0.02 < output < 0.05
    assert all(of_gradients / 2 < error < of_gradients for error in gradients)


def test_recomputation_stops_before_the_matmul():
    x, weight, bias = operands()
    with FlopCounterMode(display=False) as counter:
        checkpoint(lambda x: linear(x.sin(), weight, bias), x, use_reentrant=False).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 37 * 50 * 70


@pytest.mark.parametrize("gradients", ["returned", "side by side", "apart"])
@pytest.mark.parametrize("side_by_side", [False, True])
def test_joined_weights_give_what_each_gives_alone(side_by_side, gradients):
    torch.manual_seed(0)
    rows, widths = torch.randn(37, 50, requires_grad=True), [8, 8, 24]
    weights = [torch.nn.Parameter(x if side_by_side else x.clone()) for x in torch.randn(41, 50)[1:].split(widths)]
    for weight, total in zip(weights, torch.ones(40, 50).split(widths), strict=True):
        weight.main_grad = total.clone() if gradients == "apart" else total
    upstream = torch.randn(37, 40)
    with torch.profiler.profile() as profile:
        output = joined_linear(rows, weights, None, in_place=gradients != "returned", fp8=None)
        of_rows, *of_weights = torch.autograd.grad(output, [rows, *weights], upstream)
    if gradients != "returned":
        of_weights = [weight.main_grad - 1 for weight in weights]

    plain = torch.cat([torch.nn.functional.linear(rows, weight) for weight in weights], 1)
    wanted = [plain, *torch.autograd.grad(plain, [rows, *weights], upstream)]
    torch.testing.assert_close([output, of_rows, *of_weights], wanted, rtol=1e-5, atol=1e-5)
    calls = [event.name for event in profile.events()]
    assert calls.count("aten::mm") + calls.count("aten::addmm_") == (5 if gradients == "apart" else 3)
    assert calls.count("aten::cat") == (0 if side_by_side else 2)
