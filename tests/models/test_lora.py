"""LoRA gives the numbers of plain PEFT, and its files are PEFT's."""

import json
import shutil

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from megamm.checkpoint.megatron_checkpoint import find_checkpoint
from megamm.errors import UserError
from megamm.flags.parser import parse_flags
from megamm.hf.source import open_source
from tests.support import oracle
from tests.support.adapters import DECODER, load_adapter, save_adapter, trained_parameters
from tests.support.conversations import TEXT_ONLY, write_conversations, write_rows
from tests.support.frozen_step import SHUFFLED, assert_matches, train_frozen
from tests.support.launch import command, train, words
from tests.support.layouts import (
    EP_OVERLAP,
    FSDP,
    FULL,
    INTERLEAVED,
    OFFLOAD,
    OVERLAPPED,
    SELECTIVE,
    SHARDED,
    SP,
    TP_OVERLAP,
    UNPACKED,
    cp,
    ep,
    pp,
    tp,
)
from tests.support.objectives import objective_of
from tests.support.parity import assert_close_per_tensor, load_weights
from tests.support.tensors import assert_identical

from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback

EVERYWHERE = {"target_modules": DECODER + r"|.*visual.blocks.*(qkv|fc1|up_proj)", "modules_to_save": ["merger"]}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
UNEVEN = {"rank_pattern": {"q_proj": 3}, "alpha_pattern": {"o_proj": 5}, "use_rslora": True}


@pytest.mark.parametrize(
    ("name", "settings", "ranks", "flags"),
    [
        ("qwen2_5_vl", EVERYWHERE | UNEVEN, 1, FULL),
        ("qwen2_5_vl", EVERYWHERE, 3, f"{tp(3)} {SELECTIVE}"),
        ("qwen2_5_vl", EVERYWHERE, 2, f"{FSDP} {UNPACKED}"),
        ("glm4v", {}, 4, f"{tp(2)} {SP} {pp(2)} {INTERLEAVED} {FULL}"),
        ("qwen3_vl", EVERYWHERE | UNEVEN, 2, f"{tp(2)} {TP_OVERLAP} --tp-regather {UNPACKED} {OFFLOAD}"),
        ("qwen3_5_moe", EXPERTS | {"target_modules": ".*shared_expert.*proj"}, 2, f"{ep(2)} {EP_OVERLAP} {OFFLOAD}"),
        ("qwen3_5_moe", EXPERTS, 4, f"{tp(2)} {cp(2)} {ep(2)}"),
        ("qwen3_vl_moe", EXPERTS | EVERYWHERE, 2, f"{ep(2)} {OVERLAPPED} {UNPACKED}"),
    ],
)
def test_a_peft_adapter_gets_pefts_gradients(tmp_path, tiny, data, name, settings, ranks, flags):
    model, adapter = tiny(name), tmp_path / "adapter"
    adapted = save_adapter(model, adapter, **settings)
    run = train_frozen(tmp_path, model, data, "--lora-load", adapter, flags, ranks=ranks, base=SHUFFLED)
    samples, parameters = oracle.load_samples(model, data), trained_parameters(adapted)
    assert_matches(run, samples, parameters, lambda step: {"loss": sum(oracle.weighted_losses(adapted, step))})
    assert_identical(tmp_path / "export", adapter)
    again = load_adapter(model, tmp_path / "export")
    assert oracle.evaluate(again, samples[:2]) == oracle.evaluate(adapted, samples[:2])


@pytest.mark.parametrize(
    ("name", "matrices"), [("gpt_oss", ["gate_up_proj"]), ("llama4_text", ["gate_up_proj", "down_proj"])]
)
def test_transposed_experts_get_pefts_gradients_and_merge_as_in_peft(tmp_path, tiny, name, matrices):
    """PEFT knows that the first model's are transposed, and not that the second's are."""
    model, adapter, data = tiny(name), tmp_path / "adapter", write_conversations(tmp_path / "data.jsonl", TEXT_ONLY)
    adapted = save_adapter(model, adapter, target_modules=[], target_parameters=[f"experts.{x}" for x in matrices])
    flags = "--lora-load", adapter, ep(2), "--moe-aux-loss-coeff 0 --merge-lora"
    run = train_frozen(tmp_path, model, data, *flags, ranks=2)
    samples, parameters = oracle.load_samples(model, data), trained_parameters(adapted)
    assert_matches(run, samples, parameters, lambda step: {"loss": sum(oracle.weighted_losses(adapted, step))})
    torch.testing.assert_close(load_weights(tmp_path / "export"), adapted.merge_and_unload().state_dict())


class Footprint(Callback):
    def on_train_step_end(self, context):
        model = context.model[0]
        trained = sum(p.numel() for p in unwrap_model(model).parameters() if p.requires_grad)
        assert sum(buffer.grad_data.numel() for buffer in model.buffers) == trained
        assert sum(p.numel() for group in context.optimizer.optimizer.param_groups for p in group["params"]) == trained


RECIPE = "--seq-length 140 --global-batch-size 4 --train-iters 4 --lr 1e-2 --adam-eps 1e-5 --num-workers 0"


@pytest.mark.parametrize(
    ("name", "lora", "other"),
    [
        ("llava", "--lora-targets q_proj down_proj --freeze vision --lora-modules-to-save projector", tp(2)),
        ("qwen3_vl_moe", "--lora-targets language experts projector", f"{ep(2)} {SHARDED}"),
        ("qwen3_omni_moe", "--lora-targets gate_proj v_proj --freeze audio", pp(2)),
    ],
)
def test_a_fresh_adapter_is_alike_in_layouts_and_merges_as_in_peft(tmp_path, tiny, data, name, lora, other):
    """The second half of a run is in another layout, and is told of neither the model nor the adapter."""
    model, saved, inputs = tiny(name), tmp_path / "saved", ("--train-data-path", data, RECIPE)
    fresh = ("--hf-model", model, *inputs, "--lora-rank 4", lora)
    whole = train(tmp_path, *fresh, "--export-hf", tmp_path / "whole", callbacks=[Footprint()]).succeeded()
    first = train(tmp_path, *fresh, other, "--exit-interval 2 --save", saved, ranks=2).succeeded()
    frozen = words(lora.partition("--freeze")[1], lora.partition("--freeze")[2].split("--")[0])
    outputs = ("--save", saved, "--load", saved, "--merge-lora --export-hf", tmp_path / "merged")
    rest = train(tmp_path, *inputs, *frozen, *outputs).succeeded()
    losses = [line["loss"] for line in whole.steps]
    assert [line["loss"] for line in first.steps + rest.steps] == pytest.approx(losses, rel=1e-5)

    adapter = load_file(tmp_path / "whole/adapter_model.safetensors")
    assert {entry.key for entry in find_checkpoint(saved).entries} == adapter.keys()
    assert not any("vision_tower" in key or "audio_tower.layers" in key for key in adapter)
    before, wanted = load_weights(model), load_adapter(model, tmp_path / "whole").merge_and_unload().state_dict()
    updates = (
        {key: weights[key] - before[key] for key in before} for weights in (load_weights(tmp_path / "merged"), wanted)
    )
    assert_close_per_tensor(*updates, 1e-3, 1e-4)
    assert not (tmp_path / "merged/adapter_config.json").exists()
    command(tmp_path, "export --merge-lora --load", saved, "--output", tmp_path / "converted").succeeded()
    assert_identical(tmp_path / "converted", tmp_path / "merged")


def test_resuming_is_bit_identical_with_dropout_and_needs_the_same_base(tmp_path, tiny, data):
    model, saved = shutil.copytree(tiny("qwen2_5_vl"), tmp_path / "model"), tmp_path / "saved"
    flags = ("--train-data-path", data, RECIPE, "--bf16 --lora-rank 4 --lora-dropout 0.3", FSDP)
    whole = train(tmp_path, "--hf-model", model, *flags, "--export-hf", tmp_path / "whole", ranks=2).succeeded()
    same = (*flags, "--save", saved, "--load", saved)
    first = train(tmp_path, "--hf-model", model, *same, "--exit-interval 2", ranks=2).succeeded()
    stored = dcp.FileSystemReader(saved / "iter_0000002").read_metadata().state_dict_metadata
    assert all(".lora_" in key for key in stored if ".layers." in key or "visual" in key or "embed" in key)
    moved = model.rename(tmp_path / "moved")
    train(tmp_path, *same).refused("holds only an adapter", model)
    rest = train(tmp_path, "--hf-model", moved, *same, ranks=2).succeeded()
    assert [line["loss"] for line in first.steps + rest.steps] == [line["loss"] for line in whole.steps]
    command(tmp_path, "export --load", saved, "--output", tmp_path / "converted").succeeded()
    assert_identical(tmp_path / "converted", tmp_path / "whole")
    config = json.loads((tmp_path / "converted/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (4, 8, 0.3)
    assert type(peft.AutoPeftModel.from_pretrained(tmp_path / "converted").get_base_model()).__name__.startswith(
        "Qwen2_5_VL"
    )
    other = ("--hf-model", tiny("qwen2_5_vl", initializer_range=0.2), "--output", tmp_path / "merged")
    command(tmp_path, "export --merge-lora --load", saved, *other).refused("does not hold the weights")


def test_dropout_is_the_same_when_a_layer_is_computed_again(tmp_path, tiny, data):
    """Without recomputation the MLP's activation, and so its adapter's mask, is still made twice."""
    save_adapter(tiny("llava"), tmp_path / "adapter", lora_dropout=0.5)
    runs = [train_frozen(tmp_path, tiny("llava"), data, "--lora-load", tmp_path / "adapter", x) for x in ("", FULL)]
    assert runs[0].steps[0]["loss"] == runs[1].steps[0]["loss"]
    assert_close_per_tensor(runs[0].gradients(1), runs[1].gradients(1), 1e-5, 1e-7)


def set_up(model, *flags):
    args = parse_flags(words(*flags))
    return objective_of(args, open_source(str(model))).architecture


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("llava", "--lora-rank 4 --lora-targets q_proj qq_proj", "qq_proj matches nothing.*q_proj"),
        ("llava", "--lora-rank 4 --lora-targets (", r"\( matches nothing"),
        ("llava", "--lora-rank 4 --lora-targets audio", "audio matches nothing"),
        ("llava", "--lora-rank 4 --lora-targets lm_head", "matches lm_head"),
        ("llava", "--lora-rank 4 --freeze language", "matches only what --freeze"),
        ("llava", "--lora-rank 4 --lora-modules-to-save head", "head matches nothing"),
        ("llava", "--lora-alpha 4", "needs --lora-rank"),
        ("qwen2_5_vl", "--lora-rank 4 --lora-modules-to-save embed_tokens", "is tied"),
        ("qwen3_vl_moe", "--lora-rank 4 --lora-targets experts --lora-dropout 0.1", "no dropout"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(tiny, name, flags, message):
    with pytest.raises(UserError, match=message):
        set_up(tiny(name), flags)


@pytest.mark.parametrize(
    ("model", "changes", "flags", "message"),
    [
        ("llava", {}, "--lora-rank 8", "--lora-rank is not that of the adapter"),
        ("llava", {}, "--lora-targets q_proj", "--lora-targets is not that of the adapter"),
        ("llava", {"use_dora": True}, "", "uses use_dora"),
        ("llava", {"init_lora_weights": "pissa_niter_4"}, "", "uses pissa"),
        ("llava", {"lora_alpha": "two"}, "", "cannot be read"),
        ("idefics3", {}, "", "neither a tensor of this model"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tmp_path, tiny, model, changes, flags, message):
    save_adapter(tiny("llava"), tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes), encoding="utf-8-sig")
    with pytest.raises(UserError, match=message):
        set_up(tiny(model), "--lora-load", tmp_path, flags)


def test_a_classifiers_adapter_holds_its_head(tmp_path, tiny):
    model, rows = tiny("llama"), write_rows(tmp_path / "rows.jsonl", [{"text": "a red cat", "label": 1}] * 4)
    inputs = (
        "--hf-model",
        model,
        "--train-data-path",
        rows,
        "--valid-data-path",
        rows,
        "--export-hf",
        tmp_path / "out",
    )
    run = train(tmp_path, *inputs, RECIPE, "--task classification --num-labels 3 --lora-rank 4").succeeded()
    base = AutoModelForSequenceClassification.from_pretrained(model, num_labels=3)
    tokens = AutoTokenizer.from_pretrained(tmp_path / "out")("a red cat", return_tensors="pt")
    loss = peft.PeftModel.from_pretrained(base, tmp_path / "out")(**tokens, labels=torch.tensor([1])).loss
    assert run.lines[-1]["valid_loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_a_checkpoint_as_the_base_is_told_from_its_relatives(tmp_path, tiny, data):
    """From an adapter on top of it, from its later steps, and from another run with the same start."""
    full, rival, first, second = (tmp_path / name for name in ("full", "rival", "first", "second"))
    recipe = ("--train-data-path", data, RECIPE, "--global-batch-size 1 --exit-interval 1")
    for folder, rate in ((full, 1e-2), (rival, 2e-2)):
        train(tmp_path, "--hf-model", tiny("llava"), *recipe, "--lr", rate, "--save", folder).succeeded()
    train(tmp_path, *recipe, "--pretrained-checkpoint", full, "--lora-rank 4 --save", first).succeeded()
    train(tmp_path, *recipe, "--save", full, "--load", full).succeeded()
    on_top = (*recipe, "--pretrained-checkpoint", first)
    wanted = train(tmp_path, *on_top, "--exit-interval 2").succeeded().steps
    steps = [train(tmp_path, *on_top, "--save", second, "--load", second).succeeded().steps[0] for _ in range(2)]
    assert [line["loss"] for line in steps] == [line["loss"] for line in wanted]
    moved, resume = full.rename(tmp_path / "moved"), (*recipe, "--load", first, "--pretrained-checkpoint")
    train(tmp_path, *resume, rival).refused("does not hold the weights")
    train(tmp_path, *resume, moved).succeeded()
