"""Muon gives the weights of a plain fp32 reference in every layout, and resumes."""

import itertools
import os
import signal
import time

import pytest
import torch
from safetensors.torch import load_file
from transformers import Gemma3Config
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector
from transformers.models.jetmoe.modeling_jetmoe import JetMoeParallelExperts

import pretrain_vlm
from megamm.training.optimizers.muon.matrices import muon_matrices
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

from megatron.training.callbacks import Callback
from megatron.training.global_vars import get_signal_handler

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


def updated_by(model, gradients_of_steps):
    """Returns the plain model after plain Muon's steps. A parameter without a gradient is left alone."""
    parameters = dict((plain := oracle.load_model(model)).named_parameters())
    groups = [
        {"params": [x], "muon": takes(plain, name), "lr": 1e-3, "weight_decay": 0.1 * (x.ndim > 1)}
        for name, x in parameters.items()
    ]
    update = PlainMuon(groups)
    for gradients in gradients_of_steps:
        for name, parameter in parameters.items():
            parameter.grad = gradients.get(name)
        update.step()
    return plain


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

    assert_same_update(model, export, updated_by(model, map(run.gradients, (1, 2, 3))))


class SignalsTheRank(Callback):
    """A stage runs in a child of the rank, and a scheduler may signal the rank alone."""

    def __init__(self):
        self._rank = os.getpid()

    def on_train_step_start(self, context):
        os.kill(self._rank, signal.SIGUSR1)
        while not any(get_signal_handler().signals_received()):
            time.sleep(0.01)


def signalled(argv, callbacks):
    pretrain_vlm.main(argv, callbacks=[*callbacks, SignalsTheRank()])


def test_a_chosen_signal_stops_a_stage_and_the_next_unfreezes_a_part_with_a_skipped_step(tmp_path, tiny, data):
    model, saved, export = tiny("llava"), tmp_path / "saved", tmp_path / "export"
    flags = ("--hf-model", model, "--train-data-path", data, "--save", saved, "--load", saved, "--export-hf", export)
    flags += (BASE, MUON, "--global-batch-size 2 --exit-signal SIGUSR1 --iterations-to-skip 3 --freeze vision language")
    flags += ("""--train-stages '{"2": {"freeze": ["vision"]}}'""",)
    first = train(tmp_path, *flags, main=signalled, record=[1], timeout=60).succeeded()
    assert "stopped after step 1 of 4" in first.outputs[0]
    rest = train(tmp_path, *flags, record=(2, 4)).succeeded()
    gradients = [first.gradients(1), rest.gradients(2), rest.gradients(4)]
    assert ["lm_head.weight" in step for step in gradients] == [False, False, True]
    assert_same_update(model, export, updated_by(model, gradients))


def test_stacks_and_bare_weights_are_told_apart_by_what_they_compute():
    sizes = {"text_config": {"hidden_size": 8}, "vision_config": {"hidden_size": 4, "num_attention_heads": 2}}
    model = torch.nn.ModuleDict(
        {
            "experts": JetMoeParallelExperts(num_experts=2, input_size=3, output_size=5),
            "projector": Gemma3MultiModalProjector(Gemma3Config(**sizes)),
            "attention": torch.nn.MultiheadAttention(4, 2),
            "taps": torch.nn.ParameterDict({"static_weight": torch.zeros(3, 4)}),
            "head": torch.nn.Linear(4, 9),
        }
    )
    found = muon_matrices(model, "head", skip_routers=False)
    assert {name: [one.outputs_and_inputs for one in matrices] for name, matrices in found.items()} == {
        "experts.weight": [(5, 3), (5, 3)],
        "projector.mm_input_projection_weight": [(8, 4)],
        "attention.in_proj_weight": [(12, 4)],
        "attention.out_proj.weight": [(4, 4)],
    }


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
