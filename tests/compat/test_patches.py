"""Each patch is needed: the run that other tests pass fails without it."""

import functools
import importlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pretrain_vlm
from megamm.compat.grad_norm import l2_norm
from tests.support.launch import launch, words
from tests.support.parity import BASE


def train_without(module, patch, flags, folder):
    owner = importlib.import_module(module)
    assert callable(getattr(owner, patch))
    setattr(owner, patch, lambda *args: None)
    pretrain_vlm.main([*flags, "--megatron-log", str(folder / "megatron.log")])


@pytest.mark.parametrize(
    ("module", "patch", "flags"),
    [
        ("megamm.compat.cpu_device", "run_megatron_on_cpu", ""),
        ("megamm.compat.startup", "skip_native_kernels", ""),
        ("megamm.compat.fsdp", "use_presharded_fsdp", "--use-torch-fsdp2"),
        ("megamm.compat.saving", "save_with", "--save {folder}/saved"),
        ("megamm.training.model_provider", "reduce_after_backward", "--overlap-grad-reduce"),
    ],
)
def test_training_fails_without(tmp_path, tiny, data, module, patch, flags):
    argv = words("--hf-model", tiny("llava"), "--train-data-path", data, BASE, flags.format(folder=tmp_path))
    run = launch(functools.partial(train_without, module, patch, argv), tmp_path)
    assert run.codes == [1]
    assert "megatron/" in run.outputs[0]


def test_importing_megamm_patches_nothing():
    assert not hasattr(torch.zeros, "__wrapped__")
    assert torch.zeros(1).type() == "torch.FloatTensor"


class HostReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten._local_scalar_dense.default
        return function(*args, **(kwargs or {}))


def test_the_gradient_norm_is_accurate_and_never_waits_for_the_device():
    gradients = [torch.randn(size, generator=torch.Generator().manual_seed(0)) for size in (30_000_001, 7, 4096)]
    with HostReads() as reads:
        norm, _ = l2_norm(0, None, [gradients])
    assert reads.count == 0
    assert float(norm) == pytest.approx(float(torch.cat(gradients).double().norm()), rel=1e-6)
