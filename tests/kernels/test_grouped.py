"""The experts' linear layer, against one plain product an expert."""

import pytest
import torch
import torch.nn.functional as F

from megamm.kernels import choice
from megamm.kernels.choice import Kernels
from megamm.kernels.grouped import Groups, grouped_linear


def leaving_garbage(left, right, *, offs, stock=F.grouped_mm):
    """As on an SM100, where an empty group's product is never written (pytorch#172439)."""
    output = stock(left, right, offs=offs)
    if right.ndim == 2:
        output[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan
    return output


@pytest.mark.parametrize("counts", [[0, 5, 0, 1, 9, 0], [0, 1], [0, 0]], ids=["some-empty", "one-row", "no-rows"])
@pytest.mark.parametrize("widths", [(8, 12), (3, 12), (8, 5)], ids=["aligned", "odd-outputs", "odd-inputs"])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("at_once", [False, True])
def test_outputs_and_gradients_are_torchs_and_an_empty_experts_is_zero(monkeypatch, at_once, in_place, widths, counts):
    monkeypatch.setattr(choice, "_active", Kernels(grouped_matmul=at_once))
    monkeypatch.setattr(F, "grouped_mm", leaving_garbage)
    torch.manual_seed(0)
    rows, weights = (torch.nn.Parameter(torch.randn(x)) for x in [(sum(counts), widths[1]), (len(counts), *widths)])
    weights.main_grad, weights.grad_added_to_main_grad = torch.ones_like(weights), False
    upstream = torch.randn(sum(counts), widths[0])

    output = grouped_linear(rows, weights, Groups(torch.tensor(counts).cumsum(0).int()), in_place)
    of_rows, of_weights = torch.autograd.grad(output, (rows, weights), upstream)
    assert weights.grad_added_to_main_grad == (in_place and widths == (8, 12))
    if not weights.grad_added_to_main_grad:  # as Megatron's hook does
        weights.main_grad += of_weights

    plain = torch.cat(list(map(F.linear, rows.split(counts), weights)))
    wanted = [plain, *torch.autograd.grad(plain, (rows, weights), upstream)]
    torch.testing.assert_close([output, of_rows, weights.main_grad - 1], wanted)
    assert (weights.main_grad[0] == 1).all()
