"""Muon gives the weights of a plain fp32 reference in every layout, and resumes."""

import itertools

import pytest
import torch
from safetensors.torch import load_file

from tests.support import oracle
from tests.support.adapters import load_adapter, save_adapter, trained_parameters
from tests.support.launch import train
from tests.support.layouts import HYBRID, INTERLEAVED, OVERLAPPED, SHARDED, SP, UNPACKED, ep, pp, tp
from tests.support.parity import (
    BASE,
    assert_close_per_tensor,
    assert_parity,
    assert_same_steps,
    assert_same_update,
    expect,
)
from tests.support.plain_muon import QUINTIC, PlainMuon, takes
from tests.support.tensors import assert_identical

MUON = "--optimizer muon"
OTHER_SETTINGS = (
    "--muon-nesterov --muon-momentum 0.8 --muon-scale-mode unit_rms_norm --muon-extra-scale-factor 3 "
    "--muon-num-ns-steps 6"
)
OTHERS = {
    "nesterov": True,
    "momentum": 0.8,
    "scale": "unit_rms_norm",
    "extra": 3,
    "coefficients": [*QUINTIC, QUINTIC[0]],
}
CASES = {
    "megatrons-defaults": ("qwen3_vl_moe", 1, "", {}),
    "tp3-padded-heads-and-a-fused-gate": ("glm4v", 3, f"{tp(3)} {SP} {OTHER_SETTINGS}", {"muon": OTHERS}),
    "pp2-tied-with-rates": (
        "qwen2_5_vl",
        2,
        f"{pp(2)} {INTERLEAVED} --freeze projector --component-lr vision=3e-4",
        {"frozen": ("projector",), "rates": {"vision": 3e-4}},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_update_is_plain_muons(tmp_path, tiny, data, name):
    family, ranks, flags, recipe = CASES[name]
    assert_parity(tmp_path, tiny(family), data, f"{MUON} {flags}", ranks, steps=2, **{"muon": {}} | recipe)


def test_flat_ranges_of_tp2_ep2_give_the_plain_update_of_the_same_gradients(tmp_path, tiny, data):
    """The gradient of one of its matrices is nearly singular. There the iteration magnifies rounding 500-fold."""
    model, export = tiny("qwen3_5_moe"), tmp_path / "export"
    inputs = ("--hf-model", model, "--train-data-path", data, "--export-hf", export, BASE, "--train-iters 3")
    layout = f"{tp(2)} {ep(2)} {OVERLAPPED} {UNPACKED}"
    run = train(tmp_path, *inputs, MUON, layout, ranks=4, record=(1, 2, 3), reuse=True).succeeded()
    assert_same_steps(run, expect(model, data, tuple(line["samples"] for line in run.steps), muon={})[0])

    parameters = dict((plain := oracle.load_model(model)).named_parameters())
    groups = [
        {"params": [x], "muon": takes(plain, name), "lr": 1e-3, "weight_decay": 0.1 * (x.ndim > 1)}
        for name, x in parameters.items()
    ]
    update = PlainMuon(groups)
    for step in (1, 2, 3):
        for name, gradient in run.gradients(step).items():
            parameters[name].grad = gradient
        update.step()
    assert_same_update(model, export, plain)


def test_each_experts_lora_factors_are_matrices_of_their_own(tmp_path, tiny, data):
    model, experts = tiny("qwen3_vl_moe"), {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    save_adapter(model, tmp_path / "adapter", **experts)
    inputs = ("--hf-model", model, "--train-data-path", data, "--lora-load", tmp_path / "adapter")
    flags = (BASE, MUON, ep(2), SHARDED, "--train-iters 1 --weight-decay 0 --clip-grad 0 --export-hf", tmp_path / "out")
    (step,) = train(tmp_path, *inputs, *flags, ranks=2, reuse=True).succeeded().steps

    adapted = load_adapter(model, tmp_path / "adapter")
    factors = trained_parameters(adapted)
    before = {name: factor.detach().clone() for name, factor in factors.items()}
    samples = list(itertools.islice(itertools.cycle(oracle.load_samples(model, data)), step["samples"]))
    sum(oracle.weighted_losses(adapted, samples)).backward()
    split = {"A": lambda a: a.unflatten(0, (-1, 4)), "B": lambda b: b.unflatten(1, (4, -1)).permute(2, 0, 1)}
    settings = {"muon": True, "lr": 1e-3, "weight_decay": 0}
    PlainMuon([{"params": [x], "experts": split[name[-1]], **settings} for name, x in factors.items()]).step()
    ours = trained_parameters(load_adapter(model, tmp_path / "out"))
    changes = ({name: one[name].detach() - before[name] for name in before} for one in (ours, factors))
    assert_close_per_tensor(*changes, 1e-3, 1e-4)


def test_hybrid_fsdp_with_ep2_resumes_on_one_rank_but_not_with_another_optimizer(tmp_path, tiny, data):
    model, saved, muon = tiny("qwen3_vl_moe"), tmp_path / "saved", f"{MUON} --moe-router-skip-muon"
    flags = ("--hf-model", model, "--train-data-path", data, BASE, "--train-iters 3")
    layout = f"{HYBRID} --expert-num-distributed-optimizer-instances 1 {ep(2)} --exit-interval 2 --save"
    first = train(tmp_path, *flags, muon, layout, saved, ranks=4, reuse=True).succeeded()
    flags += ("--load", saved)
    rest = train(tmp_path, *flags, muon, "--export-hf", tmp_path / "export").succeeded()
    samples = tuple(line["samples"] for line in first.steps + rest.steps)
    assert_same_update(model, tmp_path / "export", expect(model, data, samples, muon={"routers": False})[1])
    train(tmp_path, *flags).refused("was trained with --optimizer muon", "--no-load-optim")


def test_in_bf16_it_resumes_bit_for_bit_and_stays_near_fp32(tmp_path, tiny, data):
    model, saved = tiny("qwen2_5_vl"), tmp_path / "saved"
    flags = ("--hf-model", model, "--train-data-path", data, BASE, MUON, SHARDED, "--bf16 --train-iters 3")
    outputs = ("--save", saved, "--save-interval 2 --export-hf", tmp_path / "whole")
    whole = train(tmp_path, *flags, *outputs, ranks=2, reuse=True).succeeded().steps
    train(tmp_path, *flags, "--load", saved, "--ckpt-step 2 --export-hf", tmp_path / "resumed", ranks=2).succeeded()
    assert_identical(tmp_path / "resumed", tmp_path / "whole")

    _, trained = expect(model, data, tuple(line["samples"] for line in whole), muon={})
    key, name = "model.layers.1.mlp.up_proj.weight", "model.language_model.layers.1.mlp.up_proj.weight"
    before, after = (load_file(folder / "model.safetensors")[key] for folder in (model, tmp_path / "whole"))
    wanted = trained.get_parameter(name).detach() - before
    assert torch.dist(after - before, wanted) < 0.1 * wanted.norm()
