"""What activation offload moves, and what autograd gets back."""

import copy
import weakref

import pytest
import torch
from torch import nn

from megamm.config.overlap import OffloadFlags
from megamm.config.parallel import RecomputeFlags
from megamm.models.offload import pages
from megamm.models.offload.copier import Copier
from megamm.models.offload.layers import Offloader
from megamm.models.recompute import recompute_together

ROWS, WIDTH = 40, 16
ACTIVATION = ROWS * WIDTH * 4


class Layer(nn.Module):
    """Saves its input, three views of one product, and its weight both as a view and detached."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2 * WIDTH, WIDTH) / 4)

    def forward(self, x):
        both = x @ self.weight.T
        self.made = weakref.ref(both.untyped_storage())
        gate, up = both.chunk(2, 1)
        return gate * up + both.T.sin().T @ self.weight.detach()


class CountingCopier(Copier):
    sent = 0

    def send(self, storages):
        self.sent += sum(len(one.on_device) for one in storages)
        super().send(storages)


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(pages, "PAGE_BYTES", 1024)  # so that each tensor lies on several


def offloaded(plain, least_values=0, recomputed=False):
    layers, copier = copy.deepcopy(plain), CountingCopier(torch.device("cpu"))
    offloader = Offloader(copier, least_values)
    for layer in layers:
        if recomputed:
            recompute_together([layer])
        offloader.surround(layer, moves=layer is not layers[-1])
    return layers, copier


def three_layers():
    torch.manual_seed(0)
    return nn.Sequential(Layer(), Layer(), Layer())


def rows():
    return torch.randn(ROWS, WIDTH, requires_grad=True)


@pytest.mark.parametrize(
    ("options", "sent_by_a_layer"),
    [({}, 3 * ACTIVATION), ({"least_values": ROWS * WIDTH + 1}, 2 * ACTIVATION), ({"recomputed": True}, ACTIVATION)],
)
def test_each_storage_goes_once_and_no_weight_goes_with_micro_batches_in_flight(options, sent_by_a_layer):
    plain, inputs = three_layers(), [rows() for _ in range(3)]
    layers, copier = offloaded(plain, **options)
    for model in (plain, layers):
        for output in [model(x) for x in inputs]:
            output.sum().backward()
    assert copier.sent == len(inputs) * 2 * sent_by_a_layer
    assert all(torch.equal(a.weight.grad, b.weight.grad) for a, b in zip(layers, plain, strict=True))


def test_the_memory_is_freed_and_a_view_comes_back_with_its_strides():
    layers, _ = offloaded(three_layers())
    first = layers[0](rows())
    output = layers[1:](first)
    assert [layer.made() is None for layer in layers] == [True, True, False]
    product = first.grad_fn.next_functions[0][0]
    gate, up = product._saved_self, product._saved_other
    assert (gate.stride(), up.stride(), up.data_ptr() - gate.data_ptr()) == ((2 * WIDTH, 1), (2 * WIDTH, 1), 4 * WIDTH)
    output.sum().backward()


def test_a_recomputed_layer_lets_go_of_its_input():
    layers, _ = offloaded(three_layers(), recomputed=True)
    hidden = layers[0](rows())
    storage = weakref.ref(hidden.untyped_storage())
    hidden = layers[1:](hidden)
    assert storage() is None
    hidden.sum().backward()


def test_later_steps_take_no_more_host_memory(monkeypatch):
    (layers, _), taken, empty = offloaded(three_layers()), [], torch.empty

    def counted(*args, **kwargs):
        if "pin_memory" in kwargs:
            taken.append(args)
        return empty(*args, **kwargs)

    monkeypatch.setattr(torch, "empty", counted)
    for _ in range(5):
        layers(rows()).sum().backward()
    assert len(taken) == 2 * 3 * ACTIVATION // pages.PAGE_BYTES


@pytest.mark.parametrize(
    ("layers", "together", "is_last_stage", "moved"),
    [(2, None, True, [[0], [1]]), (1, 2, True, [[0, 1]]), (9, 2, True, [[0, 1]]), (9, 2, False, [[0, 1], [2, 3]])],
)
def test_a_recomputed_run_goes_whole_and_the_models_last_run_stays(layers, together, is_last_stage, moved):
    recompute = RecomputeFlags(granularity="full", num_layers=together) if together else RecomputeFlags()
    assert OffloadFlags(layers=layers).divide([0, 1, 2, 3], recompute, is_last_stage)[0] == moved
