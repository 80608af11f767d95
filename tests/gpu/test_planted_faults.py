"""Faults that a CPU forgives, planted in real training runs. The emulator catches each, and passes its correction."""

import functools

import pytest
import torch
import torch.distributed as dist

import pretrain_vlm
from tests.support import launch
from tests.support.parity import BASE


def weights_on_the_host(planted, batch, token_losses):
    ones = torch.ones(len(token_losses), device="cpu" if planted else token_losses.device)
    return pretrain_vlm.loss_func(batch, token_losses * ones)


def host_tensor_in_a_collective(planted, batch, token_losses):
    dist.all_reduce(ranks := torch.ones(1, device="cpu" if planted else token_losses.device))
    return pretrain_vlm.loss_func(batch, token_losses / ranks.item())


def unawaited_copy(planted, batch, token_losses):
    one = token_losses.new_ones(1).to("cpu", non_blocking=True)
    if not planted:
        torch.cuda.current_stream().synchronize()
    return pretrain_vlm.loss_func(batch, token_losses * one.item())


@pytest.fixture(scope="module")
def flags(tiny, data):
    return "--hf-model", tiny("llava"), "--train-data-path", data, BASE, "--train-iters 1 --global-batch-size 1"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (weights_on_the_host, "Expected all tensors to be on the same device: aten.mul.Tensor at tests/gpu/test_plant"),
        (host_tensor_in_a_collective, "No backend type associated with device type cpu: allreduce_ at tests/gpu/test_"),
        (unawaited_copy, "nan"),
    ],
)
def test_the_emulator_catches_what_a_cpu_forgives(emulator, tmp_path, flags, fault, message):
    planted, corrected = functools.partial(fault, True), functools.partial(fault, False)
    on_cpu = launch.train(tmp_path, *flags, loss_func=planted).succeeded()
    caught = emulator.start(*flags, loss_func=planted)
    assert caught.codes == [1] and message in caught.outputs[0], caught.outputs[0]
    loss = emulator.train(*flags, loss_func=corrected).steps[0]["loss"]
    assert loss == pytest.approx(on_cpu.steps[0]["loss"], rel=1e-5)
