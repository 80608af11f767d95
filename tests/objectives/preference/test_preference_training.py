"""Preference tuning gives plain Hugging Face's losses, gradients and weights, in every layout and after a resume."""

import functools
import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor

import pretrain_vlm
from megamm.data.encoding.media_encoder import MediaEncoder
from megamm.losses.head import Head
from tests.families.test_omni import HEARING, SMALL, Item, row_of, sound, stock_inputs, video
from tests.support import oracle
from tests.support.adapters import DECODER, load_adapter, save_adapter, trained_parameters
from tests.support.conversations import noise_image, write_rows
from tests.support.launch import command, train
from tests.support.layouts import (
    FIRST_STAGE,
    FSDP,
    FULL,
    INTERLEAVED,
    OVERLAPPED,
    SELECTIVE,
    SHARDED,
    SP,
    UNPACKED,
    cp,
    ep,
    pp,
    tp,
)
from tests.support.parity import assert_close_per_tensor, assert_same_update
from tests.support.preferences import (
    BASE,
    STEPS,
    assert_same_line,
    assert_trains_alike,
    load_pairs,
    pair_losses,
    write_pairs,
)

from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback

BALANCE = "--moe-aux-loss-coeff 2"
CACHED = "--freeze vision --tower-cache-gib 1 --global-batch-size 4 --seq-length 280"  # for more than an epoch
ADAPTERS = {
    "decoder": {},
    "tower": {"target_modules": rf"{DECODER}|.*visual.*\.qkv"},
    "projector in full": {"modules_to_save": ["multi_modal_projector"]},
}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs") / "pairs.jsonl")


def tune(parent, model, data, *flags, ranks=1):
    inputs = ("--hf-model", model, "--train-data-path", data, "--export-hf", parent / "export")
    return train(parent, *inputs, BASE, *flags, ranks=ranks, record=range(1, STEPS + 1), reuse=True).succeeded()


@pytest.mark.parametrize(
    ("name", "kind", "ranks", "flags"),
    [
        ("smolvlm", "dpo", 1, CACHED),
        ("qwen3_vl", "mpo", 2, f"{OVERLAPPED} --balance-towers {UNPACKED} --global-batch-size 4"),
        ("qwen3_vl", "ipo", 2, f"{FSDP} {FULL} {UNPACKED} --global-batch-size 4"),
        ("qwen3_5", "simpo", 2, cp(2, "a2a")),
        ("gemma3", "dpo", 2, f"{tp(2)} {SELECTIVE} --micro-batch-size 2"),
        ("qwen3_vl", "mpo", 4, f"{pp(2)} {INTERLEAVED} {cp(2)} {FULL}"),
        ("qwen3_vl_moe", "mpo", 4, f"{tp(2)} {SP} {pp(2)} {FIRST_STAGE} {ep(2)} {BALANCE}"),
    ],
)
def test_a_full_fine_tune_and_its_validation_match_plain_hf(tmp_path, tiny, pairs, name, kind, ranks, flags):
    """The set of three rows leaves ranks and micro-batches without a pair."""
    folder, held_out = tiny(name), write_pairs(tmp_path / "valid.jsonl", (2, 0, 1))
    run = tune(tmp_path, folder, pairs, "--preference-loss", kind, flags, "--valid-data-path", held_out, ranks=ranks)
    model = oracle.load_model(folder)
    frozen = ("vision",) if flags == CACHED else ()
    parameters = {name: x for name, x in model.named_parameters() if oracle.component(name) not in frozen}
    losses = functools.partial(pair_losses, model, oracle.load_model(folder), kind, balance=2 * (BALANCE in flags))
    assert_trains_alike(run.steps, run.gradients, load_pairs(folder, pairs), parameters, losses)
    assert_same_update(folder, tmp_path / "export", model)
    assert_same_line(run.lines[-1], losses(load_pairs(folder, held_out)), "valid_")
    for prefix in ("| ", "| valid_"):
        assert all(f"{prefix}reward_{x} " in run.outputs[0] for x in ("chosen", "rejected", "margin", "accuracy"))


@pytest.mark.parametrize(
    ("name", "adapter", "kind", "ranks", "flags"),
    [
        ("qwen3_vl", "decoder", "dpo", 1, "--tower-cache-gib 1 --global-batch-size 4"),
        ("qwen3_vl", "decoder", "simpo", 2, f"{SHARDED} {FULL}"),
        ("qwen3_vl", "tower", "mpo", 2, f"{FSDP} {UNPACKED}"),
        ("qwen3_vl_moe", "decoder", "dpo", 2, f"{ep(2)} {BALANCE} {OVERLAPPED}"),
        ("llava", "projector in full", "dpo", 2, pp(2)),
        ("qwen3_vl", "decoder", "ipo", 4, f"{tp(2)} {SP} {pp(2)} {FULL}"),
        ("qwen3_vl", "tower", "dpo", 4, f"{cp(2)} {pp(2)} {INTERLEAVED}"),
    ],
)
def test_an_adapter_matches_plain_peft_with_the_bare_model_as_its_reference(
    tmp_path, tiny, pairs, name, adapter, kind, ranks, flags
):
    folder = tiny(name)
    adapted = save_adapter(folder, tmp_path / "adapter", **ADAPTERS[adapter])
    flags = f"{flags} --preference-loss {kind} --lora-load {tmp_path / 'adapter'}"
    run = tune(tmp_path, folder, pairs, flags, ranks=ranks)
    parameters = trained_parameters(adapted)
    losses = functools.partial(pair_losses, adapted, oracle.load_model(folder), kind, balance=2 * (BALANCE in flags))
    assert_trains_alike(run.steps, run.gradients, load_pairs(folder, pairs), parameters, losses)
    exported = trained_parameters(load_adapter(folder, tmp_path / "export"))
    with torch.no_grad():
        assert_close_per_tensor(exported, parameters, 1e-4, 1e-6)


@pytest.mark.parametrize(
    ("has_adapter", "ranks", "flags"), [(True, 2, f"{pp(2)} {UNPACKED}"), (False, 4, f"{tp(2)} {SP} {cp(2)}")]
)
def test_another_model_as_the_reference(tmp_path, tiny, pairs, has_adapter, ranks, flags):
    """It is deeper, and its softmax is over more rows than the model's, in every layout."""
    folder, other = tiny("qwen3_vl"), tiny("qwen3_vl", num_hidden_layers=5, vocab_size=400)
    model = save_adapter(folder, tmp_path / "adapter") if has_adapter else oracle.load_model(folder)
    adapter = ["--lora-load", tmp_path / "adapter"] if has_adapter else []
    run = tune(tmp_path, folder, pairs, "--preference-loss mpo --reference-model", other, flags, *adapter, ranks=ranks)
    parameters = trained_parameters(model) if has_adapter else dict(model.named_parameters())
    losses = functools.partial(pair_losses, model, oracle.load_model(other), "mpo")
    assert_trains_alike(run.steps, run.gradients, load_pairs(folder, pairs), parameters, losses)


def test_video_sound_and_a_pair_that_differs_in_its_image(tmp_path, tiny):
    folder, (good, bad) = tiny("qwen3_omni_moe"), ("a small dog runs", "a red cat")
    stock = AutoProcessor.from_pretrained(folder)
    first, second = (Item("image", noise_image(tmp_path / f"{n}.png", (70, 40 * n), n)) for n in (1, 2))
    media = [[sound(tmp_path, 7777)], [video(tmp_path, 16, 35_200, silence=480)], [first, video(tmp_path, 13)]]
    rows = [{**row_of(items, good), "rejected_response": bad} for items in media]
    wanted = [[stock_inputs(stock, items, reply, size=SMALL) for reply in (good, bad)] for items in media]
    rows.append({"query": "what is", "response": good, "images": ["1.png"], "rejected_images": ["2.png"]})
    wanted.append([stock_inputs(stock, [image], good) for image in (first, second)])
    flags = f"{cp(2)} --balance-towers {BALANCE} {UNPACKED} --seq-length 400 --processor-kwargs '{json.dumps(HEARING)}'"
    run = tune(tmp_path, folder, write_rows(tmp_path / "pairs.jsonl", rows), flags, ranks=4)
    model, reference = (oracle.load_model(folder) for _ in range(2))
    losses = functools.partial(pair_losses, model, reference, "dpo", balance=2)
    assert_trains_alike(run.steps, run.gradients, wanted, dict(model.named_parameters()), losses)


@pytest.mark.parametrize("flags", ["--random-init", "--add-tokens '<new>'", "--add-tokens '<new>' --lora-rank 2"])
def test_weights_that_are_drawn_are_the_references_too(tmp_path, tiny, pairs, flags):
    (line,) = tune(tmp_path, tiny("llava"), pairs, flags, "--train-iters 1").steps
    assert abs(line["reward_chosen"]) < 1e-6 and abs(line["reward_rejected"]) < 1e-6


def test_a_resumed_run_keeps_the_first_weights_as_its_reference(tmp_path, tiny, pairs):
    folder, saved = tiny("qwen3_vl"), tmp_path / "saved"
    source, moved = shutil.copytree(folder, tmp_path / "source"), tmp_path / "moved"
    flags = ("--train-data-path", pairs, BASE, "--train-iters 4 --save", saved, "--load", saved)
    lines = train(tmp_path, *flags, "--hf-model", source, "--exit-interval 2").succeeded().steps
    lines += train(tmp_path, *flags, "--exit-interval 3", pp(2), ranks=2).succeeded().steps

    source.rename(moved)
    train(tmp_path, *flags).refused("needs the weights that its run began with", source, "--hf-model")
    weights = load_file(moved / "model.safetensors")
    save_file({key: x + 1 for key, x in weights.items()}, shutil.copytree(moved, source) / "model.safetensors")
    train(tmp_path, *flags).refused(source, "does not hold the weights")
    lines += train(tmp_path, *flags, "--hf-model", moved).succeeded().steps

    model = oracle.load_model(folder)
    losses = functools.partial(pair_losses, model, oracle.load_model(folder), "dpo")
    assert [line["iteration"] for line in lines] == [1, 2, 3, 4]
    assert_trains_alike(lines, None, load_pairs(folder, pairs), dict(model.named_parameters()), losses)
    command(tmp_path, "export --load", saved, "--output", tmp_path / "export").succeeded()
    assert_same_update(folder, tmp_path / "export", model)

    changed = train(tmp_path, *flags, "--train-iters 5 --preference-loss ipo --override-opt-param-scheduler")
    assert "--preference-loss was dpo and is ipo" in changed.succeeded().outputs[0]


def test_a_resumed_adapter_gives_the_same_steps(tmp_path, tiny, pairs):
    flags = ("--hf-model", tiny("llava"), "--train-data-path", pairs, BASE, "--lora-rank 2")
    whole = train(tmp_path, *flags, reuse=True).succeeded().steps
    saving = ("--save", tmp_path / "saved", "--load", tmp_path / "saved")
    train(tmp_path, *flags, *saving, "--exit-interval 2", reuse=True).succeeded()
    (last,) = train(tmp_path, *flags, *saving).succeeded().steps
    assert whole[0]["reward_margin"] == 0 and last["reward_margin"] != 0
    assert (last["loss"], last["reward_margin"]) == (whole[-1]["loss"], whole[-1]["reward_margin"])


def test_a_pair_is_skipped_whole_whichever_side_is_at_fault(tmp_path, tiny, pairs):
    """One image is cut short, which shows only as it is decoded. The ranks' other pairs train as without them."""
    folder, data = tiny("qwen3_vl"), write_pairs(tmp_path / "pairs.jsonl")
    (tmp_path / "half.jpg").write_bytes(noise_image(tmp_path / "half.jpg", (90, 90)).read_bytes()[:2000])
    good, plain = list(map(json.loads, data.read_text().splitlines())), {"prompt": "what", "chosen": "a cat"}
    bad = [
        {**plain, "rejected": "a dog", "images": ["pairs-0-0.png"], "rejected_images": ["half.jpg"]},
        {**plain, "rejected": "a dog " * 200},
        {**plain, "rejected": ""},
    ]
    write_rows(data, [good[0], *bad, *good[1:]])
    flags = f"--on-bad-sample skip --on-long-sample skip --max-skipped-fraction 1 {UNPACKED} --preference-loss mpo"
    run = tune(tmp_path, folder, data, flags, ranks=2)
    assert [line["samples"] for line in run.steps] == [1, 2, 2] and run.steps[-1]["skipped_rows"] == 3
    model = oracle.load_model(folder)
    losses = functools.partial(pair_losses, model, oracle.load_model(folder), "mpo")
    assert_trains_alike(run.steps, run.gradients, load_pairs(folder, pairs), dict(model.named_parameters()), losses)


def note(text):
    os.write(1, f"{text}\n".encode())


class Costs(Callback):
    """Notes the images that each tower takes, and the bytes of all weights."""

    def on_train_start(self, context):
        stage = unwrap_model(context.model[0])
        for model in {stage.hf, stage.reference.hf}:
            model.model.vision_tower.embeddings.register_forward_pre_hook(
                lambda _, args: note("encoded\n" * len(args[0]))
            )
        tensors = [x for model in (stage, stage.reference) for x in model.parameters()]
        note(f"values: {sum({x.data_ptr(): x.numel() for x in tensors}.values())}.")


def watched_main(*args, **kwargs):
    decode, logits = MediaEncoder.decoded, Head.logits
    MediaEncoder.decoded = lambda *args: note("decoded") or decode(*args)
    Head.logits = lambda *args: (x := logits(*args), note(f"logits of {len(x)} tokens, {x.shape[1]} ids"))[0]
    pretrain_vlm.main(*args, **kwargs)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_an_image_is_decoded_once_and_encoded_once_for_each_set_of_weights(tmp_path, tiny, has_adapter):
    folder, data = tiny("llava", vocab_size=100_000), write_pairs(tmp_path / "pairs.jsonl", (1, 2))
    flags = ("--train-data-path", data, BASE, "--train-iters 1 --micro-batch-size 2", UNPACKED)
    run = train(
        tmp_path, "--hf-model", folder, *flags, "--lora-rank 1" * has_adapter, main=watched_main, callbacks=[Costs()]
    )
    lines, copies = run.succeeded().outputs[0].splitlines(), 1 if has_adapter else 2
    assert (lines.count("decoded"), lines.count("encoded")) == (3, 3 * copies)
    values = next(int(line[8:-1]) for line in lines if line.startswith("values: "))
    assert values == pytest.approx(copies * sum(x.numel() for x in oracle.load_model(folder).parameters()), rel=0.01)
    shapes = [list(map(int, line.split()[2::2])) for line in lines if line.startswith("logits of ")]
    assert {tokens for tokens, _ in shapes} == {run.steps[0]["supervised_tokens"]}
    assert max(ids for _, ids in shapes) < 100_000
