"""What a run does around its steps: epochs, validation, reports, and a user's own hooks."""

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForImageTextToText, AutoProcessor

from examples import pretrain_custom
from megamm.data.batch import Work
from megamm.hf.source import open_source
from megamm.models.architecture import Architecture
from megamm.models.flops import FlopCounter
from tests.support import oracle
from tests.support.conversations import MIXED, write_conversations
from tests.support.launch import train

from megatron.training.callbacks import Callback

BASE = "--seq-length 140 --lr 1e-3"


def load(folder):
    return AutoModelForImageTextToText.from_pretrained(folder)


def test_a_run_says_so_if_its_only_step_has_a_rate_of_zero(tmp_path, tiny, data):
    """A launcher's large batch and warm-up do that to a small set."""
    flags = ("--hf-model", tiny("llava"), "--train-data-path", data, BASE, "--train-epochs 1 --lr-warmup-fraction 0.03")
    for batch, is_wasted in ((16, True), (4, False)):
        run = train(tmp_path, *flags, "--num-workers 0 --global-batch-size", batch, reuse=True).succeeded()
        assert all(line["lr"] == 0 for line in run.steps) == ("nothing is learnt" in run.outputs[0]) == is_wasted


def test_each_sample_comes_once_an_epoch_in_steps_that_no_layout_changes(tmp_path, tiny, data):
    flags = ("--hf-model", tiny("llava"), "--train-data-path", data, BASE, "--train-epochs 2 --global-batch-size 4")
    alone = train(tmp_path, *flags).succeeded().steps
    spread = train(tmp_path, *flags, "--context-parallel-size 2 --num-workers 1", ranks=4).succeeded().steps
    tokens = sum(sample["input_ids"].numel() for sample in oracle.load_samples(tiny("llava"), data))
    assert sum(line["samples"] for line in alone) == 2 * len(MIXED)
    assert sum(line["tokens"] for line in alone) == 2 * tokens
    assert min(line["tokens"] for line in alone) <= 3 * 140, "no step was short"
    assert [line["tokens"] for line in spread] == [line["tokens"] for line in alone]
    assert [line["loss"] for line in spread] == pytest.approx([line["loss"] for line in alone], rel=1e-5)


@pytest.mark.parametrize(
    ("layout", "normalization"),
    [("", "sample"), ("--pipeline-model-parallel-size 2", "token"), ("--use-torch-fsdp2", "sqrt")],
)
def test_validation_and_test_losses_cover_their_whole_sets(tmp_path, tiny, data, layout, normalization):
    valid = write_conversations(tmp_path / "valid.jsonl", (1, 0, 2, 0, 1, 0, 1), seed=1)
    test = write_conversations(tmp_path / "test.jsonl", (1,), seed=2)
    sets = ("--train-data-path", data, "--valid-data-path", valid, "--test-data-path", test)
    flags = f"--train-iters 4 --eval-interval 2 --global-batch-size 2 --loss-normalization {normalization} {layout}"
    export = tmp_path / "export"
    run = train(tmp_path, "--hf-model", tiny("llava"), *sets, BASE, flags, "--export-hf", export, ranks=2).succeeded()
    first, last, tested = (line for line in run.lines if "loss" not in line)
    assert [line["iteration"] for line in (first, last, tested)] == [2, 4, 4]
    for loss, path in ((last["valid_loss"], valid), (tested["test_loss"], test)):
        wanted = oracle.evaluate(load(export), oracle.load_samples(tiny("llava"), path), normalization)
        assert loss == pytest.approx(wanted, rel=1e-5)


def test_a_split_holds_rows_out_of_training(tmp_path, tiny, data):
    flags = ("--hf-model", tiny("llava"), "--data-path", data, "--split 75,25,0 --train-epochs 1", BASE)
    run = train(tmp_path, *flags).succeeded()
    assert sum(line["samples"] for line in run.steps) == 9
    assert run.lines[-1]["valid_loss"] > 0


class AssertsFusedAdam(Callback):
    def on_train_start(self, context):
        assert all(group["fused"] for group in context.optimizer.param_groups)
        print("the user's own print")


def test_reports_are_short_on_the_console_and_whole_in_files(tmp_path, tiny, data):
    flags = ("--hf-model", tiny("llava"), "--train-data-path", data, BASE, "--train-iters 3")
    run = train(tmp_path, *flags, "--tensorboard-dir", tmp_path / "board", callbacks=[AssertsFusedAdam()]).succeeded()
    console = run.outputs[0].splitlines()
    assert len(console) < 20
    assert "the user's own print" in console
    assert "  rung     restated by megamm, on text, image; takes packs, DP, FSDP, TP, PP, CP" in console
    assert sum("ETA" in line for line in console) == 3
    assert len((run.folder / "megatron.log").read_text().splitlines()) > 500
    fields = "loss grad_norm lr samples tokens supervised_tokens seconds tokens_per_s mfu peak_memory_bytes"
    assert all(line[field] > 0 for line in run.steps for field in fields.split())
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    for tag, field in (("lm loss", "loss"), ("grad-norm", "grad_norm"), ("tokens", "tokens")):
        assert [event.value for event in board.Scalars(tag)] == pytest.approx([line[field] for line in run.steps])


@pytest.mark.parametrize("frozen", [(), ("vision",), ("vision", "language")])
def test_counted_flops_are_those_that_torch_counts(tiny, data, frozen):
    """With a full square of attention and the head on every token, as eager Hugging Face computes them."""
    source, sample = open_source(str(tiny("idefics3"))), oracle.load_samples(tiny("idefics3"), data)[0]
    model = AutoModelForImageTextToText.from_pretrained(source.folder, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        parameter.requires_grad = oracle.component(name) not in frozen
    with FlopCounterMode(display=False) as counter:
        model(**sample).loss.backward()
    tokens, tiles = sample["input_ids"].numel(), sample["pixel_values"].shape[1]
    work = Work(
        tokens=tokens,
        supervised_tokens=tokens,
        attended=tokens**2,
        media_tokens=4 * tiles,
        patches=16 * tiles,
        patches_attended=256 * tiles,
    )
    assert FlopCounter(Architecture(source.config, source.family, source.plan), frozen)(work) == pytest.approx(
        counter.get_total_flops(), rel=0.02
    )


def test_the_example_script_brings_its_own_data_loss_and_flag(tmp_path, tiny):
    hooks = {
        "dataset_provider": pretrain_custom.dataset_provider,
        "loss_func": pretrain_custom.loss_func,
        "extra_args_provider": pretrain_custom.add_flags,
    }
    flags = "--train-iters 1 --no-shuffle --no-packing --global-batch-size 2 --focal-gamma 40"
    run = train(tmp_path, "--hf-model", tiny("llava"), BASE, flags, ranks=2, **hooks).succeeded()

    model, processor, losses = load(tiny("llava")), AutoProcessor.from_pretrained(tiny("llava")), []
    for row in (pretrain_custom.ColouredSquares(range(40, 100))[index] for index in range(2)):
        question = [{"type": "image", "image": row["images"][0]}, {"type": "text", "text": "What colour is this?"}]
        reply = [{"type": "text", "text": row["messages"][1]["content"]}]
        sample = oracle.encode(
            processor, [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        )
        labels = sample["labels"][0, 1:]
        losses.append(
            torch.nn.functional.cross_entropy(model(**sample).logits[0, :-1], labels, reduction="none")[labels >= 0]
        )
    plain = torch.cat(losses).detach()
    assert run.steps[0]["ce_loss"] == pytest.approx(float(plain.mean()), rel=1e-5)
    assert run.steps[0]["loss"] == pytest.approx(float(((1 - torch.exp(-plain)) ** 40 * plain).mean()), rel=1e-5)
    assert {"valid_loss", "valid_ce_loss"} <= run.lines[-1].keys()
