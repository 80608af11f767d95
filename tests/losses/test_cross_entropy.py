import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megamm.losses.cross_entropy import linear_cross_entropy


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("tokens", [0, 1, 1500])
def test_losses_and_gradients_equal_those_of_full_logits(tokens):
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, 8, requires_grad=True), torch.randn(7001, 8, requires_grad=True)
    targets, upstream = torch.randint(7001, (tokens,)), torch.randn(tokens)
    with LargestTensor() as largest:
        losses = linear_cross_entropy(hidden, weight, targets)
        gradients = torch.autograd.grad(losses, (hidden, weight), upstream)
    wanted = torch.nn.functional.cross_entropy(hidden.double() @ weight.double().T, targets, reduction="none")
    torch.testing.assert_close(losses, wanted.float())
    for ours, exact in zip(gradients, torch.autograd.grad(wanted, (hidden, weight), upstream.double()), strict=True):
        assert (ours - exact).norm() <= 1e-6 * exact.norm()
    assert largest.elements <= 2**21 < 1500 * 7001
