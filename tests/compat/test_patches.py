"""Each patch is needed: the run that other tests pass fails without it."""

import functools
import importlib

import pytest
import torch

import pretrain_vlm
from megamm.compat.grad_norm import _l2_norm
from tests.support.launch import launch, words
from tests.support.parity import BASE

from megatron.core.utils import local_multi_tensor_l2_norm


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
        ("megamm.training.model_provider", "reduce_after_backward", "--overlap-grad-reduce"),
    ],
)
def test_training_fails_without(tmp_path, tiny, data, module, patch, flags):
    argv = words("--hf-model", tiny("llava"), "--train-data-path", data, BASE, flags)
    run = launch(functools.partial(train_without, module, patch, argv), tmp_path)
    assert run.codes == [1]
    assert "megatron/" in run.outputs[0]


def test_importing_megamm_patches_nothing():
    assert not hasattr(torch.zeros, "__wrapped__")
    assert torch.zeros(1).type() == "torch.FloatTensor"


def test_the_norm_of_a_large_gradient_is_accurate_where_megatrons_fallback_is_not(monkeypatch):
    gradient = torch.randn(30_000_000, generator=torch.Generator().manual_seed(0))
    exact = float(gradient.double().norm())
    assert float(_l2_norm(0, None, [[gradient]])[0]) == pytest.approx(exact, rel=1e-6)
    create = torch.tensor
    monkeypatch.setattr(torch, "tensor", lambda data, device=None, **options: create(data, **options))
    assert float(local_multi_tensor_l2_norm(0, None, [[gradient]], False)[0]) != pytest.approx(exact, rel=1e-4)
