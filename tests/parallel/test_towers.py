"""Balancing, batching and caching the towers' work change where and how often they run, and no number."""

import json

import pytest
from transformers import AutoProcessor

from tests.families.test_omni import HEARING, QWEN3, SMALL, mixed, stock_inputs  # noqa: F401 (a fixture)
from tests.objectives import test_distillation, test_draft
from tests.support import oracle
from tests.support.conversations import chat, noise_image, write_conversations, write_rows
from tests.support.launch import train
from tests.support.layouts import FIRST_STAGE, FSDP, FULL, INTERLEAVED, OVERLAPPED, SP, UNPACKED, cp, ep, pp, tp
from tests.support.parity import BASE, assert_same_steps

from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback

BALANCED, CACHED = "--balance-towers", "--tower-cache-gib 1"


class CountTowerRows(Callback):
    """Prints the rows that the first layer of a Qwen vision tower took in each of its calls of a step."""

    def on_train_start(self, context):
        self.rows = []
        for name, module in unwrap_model(context.model[0]).named_modules():
            if name.endswith("visual.blocks.0.norm1"):
                module.register_forward_pre_hook(lambda _, args: self.rows.append(len(args[0])))

    def on_train_step_end(self, context):
        with open(1, "w", closefd=False) as output:
            print("tower rows", self.rows, file=output)
        self.rows = []


def tower_rows(run):
    """[rank][step][call]"""
    lines = ([line for line in output.splitlines() if line.startswith("tower rows")] for output in run.outputs)
    return [[json.loads(line.removeprefix("tower rows")) for line in own] for own in lines]


def run_as_plain_hf(tmp_path, model, data, flags, ranks, steps, samples=None, frozen=()):
    flags += f" {UNPACKED} --train-iters {steps}" + (f" --freeze {' '.join(frozen)}" if frozen else "")
    inputs, hooks = ("--hf-model", model, "--train-data-path", data), [CountTowerRows()]
    run = train(tmp_path, *inputs, BASE, flags, ranks=ranks, record=range(steps + 1), callbacks=hooks, reuse=True)
    run.succeeded()
    counts = [line["samples"] for line in run.steps]
    expected, _ = oracle.train(model, samples or oracle.load_samples(model, data), counts, frozen=frozen)
    assert_same_steps(run, expected)
    return run


@pytest.mark.parametrize(
    ("name", "ranks", "flags", "frozen"),
    [
        ("qwen3_vl", 4, f"{BALANCED} {pp(2)} {FIRST_STAGE} {INTERLEAVED} {OVERLAPPED}", ()),
        ("smolvlm", 4, f"{BALANCED} {cp(2)} --tower-batch 1", ("vision", "language")),
        ("qwen3_vl", 2, f"{BALANCED} {FSDP} {FULL}", ()),
        ("qwen3_vl_moe", 2, f"--tower-batch step {ep(2)}", ("language",)),
    ],
)
def test_layouts(tmp_path, tiny, data, name, ranks, flags, frozen):
    """In the third step one replica has only text."""
    run_as_plain_hf(tmp_path, tiny(name), data, flags, ranks, steps=3, frozen=frozen)


def test_one_samples_images_are_shared_by_all_ranks_around_a_skipped_sample_and_a_short_step(tmp_path, tiny):
    model, images = tiny("qwen2_5_vl"), [noise_image(tmp_path / f"{n}.png", (56, 56), n) for n in range(4)]
    rows = [chat("what", "a cat", *images), chat("what", "a"), chat("what", "a dog"), chat("a", "a", images[0])]
    good, half = write_rows(tmp_path / "good.jsonl", rows), noise_image(tmp_path / "half.jpg", (56, 56))
    half.write_bytes(half.read_bytes()[:1000])
    data = write_rows(tmp_path / "rows.jsonl", [*rows[:3], chat("what", "a", half), rows[3]])
    flags = f"{BALANCED} {tp(2)} {SP} --on-bad-sample skip --valid-data-path {good} --num-workers 1"
    inputs = "--hf-model", model, "--train-data-path", data, BASE.replace("--train-iters 4", "--train-epochs 1")
    run = train(tmp_path, *inputs, UNPACKED, flags, ranks=4, record=[1, 2], callbacks=[CountTowerRows()]).succeeded()
    samples = oracle.load_samples(model, good)
    expected, trained = oracle.train(model, samples, [3, 1])
    assert_same_steps(run, expected)
    assert run.lines[-1]["valid_loss"] == pytest.approx(oracle.evaluate(trained, samples), rel=1e-5)
    assert sum(sum(first) for first, _ in tower_rows(run)) == 4 * 16
    assert sum(bool(first) for first, _ in tower_rows(run)) >= 3  # The skipped image had been assigned too.


def test_a_round_takes_one_call_of_the_tower(tmp_path, tiny):
    data = write_conversations(tmp_path / "rows.jsonl", (1, 2, 1, 1))
    run = run_as_plain_hf(tmp_path, tiny("qwen2_5_vl"), data, "--tower-batch 3", ranks=1, steps=2)
    assert [len(calls) for calls in tower_rows(run)[0]] == [2, 2]


@pytest.mark.parametrize(("frozen", "flags"), [(("vision",), ""), (("vision", "projector"), FSDP)])
def test_a_frozen_tower_runs_in_the_first_epoch_only(tmp_path, tiny, frozen, flags):
    data = write_conversations(tmp_path / "rows.jsonl", (2, 0, 1, 1, 0, 1))  # They change ranks between epochs.
    run = run_as_plain_hf(tmp_path, tiny("qwen3_vl"), data, f"{CACHED} {flags}", ranks=2, steps=3, frozen=frozen)
    rows = tower_rows(run)
    blank = rows[0][2] if flags else []  # which keeps FSDP's ranks in step
    assert all(first != blank == third for first, _, third in rows)


def test_video_and_sound_are_balanced_and_only_the_frozen_towers_results_are_kept(tmp_path, tiny, mixed):  # noqa: F811
    (path, rows), model = mixed, tiny(QWEN3)
    flags = f"{CACHED} --seq-length 200 --global-batch-size 8 --processor-kwargs '{json.dumps(HEARING)}'"
    samples = [stock_inputs(AutoProcessor.from_pretrained(model), *row, size=SMALL) for row in rows]
    run = run_as_plain_hf(tmp_path, model, path, flags, ranks=2, steps=2, samples=samples, frozen=("audio",))
    assert all(any(steps) for steps in zip(*tower_rows(run), strict=True))


def test_a_teachers_media_is_balanced_and_kept_apart_from_its_students(tmp_path, tiny, data):
    case = {"names": ("qwen3_vl", "qwen3_vl"), "kind": "forward-kl", "lora": True, "ranks": 2, "flags": CACHED}
    test_distillation.test_a_teacher_of_other_sizes_beside_the_student(tmp_path, tiny, data, **case)


def test_a_drafts_target_is_balanced_and_cached(tmp_path, tiny, data):
    test_draft.assert_draft_matches(tmp_path, tiny("gemma3"), data, CACHED, "--global-batch-size 12", UNPACKED, ranks=2)
