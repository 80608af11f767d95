"""With `fla` or `causal-conv1d` installed, the stock Qwen3.5 still runs on a CPU."""

import functools
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig
from transformers.models.qwen3_5 import modeling_qwen3_5

from megamm.commands.check.reference import reference_steps
from megamm.families.skeleton import auto_class, build_random, build_skeleton
from tests.support import oracle

FUNCTIONS = "causal_conv1d_fn causal_conv1d_update torch_chunk_gated_delta_rule torch_recurrent_gated_delta_rule"
TOKENS = torch.arange(9)[None]


class ReachedThePackage(Exception):
    pass


def as_transformers_5_17_binds(function):
    @functools.wraps(function)
    def wrapped(*args, **kwargs):
        raise ReachedThePackage

    return wrapped


def as_the_kernels_package_binds(function):
    func = as_transformers_5_17_binds(function)

    class Func(torch.nn.Module):
        def forward(self, *args, **kwargs):
            return func(*args, **kwargs)

    return Func()


@pytest.fixture(params=[as_transformers_5_17_binds, as_the_kernels_package_binds])
def folder(request, monkeypatch, tiny):
    oracle.load_model(tiny("qwen3_5"))  # which leaves the bare functions
    for name in FUNCTIONS.split():
        monkeypatch.setattr(modeling_qwen3_5, name, request.param(getattr(modeling_qwen3_5, name)))
    return tiny("qwen3_5")


def plain(folder):
    return auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder)


def generate(model):
    return model.generate(input_ids=TOKENS, max_new_tokens=2, min_new_tokens=2, do_sample=False)


def test_left_alone_transformers_gives_a_cpus_tensors_to_the_package(folder):
    with pytest.raises(ReachedThePackage):
        generate(plain(folder))


@pytest.mark.parametrize("build", [build_skeleton, build_random])
def test_once_megamm_has_built_a_model_it_generates_on_a_cpu_and_a_gpu_keeps_the_package(folder, build):
    build(AutoConfig.from_pretrained(folder))
    found = generate(plain(folder))
    with pytest.raises(ReachedThePackage):
        modeling_qwen3_5.torch_chunk_gated_delta_rule(SimpleNamespace(is_cuda=True))
    assert torch.equal(found, generate(oracle.load_model(folder)))


def test_the_reference_of_megamm_check_runs(folder):
    sample = {"input_ids": TOKENS, "labels": TOKENS}
    ((loss, _),) = reference_steps(folder, [sample], [1], "token", lambda name: False)
    assert loss == pytest.approx(oracle.load_model(folder)(**sample).loss.item())
