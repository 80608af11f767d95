"""A sigmoid router's losses and its balancing bias, held to Megatron's own functions on plain HF's logits."""

import functools
import itertools

import pytest
import torch
from safetensors.torch import load_file

from megamm.errors import UserError
from megamm.families import Family
from megamm.flags.parser import parse_flags
from megamm.hf.source import open_source
from megamm.models.layers.experts import prepare_experts
from megamm.parallel.layout import Layout
from tests.support import oracle
from tests.support.conversations import TEXT_ONLY, write_conversations
from tests.support.frozen_step import FROZEN_STEP, assert_matches, train_frozen
from tests.support.launch import command, train
from tests.support.layouts import FULL, INTERLEAVED, cp, ep, pp, tp
from tests.support.objectives import objective_of
from tests.support.tensors import assert_identical

from megatron.core.transformer.moe import moe_utils

MOVING = "--moe-router-enable-expert-bias --moe-router-bias-update-rate 0.03"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_conversations(tmp_path_factory.mktemp("text") / "data.jsonl", TEXT_ONLY)


def routed(model, samples):
    """Returns the cross-entropy, and for each router its (logits, weights, chosen experts) of each sample."""
    seen = {module: [] for name, module in model.named_modules() if name.endswith("mlp.gate")}
    hooks = [one.register_forward_hook(lambda one, args, output: seen[one].append(output)) for one in seen]
    ce = sum(oracle.weighted_losses(model, samples))
    for hook in hooks:
        hook.remove()
    return ce, seen


def megatrons_losses(model, samples):
    ce, seen = routed(model, samples)
    balance = []
    for logits, _, _ in itertools.chain(*seen.values()):
        chosen, scores = moe_utils.compute_routing_scores_for_aux_loss(logits, 2, "sigmoid")
        loss = moe_utils.switch_load_balancing_loss_func(scores, chosen.sum(0), len(logits), 2, 8, 1.0)
        balance += [2 * loss] * len(logits)  # transformers does not divide by the experts that a token takes.
    aux = sum(balance) / len(balance)
    z = sum(moe_utils.z_loss_func(torch.cat([logits for logits, _, _ in layer]), 1.0) for layer in seen.values())
    return {"loss": ce + 0.5 * aux + 0.1 * z, "ce_loss": ce, "aux_loss": aux, "z_loss": z}


@pytest.mark.parametrize("flags", [f"{tp(2)} {cp(2)} {ep(2)} --moe-router-dtype fp64", f"{pp(2)} {INTERLEAVED} {FULL}"])
def test_the_balance_loss_and_the_z_loss_are_megatrons_in_any_layout(tmp_path, tiny, text, flags):
    folder = tiny("deepseek_v3")
    run = train_frozen(tmp_path, folder, text, flags, "--moe-aux-loss-coeff 0.5 --moe-z-loss-coeff 0.1", ranks=4)
    model = oracle.load_model(folder)
    losses = functools.partial(megatrons_losses, model)
    assert_matches(run, oracle.load_samples(folder, text), dict(model.named_parameters()), losses)


def biases(folder):
    return {key: x for key, x in load_file(folder / "model.safetensors").items() if key.endswith("correction_bias")}


def test_the_bias_moves_by_each_whole_steps_counts_and_is_resumed_and_exported(tmp_path, tiny, text):
    folder, saved = tiny("deepseek_v3"), tmp_path / "saved"
    inputs = ("--hf-model", folder, "--train-data-path", text, "--valid-data-path", text, "--eval-interval 1")
    same = (*inputs, FROZEN_STEP, MOVING, "--train-iters 3 --save", saved, "--load", saved)
    first = train(tmp_path, *same, pp(2), FULL, "--exit-interval 2", ranks=2).succeeded()
    rest = train(tmp_path, *same, tp(2), ep(2), "--export-hf", tmp_path / "export", ranks=2).succeeded()

    model, stream = oracle.load_model(folder), itertools.cycle(oracle.load_samples(folder, text))
    assert len(first.steps + rest.steps) == 3
    for line in first.steps + rest.steps:
        with torch.no_grad():
            ce, seen = routed(model, list(itertools.islice(stream, line["samples"])))
        assert line["loss"] == pytest.approx(float(ce), rel=1e-5)
        for router, outputs in seen.items():
            counts = torch.cat([chosen for *_, chosen in outputs]).flatten().bincount(minlength=8)
            router.e_score_correction_bias += 0.03 * torch.sign(counts.double().mean() - counts).float()
    exported = biases(tmp_path / "export")
    assert len(exported) == 3
    for key, bias in exported.items():
        assert torch.equal(bias, model.get_buffer(key))
    command(tmp_path, "export --load", saved, "--output", tmp_path / "converted").succeeded()
    assert_identical(tmp_path / "converted", tmp_path / "export")


def test_in_bf16_a_bias_keeps_its_fp32_values_through_training_and_the_export(tmp_path, tiny, text):
    flags = "--bf16 --lr 1e-2 --weight-decay 0.5 --moe-router-dtype fp32 --export-dtype bfloat16"
    train_frozen(tmp_path, tiny("afmoe"), text, flags)
    before, after = (load_file(folder / "model.safetensors") for folder in (tiny("afmoe"), tmp_path / "export"))
    kept = [key for key, x in after.items() if x.dtype == torch.float32]
    assert kept == [key for key in before if key.endswith("expert_bias")] != []
    assert all(torch.equal(before[key], after[key]) for key in kept)


def test_the_balance_loss_is_on_by_default_only_where_the_models_forward_has_one(tiny):
    for name, wanted in (("gpt_oss", 0.25), ("llama4_text", 0)):
        source = open_source(str(tiny(name, router_aux_loss_coef=0.25)))
        assert objective_of(parse_flags([]), source).coefficients == {"aux_loss": wanted}


@pytest.mark.parametrize(
    ("name", "flags", "reason"),
    [
        ("llama", "--moe-z-loss-coeff 1", "needs a mixture of experts"),
        ("llama", "--moe-router-dtype fp32", "needs a mixture of experts"),
        ("qwen3_moe", MOVING, "needs routers with a balancing bias"),
        ("deepseek_v3", f"{MOVING} --lora-rank 2", "saves only what it trains on top"),
    ],
)
def test_a_flag_that_could_not_act_is_refused(tiny, name, flags, reason):
    with pytest.raises(UserError, match=reason):
        objective_of(parse_flags(flags.split()), open_source(str(tiny(name))))


def test_check_proves_the_routers_losses_and_lists_the_bias_update_as_not_checked(tmp_path, tiny):
    flags = f"--moe-aux-loss-coeff 0.5 --moe-z-loss-coeff 0.1 --moe-router-dtype fp32 {MOVING}"
    output = command(tmp_path, "check --hf-model", tiny("deepseek_v3"), flags).succeeded().outputs[0]
    (unchecked,) = (line for line in output.splitlines() if line.startswith("It does not check"))
    assert "--moe-router-enable-expert-bias" in unchecked
    assert "-loss-coeff" not in unchecked


def test_the_routers_dtype_reaches_its_matmul_and_the_experts_weights(tiny):
    model = oracle.load_model(tiny("qwen3_moe"), dtype=torch.bfloat16)
    router, rows = model.model.layers[0].mlp.gate, torch.randn(5, 32).bfloat16()
    prepare_experts(model, Family((), decoder="model"), torch.distributed.ProcessGroup(0, 1), Layout(), "fp32")
    logits, weights, _ = router(rows)
    assert torch.equal(logits, torch.nn.functional.linear(rows.float(), router.weight.float()))
    assert weights.dtype == torch.float32
