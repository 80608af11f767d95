"""The emulator's own rules, on which the other tests and the count of launches rely."""

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

from tests.support.emulated_gpu import tally
from tests.support.emulated_gpu.tally import COMPILATION, GRAPH_BREAK, LAUNCH, PAGEABLE_COPY, TALLY, WAIT


def places():
    x, host = torch.ones(3, device="cuda", requires_grad=True), torch.ones(3, requires_grad=True)
    assert x[1:].exp().is_cuda and torch.zeros_like(x).is_cuda and not x.cpu().is_cuda
    with torch.device("cuda"):
        assert torch.ones(1).is_cuda and torch.tensor([1]).is_cuda and not torch.ones(1, device="cpu").is_cuda
    assert not torch.nn.functional.one_hot(torch.arange(3)).is_cuda
    (x[:2].sum() * torch.tensor(2.0) + host.cuda().sum()).backward()
    assert x.grad.is_cuda and not host.grad.is_cuda
    for mixed in (lambda: x + host, lambda: host[x.long()], lambda: torch.stack([x.sum(), host.sum()])):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    with pytest.raises(TypeError, match="numpy"):
        x.detach().numpy()


def copies():
    x, side = torch.ones(3, device="cuda"), torch.cuda.Stream()
    early = side.record_event()
    with torch.cuda.stream(side):
        made, filled = x.to("cpu", non_blocking=True), torch.zeros(3, pin_memory=True).copy_(x, non_blocking=True)
    late = side.record_event()
    early.synchronize()
    torch.cuda.current_stream().synchronize()
    assert made.isnan().all() and filled.isnan().all()
    late.synchronize()
    assert made.tolist() == filled.tolist() == [1, 1, 1]


def counts():
    layer, x = torch.nn.Linear(4, 4, bias=False).cuda(), torch.ones(2, 4, device="cuda", requires_grad=True)
    tally.label_module(layer, "layer")
    layer(x.exp()).sin().sum().backward()
    assert TALLY.count(LAUNCH, "layer forward") == {"mm": 1} and TALLY.count(LAUNCH, "layer backward")["mm"] == 2
    assert "cos" in TALLY.count(LAUNCH) and "cos" not in TALLY.count(LAUNCH, "layer backward")
    with tally.label("reads"):
        x.sum().item(), x[x > 0], torch.ones(1).cuda()
        torch.ones(1).cuda(non_blocking=True), torch.ones(1).pin_memory().cuda(non_blocking=True)
    assert TALLY.count(WAIT, "reads") == {"item": 1, "boolean index": 1, "blocking copy": 1}
    assert TALLY.count(PAGEABLE_COPY, "reads").total() == 1
    assert all(line.startswith("tests/gpu/test_emulator.py:") for line in TALLY.count(WAIT, "reads", by="line"))


def limits():
    def attend(width, dtype, longest):
        x = torch.ones(4, 1, width, dtype=dtype, device="cuda")
        starts = torch.tensor([0, 4], dtype=torch.int32, device="cuda")
        return varlen_attn(x, x, x, starts, starts, longest, longest)

    assert attend(8, torch.bfloat16, 4).eq(1).all()
    for wrong, message in [
        ((8, torch.float32, 4), "only bf16"),
        ((264, torch.bfloat16, 4), "no heads of 264"),
        ((8, torch.bfloat16, 3), "longest sequence"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            attend(*wrong)


@pytest.mark.parametrize("rule", [places, copies, counts, limits])
def test_the_emulator_keeps_cudas_rules(emulator, rule):
    emulator.call(rule)


def product(x, y):
    return x.sin() * y + torch.ones(x.shape, device=x.device)


def broken(x):
    torch._dynamo.graph_break()
    return x.sin()


def compile_regions():
    compiled, x = torch.compile(product, dynamic=False), torch.ones(3, device="cuda", requires_grad=True)
    compiled(x, x).sum().backward()
    launches = TALLY.count(LAUNCH)
    assert x.grad.is_cuda and launches["compiled product"] == launches["compiled product backward"] == 1
    assert not {"sin", "cos"} & set(launches)
    with pytest.raises(RuntimeError, match="same device"):
        compiled(x, torch.ones(3))
    assert TALLY.count(COMPILATION) == {"product": 2} and not TALLY.count(GRAPH_BREAK)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(broken, fullgraph=True)(x)
    assert torch.compile(broken)(x).is_cuda and TALLY.count(GRAPH_BREAK)["broken"]


def test_a_traced_region_is_checked_and_counted_as_a_whole(emulator):
    emulator.call(compile_regions, trace=True)
