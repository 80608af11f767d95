"""A run in stages, against plain torch with the same changes at the same steps."""

import json
import os
import signal

import pytest
import torch

import pretrain_vlm
from megamm.errors import UserError
from megamm.flags.parser import parse_flags
from megamm.flags.rules import check_flags
from tests.support import oracle
from tests.support.conversations import chat, write_conversations, write_rows
from tests.support.launch import train, words
from tests.support.layouts import UNPACKED
from tests.support.parity import BASE, assert_same_steps, assert_same_update

from megatron.training.callbacks import Callback

FEW_PIXELS = 4096
SMALL = {"shortest_edge": FEW_PIXELS // 4, "longest_edge": FEW_PIXELS}
STAGES = f"""
freeze: [vision, language]
max-pixels: {FEW_PIXELS}
train-stages:
  2: {{freeze: [vision], lr: 5e-4, max-pixels: null, seq-length: 150, use-distributed-optimizer: true}}
  4: {{freeze: [], global-batch-size: 2, pipeline-model-parallel-size: 2, use-distributed-optimizer: false}}
"""
# For each step: what is frozen, the peak rate, the rows and the processor's settings.
STEPS = [
    *[(("vision", "language"), 1e-3, 4, json.dumps({"size": SMALL}))] * 2,
    *[(("vision",), 5e-4, 4, "{}")] * 2,
    *[((), 5e-4, 2, "{}")] * 3,
]


def plain_run(folder, data):
    """One AdamW for the whole run, which leaves a parameter without a gradient alone. The rate falls linearly."""
    model, steps, taken = oracle.load_model(folder, dtype=torch.float32).train(), [], 0
    groups = [{"params": [x], "weight_decay": 0.1 * (x.ndim > 1)} for x in model.parameters()]
    update = torch.optim.AdamW(groups, eps=1e-5)
    for done, (frozen, rate, count, settings) in enumerate(STEPS):
        for name, parameter in model.named_parameters():
            parameter.requires_grad = oracle.component(name) not in frozen
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        samples = oracle.load_samples(folder, data, settings)
        batch, taken = samples[taken : taken + count], taken + count
        loss = sum(oracle.weighted_losses(model, batch))
        loss.backward()
        norm = float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        for group in update.param_groups:
            group["lr"] = rate * (1 - done / len(STEPS))
        update.step()
        tokens = sum(sample["input_ids"].numel() for sample in batch)
        steps.append(oracle.Step(loss.item(), norm, {}, tokens, sum(int((x["labels"] != -100).sum()) for x in batch)))
    return steps, model


def script(argv, **hooks):
    pretrain_vlm.main(argv, **hooks)
    print("the script goes on")


class Terminate(Callback):
    def __init__(self, step):
        self._step = step

    def on_eval_start(self, context):
        if context.train_state.iteration == self._step:
            os.kill(os.getpid(), signal.SIGTERM)


def test_stages_give_the_numbers_of_plain_torch_through_a_stop_in_the_last(tmp_path, tiny):
    model, export, saved = tiny("qwen3_vl"), tmp_path / "export", tmp_path / "saved"
    data = write_conversations(tmp_path / "train.jsonl", (1, 0, 2, 1) * 6)
    (tmp_path / "run.yaml").write_text(STAGES)
    flags = ("--hf-model", model, "--train-data-path", data, "--config", tmp_path / "run.yaml", "--export-hf", export)
    flags += (BASE, UNPACKED, "--lr-decay-style linear --train-iters 7 --exit-interval 5", "--save", saved)
    first = train(tmp_path, *flags, "--load", saved, ranks=2).succeeded()
    assert not (export / "config.json").exists()
    second = train(tmp_path, *flags, "--load", saved, ranks=2).succeeded()

    expected, trained = plain_run(model, data)
    assert_same_steps(first, expected[:5])
    assert_same_steps(second, expected[5:])
    assert_same_update(model, export, trained)
    assert "stage    2 of 3, steps 3 to 4" in first.outputs[0]


def test_weights_and_schedules_change_and_a_signal_between_stages_stops_the_job(tmp_path, tiny):
    short, long = (write_rows(tmp_path / f"{n}.jsonl", [chat("red", "red " * n)] * 12) for n in (2, 9))
    stages = {
        "2": {"train-data-path": [1, str(short), 3, str(long)], "lr-warmup-iters": 2},
        "5": {"lr-warmup-iters": 0},
    }
    flags = ("--hf-model", tiny("qwen3_vl"), BASE, UNPACKED, "--train-data-path 3", short, "1", long, "--train-iters 7")
    flags += ("--lr-decay-style linear --lr-schedule-per-stage --exit-signal-handler --train-stages",)
    flags += (f"'{json.dumps(stages)}'", "--valid-data-path", short, "--test-data-path", long)
    flags += ("--save", tmp_path / "saved", "--load", tmp_path / "saved")
    first = train(tmp_path, *flags, main=script, callbacks=[Terminate(5)]).succeeded()
    second = train(tmp_path, *flags).succeeded()

    assert first.outputs[0].count("the script goes on") == 1
    assert [line["iteration"] for line in first.lines if "valid_loss" in line] == [2, 5]
    assert [line["iteration"] for line in first.lines + second.lines if "test_loss" in line] == [7]
    rates = [line["lr"] / 1e-3 for line in first.steps + second.steps]
    assert rates == pytest.approx([1, 0.5, 0, 0.5, 1, 1, 0.5])
    of_short, of_long = (oracle.load_samples(tiny("qwen3_vl"), x)[0]["input_ids"].numel() for x in (short, long))
    wanted = [3 * of_short + of_long] * 2 + [of_short + 3 * of_long] * 5
    assert [line["tokens"] for line in first.steps + second.steps] == wanted


@pytest.mark.parametrize(
    ("stage", "more", "phrases"),
    [
        ({"train-data-path": "absent.jsonl"}, "", ["stage 2 of --train-stages", "absent.jsonl"]),
        ({"tensor-model-parallel-size": 3}, "", ["stage 2 of --train-stages", "does not divide"]),
        ({"lr-warmup-iters": 9}, "--lr-schedule-per-stage", ["stage 2 of --train-stages", "warm-up takes 9 steps"]),
        ({}, "--train-stage 2", ["takes steps 3 to 4", "step 1"]),
        ({}, "--no-save-optim", ["Give --save"]),
        ({}, "--train-iters 2", ["counts the steps of all stages"]),
    ],
)
def test_a_fault_in_a_later_stage_ends_all_ranks_before_the_first_step(tmp_path, tiny, data, stage, more, phrases):
    flags = ("--hf-model", tiny("qwen3_vl"), "--train-data-path", data, BASE, more, "--save", tmp_path / "saved")
    run = train(tmp_path, *flags, f"--train-stages '{json.dumps({2: stage})}'", ranks=2).refused(*phrases)
    assert not (run.folder / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("stages", "more", "phrase"),
    [
        ({}, "", "is empty"),
        ({"0": {}}, "", "not the number of a step"),
        ({"soon": {}}, "", "not the number of a step"),
        ({"2": 5}, "", "needs a mapping"),
        ({"2": {"seq-lenght": 5}}, "", "after step 2: .*--seq-length"),
        ({"2": {"seed": 5}}, "", "--seed is the same in all stages"),
        ({"2": {"lr-warmup-iters": 1}}, "", "Add --lr-schedule-per-stage"),
        ({"2": {"freeze": []}}, "--lora-rank 4", "cannot change beside --lora-rank"),
        ({"2": {"max-pixels": 9}}, "", "needs --hf-model"),
        ({"2": {}}, "--train-stage 3", "has 2 stages"),
    ],
)
def test_stages_that_cannot_work_are_refused_by_name(stages, more, phrase):
    with pytest.raises(UserError, match=phrase):
        check_flags(parse_flags([*words(BASE, more), "--train-stages", json.dumps(stages)]))


def test_a_stage_keeps_the_changes_of_those_before_it():
    stages = json.dumps({"9": {"lr": 0.5}, "10": {"packing": False}, "2": {"freeze": ["audio"], "lr": 0.25}})
    flags = [*words(BASE, "--freeze vision --freeze language"), f"--train-stages={stages}", "--train-stage"]
    configs = [parse_flags([*flags, str(number)]) for number in (1, 2, 3, 4)]
    assert [(x.optimizer.freeze, x.optimizer.lr, x.data.packing, x.stages.start, x.stages.end) for x in configs] == [
        (("vision", "language"), 1e-3, True, 0, 2),
        (("audio",), 0.25, True, 2, 9),
        (("audio",), 0.5, True, 9, 10),
        (("audio",), 0.5, False, 10, None),
    ]


def test_the_stages_of_a_yaml_file_are_not_taken_for_a_section(tmp_path):
    (tmp_path / "run.yaml").write_text("train-stages:\n  2: {clip-grad: 0.5}\n")
    config = parse_flags(words(BASE, "--config", tmp_path / "run.yaml"))
    assert (config.stages.end, config.value_of("--clip-grad")) == (2, 1.0)
