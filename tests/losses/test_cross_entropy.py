import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megamm.losses import memory
from megamm.losses.cross_entropy import linear_cross_entropy
from megamm.losses.head import Head
from tests.support.oldest import missed_by_torch_2_11


class LargestTensor(TorchDispatchMode):
    elements = products = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        if function.__name__.startswith(("mm.", "addmm")):
            self.products += args[-2].numel() * args[-1].shape[1]
        return result


@pytest.mark.parametrize("tokens", [0, 1, 1500])
def test_losses_and_gradients_equal_those_of_full_logits(tokens):
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, 8, requires_grad=True), torch.randn(7001, 8, requires_grad=True)
    targets, upstream = torch.randint(7001, (tokens,)), torch.randn(tokens)
    with LargestTensor() as largest:
        losses = linear_cross_entropy(hidden, Head.whole(weight), targets)
        gradients = torch.autograd.grad(losses, (hidden, weight), upstream)
    wanted = torch.nn.functional.cross_entropy(hidden.double() @ weight.double().T, targets, reduction="none")
    torch.testing.assert_close(losses, wanted.float())
    assert largest.elements <= 2**21 < 1500 * 7001
    exact_hidden, exact_weight = torch.autograd.grad(wanted, (hidden, weight), upstream.double())
    assert (gradients[1] - exact_weight).norm() <= 1e-6 * exact_weight.norm()
    with missed_by_torch_2_11("loses more than that in its own fp32 matmul over the vocabulary"):
        assert (gradients[0] - exact_hidden).norm() <= 1e-6 * exact_hidden.norm()


@pytest.mark.parametrize(("mebibytes", "matmuls"), [(1, 4), (256, 3)])
def test_logits_are_kept_or_cut_finer_by_the_memory_at_hand(monkeypatch, mebibytes, matmuls):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 4 * mebibytes * 2**20)
    hidden, weight = torch.randn(256, 8, requires_grad=True), torch.randn(7001, 8, requires_grad=True)
    with LargestTensor() as largest:
        linear_cross_entropy(hidden, Head.whole(weight), torch.randint(7001, (256,))).sum().backward()
    assert round(largest.products / (256 * 7001 * 8)) == matmuls
    assert 12 * largest.elements <= mebibytes * 2**20
