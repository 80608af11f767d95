"""A run that is stopped and resumed is the run that was never stopped."""

import json
import os
import shutil
import signal

import pytest
import torch

from tests.support.conversations import chat, noise_image, write_rows
from tests.support.launch import command, train
from tests.support.tensors import assert_identical

from megatron.training.callbacks import Callback

# An epoch is under three steps, so steps 4 to 7 cross the end of one.
RECIPE = "--seq-length 140 --global-batch-size 2 --lr 1e-3 --lr-warmup-iters 2 --lr-decay-style cosine"
SEVEN = f"{RECIPE} --train-iters 7 --adam-eps 1e-5"
TP2, PP2 = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
SHARDED = "--use-distributed-optimizer"


def folders(saved):
    return "--save", saved, "--load", saved


def numbers(lines, *fields):
    return [[line[field] for field in fields or ("iteration", "loss", "grad_norm", "lr", "tokens")] for line in lines]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, f"{RECIPE} --train-epochs 4 --num-workers 2 --component-lr vision=1e-4"),
        (1, f"{RECIPE} --train-iters 7 --optimizer sgd --bf16 --freeze vision --num-workers 0"),
        (2, f"{SEVEN} {SHARDED} --overlap-grad-reduce --overlap-param-gather --bf16 --async-save --num-workers 1"),
        (2, f"{SEVEN} --use-torch-fsdp2 --bf16 --num-workers 0"),
        (4, f"{SEVEN} {TP2} {PP2} --num-virtual-stages-per-pipeline-rank 2 {SHARDED} --num-workers 0"),
    ],
    ids=["epochs-and-workers", "sgd-bf16", "sharded-async-bf16", "fsdp-bf16", "tp2-pp2-interleaved"],
)
def test_resuming_is_bit_identical_with_shuffling_packing_and_dropout(tmp_path, tiny, data, ranks, flags):
    inputs = ("--hf-model", tiny("qwen2_5_vl", attention_dropout=0.2), "--train-data-path", data, flags)
    outputs = ("--export-hf", tmp_path / "whole", "--save", tmp_path / "never-loaded")
    whole = train(tmp_path, *inputs, *outputs, ranks=ranks).succeeded().steps
    same = (*inputs, *folders(tmp_path / "saved"), "--export-hf", tmp_path / "resumed")
    first = train(tmp_path, *same, "--exit-interval 3", ranks=ranks).succeeded().steps
    assert not (tmp_path / "resumed/config.json").exists(), "an unfinished run must not export"
    rest = train(tmp_path, *same, ranks=ranks).succeeded().steps

    assert len(first) == 3 <= len(rest)
    assert numbers(first + rest) == numbers(whole)
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    command(tmp_path, "export --load", tmp_path / "saved", "--output", tmp_path / "converted").succeeded()
    assert_identical(tmp_path / "converted", tmp_path / "whole")


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, tiny, data):
    """(the flags, a checkpoint folder with steps 2 and 3 from TP2, the steps of the run that never stopped)"""
    folder = tmp_path_factory.mktemp("stopped")
    flags = ("--hf-model", tiny("smolvlm"), "--train-data-path", data, SEVEN, "--num-workers 0")
    train(
        folder, *flags, TP2, SHARDED, "--save", folder / "saved", "--save-interval 2 --exit-interval 3", ranks=4
    ).succeeded()
    return flags, folder / "saved", train(folder, *flags).succeeded().steps


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, ""),
        (2, f"{PP2} --broadcast-weights"),
        (2, SHARDED),
        (2, "--use-torch-fsdp2"),
        (3, "--tensor-model-parallel-size 3"),
    ],
)
def test_another_layout_continues_with_the_same_samples_and_losses(tmp_path, stopped, ranks, layout):
    flags, saved, whole = stopped
    rest = train(tmp_path, *flags, "--load", saved, layout, ranks=ranks).succeeded().steps
    fields = ("iteration", "samples", "tokens", "supervised_tokens", "lr")
    assert numbers(rest, *fields) == numbers(whole[3:], *fields)
    assert [line["loss"] for line in rest] == pytest.approx([line["loss"] for line in whole[3:]], rel=1e-5)


def test_a_checkpoint_needs_no_source_model_and_an_earlier_one_can_be_chosen(tmp_path, stopped):
    flags, saved, whole = stopped
    rest = train(tmp_path, *flags[2:], "--load", saved, "--ckpt-step 2").succeeded().steps
    assert [line["loss"] for line in rest] == pytest.approx([line["loss"] for line in whole[2:]], rel=1e-5)


def test_finetune_takes_only_the_weights_and_no_load_optim_only_leaves_the_optimizer(tmp_path, stopped):
    flags, saved, whole = stopped
    command(tmp_path, "export --load", saved, "--output", tmp_path / "hf").succeeded()
    from_hf = train(tmp_path, *flags, "--load", tmp_path / "hf").succeeded().steps
    assert numbers(train(tmp_path, *flags, "--load", saved, "--finetune").succeeded().steps) == numbers(from_hf)
    pretrained = (*folders(tmp_path / "new"), "--pretrained-checkpoint", saved)
    assert numbers(train(tmp_path, *flags, *pretrained).succeeded().steps) == numbers(from_hf)
    assert from_hf[0]["loss"] < whole[0]["loss"]

    fresh = train(tmp_path, *flags, "--load", saved, "--no-load-optim").succeeded().steps
    assert numbers(fresh, "iteration", "tokens") == numbers(whole[3:], "iteration", "tokens")
    assert fresh[0]["loss"] == pytest.approx(whole[3]["loss"], rel=1e-5)
    assert numbers(fresh, "lr") == numbers(whole[:4], "lr")


def test_state_that_was_not_saved_or_not_loaded_starts_fresh(tmp_path, tiny, data):
    flags = ("--hf-model", tiny("llava", attention_dropout=0.5), "--train-data-path", data, SEVEN, "--num-workers 0")
    full, bare = tmp_path / "full", tmp_path / "bare"
    train(tmp_path, *flags, "--save", full, "--exit-interval 3").succeeded()
    train(tmp_path, *flags, "--save", bare, "--exit-interval 3 --no-save-optim --no-save-rng").succeeded()
    sizes = [sum(path.stat().st_size for path in folder.rglob("*.distcp")) for folder in (full, bare)]
    assert sizes[1] < 0.4 * sizes[0]
    train(tmp_path, *flags, "--load", bare).refused("no state of --optimizer adam", "--no-load-optim")

    def next_loss(*more):
        return train(tmp_path, *flags, "--exit-interval 4 --no-load-optim --load", *more).succeeded().steps[0]["loss"]

    assert next_loss(full) != next_loss(full, "--no-load-rng") == next_loss(bare)


class SignalsItself(Callback):
    def on_train_step_start(self, context):
        if context.train_state.iteration == 1 and torch.distributed.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)


def test_a_signal_to_one_rank_saves_and_stops_all(tmp_path, stopped):
    flags, _, whole = stopped
    same = (*flags, *folders(tmp_path / "saved"), "--exit-signal-handler --async-save")
    first = train(tmp_path, *same, ranks=2, callbacks=[SignalsItself()]).succeeded().steps
    rest = train(tmp_path, *same, ranks=2).succeeded().steps
    assert len(first) == 2
    assert [line["loss"] for line in first + rest] == pytest.approx([line["loss"] for line in whole], rel=1e-5)


def test_a_bad_sample_saves_first_and_the_repaired_run_goes_on(tmp_path, tiny):
    image = noise_image(tmp_path / "photo.jpg", (90, 90))
    good = image.read_bytes()
    image.write_bytes(good[:2000])
    data = write_rows(tmp_path / "rows.jsonl", [*[chat("what", "a cat")] * 5, chat("what", "a dog", image)])
    flags = "--seq-length 140 --train-iters 4 --lr 1e-3 --no-shuffle --no-packing --global-batch-size 2"
    same = ("--hf-model", tiny("llava"), "--train-data-path", data, flags, *folders(tmp_path / "saved"))
    train(tmp_path, *same, ranks=2).refused("line 6", "saved up to step 2")
    image.write_bytes(good)
    assert numbers(train(tmp_path, *same, ranks=2).succeeded().steps, "iteration") == [[3], [4]]


@pytest.mark.parametrize("mode", ["", "--async-save"])
def test_the_last_checkpoints_and_the_best_are_kept(tmp_path, tiny, data, mode):
    """The rate is so high that validation is best early on."""
    valid = write_rows(tmp_path / "valid.jsonl", [chat("what", "QZJ XKV")])
    flags = f"--seq-length 140 --train-iters 6 --lr 2e-2 --eval-interval 1 --save-interval 2 --num-workers 0 {mode}"
    keep = ("--save", tmp_path / "saved", "--keep-last-checkpoints 2 --keep-best-checkpoint")
    run = train(
        tmp_path, "--hf-model", tiny("llava"), "--train-data-path", data, "--valid-data-path", valid, flags, *keep
    )
    best = min((line for line in run.succeeded().lines if "valid_loss" in line), key=lambda line: line["valid_loss"])
    assert best["iteration"] < 4
    assert json.loads((tmp_path / "saved/best_checkpoint.json").read_text())["iteration"] == best["iteration"]
    kept = sorted(path.name for path in (tmp_path / "saved").glob("iter_*"))
    assert kept == [f"iter_{iteration:07}" for iteration in (best["iteration"], 4, 6)]


def test_changed_data_is_named_and_can_be_accepted(tmp_path, stopped, data):
    flags, saved, whole = stopped
    moved = shutil.copytree(data.parent, tmp_path / "moved") / data.name
    resume = (*flags, "--load", saved, "--train-data-path", moved, "--exit-interval 4")
    assert train(tmp_path, *resume).succeeded().steps[0]["tokens"] == whole[3]["tokens"]
    train(tmp_path, *resume, "--seed 7 --seq-length 150").refused("seed was 1234 and is 7", "was 140 and is 150")
    moved.write_text(moved.read_text().replace(" cat", " dog"))
    train(tmp_path, *resume).refused(data.name, "content changed", "--on-changed-data")
    for policy, step in (("continue", 3), ("restart", 0)):
        assert (
            train(tmp_path, *resume, "--on-changed-data", policy).succeeded().steps[0]["tokens"]
            == whole[step]["tokens"]
        )


def test_a_changed_model_is_named(tmp_path, stopped, tiny):
    flags, saved, _ = stopped
    other = tiny("smolvlm", num_hidden_layers=2)
    train(tmp_path, *flags, "--load", saved, "--hf-model", other).refused("num_hidden_layers was 4 and is 2")
    command(tmp_path, "export --load", saved, "--output", tmp_path / "trained").succeeded()
    train(tmp_path, *flags, "--load", saved, "--hf-model", tmp_path / "trained").refused("its weights are not those")


def test_folders_that_would_lose_work_are_refused(tmp_path, stopped):
    flags, saved, _ = stopped
    train(tmp_path, *flags, "--save", saved).refused("holds checkpoints of an earlier run", f"--load {saved}")
    train(tmp_path, *flags, "--load", tmp_path / "typo").refused("typo holds neither")
    train(tmp_path, *flags, "--export-hf", flags[1]).refused("the folder that the model is read from")


def test_a_refused_resume_saves_nothing(tmp_path, stopped):
    flags, saved, _ = stopped
    sgd = (*flags[:4], RECIPE, "--train-iters 7 --optimizer sgd --load", saved, "--save", tmp_path / "new")
    train(tmp_path, *sgd).refused("--no-load-optim")
    assert not list((tmp_path / "new").glob("iter_*"))


def test_flags_that_contradict_a_checkpoint_are_refused(tmp_path, stopped):
    flags, saved, _ = stopped
    train(tmp_path, *flags, "--load", saved, "--finetune --random-init").refused("--random-init contradicts")
    restart = (*flags[:4], RECIPE, "--train-epochs 1 --seed 7 --on-changed-data restart --load", saved)
    train(tmp_path, *restart).refused("would not cover the new data")


class PrintsSaves(Callback):
    def on_checkpoint_saved(self, context):
        print("durable", context.durable_iteration)


def test_a_run_from_an_earlier_export_resumes_and_never_replaces_it(tmp_path, stopped, data):
    flags, saved, _ = stopped
    command(tmp_path, "export --load", saved, "--output", tmp_path / "start").succeeded()
    same = (
        *flags,
        *folders(tmp_path / "new"),
        "--pretrained-checkpoint",
        tmp_path / "start",
        "--valid-data-path",
        data,
    )
    same += ("--train-iters 4 --exit-interval 2 --async-save",)
    assert "durable 2" in train(tmp_path, *same, callbacks=[PrintsSaves()]).succeeded().outputs[0]
    *_, step, validation = train(tmp_path, *same).succeeded().lines
    assert (step["iteration"], "valid_loss" in validation) == (4, True)
    command(tmp_path, "export --load", tmp_path / "new", "--output", tmp_path / "start").refused("began with")


def test_a_wholly_skipped_validation_set_has_no_loss_and_is_not_the_best(tmp_path, stopped):
    image = noise_image(tmp_path / "half.jpg", (90, 90))
    image.write_bytes(image.read_bytes()[:2000])
    valid = ("--valid-data-path", write_rows(tmp_path / "valid.jsonl", [chat("what", "a dog", image)]))
    keep = ("--on-bad-sample skip --keep-best-checkpoint --train-iters 3 --save", tmp_path / "new")
    assert train(tmp_path, *stopped[0], *valid, *keep).succeeded().lines[-1]["valid_loss"] is None
    assert not (tmp_path / "new/best_checkpoint.json").exists()
