"""With `fla` or `causal-conv1d` installed, the stock Qwen3.5 still runs on a CPU."""

import functools

import pytest
import torch
from transformers import AutoConfig
from transformers.models.qwen3_5 import modeling_qwen3_5

from megamm.compat.stock_kernels import use_torch_linear_attention
from megamm.families.skeleton import auto_class, build_random
from megamm.hf.source import open_source
from megamm.objectives.plain.model import PlainModel
from megamm.replies.stock.model import load_model, open_weights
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


def test_a_model_generates_on_a_cpu_and_the_others_keep_the_package(folder):
    found = generate(use_torch_linear_attention(plain(folder)))
    with pytest.raises(ReachedThePackage):
        generate(plain(folder))
    assert torch.equal(found, generate(oracle.load_model(folder)))


def test_a_random_model_and_the_one_that_labels_run_on_a_cpu(folder):
    source = open_source(str(folder))
    generate(build_random(source.config))
    found = generate(load_model(source, open_weights(source)[0], torch.device("cpu"), torch.float32, sharded=False))
    assert torch.equal(found, generate(oracle.load_model(folder)))


def test_the_reference_of_megamm_check_runs(folder):
    sample = {"input_ids": TOKENS, "labels": TOKENS}
    loss = PlainModel(open_source(str(folder)), encoder=None).hf(**sample).loss.item()
    assert loss == pytest.approx(oracle.load_model(folder)(**sample).loss.item())
