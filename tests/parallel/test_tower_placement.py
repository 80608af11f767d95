"""Towers on all pipeline stages give plain Hugging Face's numbers.

They are the default under a pipeline, so the tests of each objective hold them to their own oracles too.
"""

import json
from unittest import mock

import pytest
import torch

from megamm.data.loader import pending_step
from tests.objectives import test_distillation
from tests.support import oracle
from tests.support.conversations import chat, noise_image, write_conversations, write_rows
from tests.support.launch import train
from tests.support.layouts import (
    ALL_STAGES,
    FIRST_STAGE,
    FULL,
    INTERLEAVED,
    OVERLAPPED,
    SHARDED,
    SP,
    UNPACKED,
    cp,
    ep,
    pp,
    tp,
)
from tests.support.parity import BASE, assert_parity, assert_same_steps, assert_same_update, expect

from megatron.training.callbacks import Callback

NO_ROOM, CACHED = "--tower-memory 0", "--tower-cache-gib 1"
# Unpacked, the second step has no media, and the fourth has one image for all ranks.
UNEVEN = (1, 0, 2, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 0, 0, 1)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    return write_conversations(tmp_path_factory.mktemp("uneven") / "rows.jsonl", UNEVEN)


@pytest.mark.parametrize(
    ("name", "ranks", "flags", "frozen"),
    [
        ("qwen3_vl", 4, f"{pp(2)} {INTERLEAVED} {OVERLAPPED} {NO_ROOM}", ()),
        ("qwen2_5_vl", 4, f"{pp(2)} {OVERLAPPED} --balance-towers {FULL} --tower-batch step", ()),
        ("qwen3_vl_moe", 8, f"{tp(2)} {SP} {pp(2)} {ep(2)} {SHARDED} --balance-towers {NO_ROOM}", ("language",)),
        ("smolvlm", 4, f"{pp(2)} {cp(2)} --decoder-first-pipeline-num-layers 0 {NO_ROOM}", ("vision",)),
    ],
)
def test_layouts_and_validation(tmp_path, tiny, uneven, name, ranks, flags, frozen):
    """In the third and the fourth step one of two replicas has only text."""
    model, validation = tiny(name), f"--valid-data-path {uneven} --eval-interval 2 --eval-iters 2"
    flags = f"{ALL_STAGES} {flags} {UNPACKED} {validation}"
    flags += f" --freeze {' '.join(frozen)}" if frozen else ""
    run = assert_parity(tmp_path, model, uneven, flags, ranks, frozen=frozen)
    _, trained = expect(model, uneven, (4,) * 4, frozen=frozen)
    wanted = oracle.evaluate(trained, oracle.load_samples(model, uneven)[:8])
    assert run.lines[-1]["valid_loss"] == pytest.approx(wanted, rel=1e-5)
    repeats = NO_ROOM in flags and "vision" not in frozen
    assert [line["towers_recomputed"] for line in run.steps] == [repeats, 0, repeats, repeats]
    assert "on all stages" in run.outputs[0]


class CountWork(Callback):
    """Prints, for each step, the images that this rank decoded and the patches of each call of a Qwen tower."""

    def on_train_start(self, context):
        self.patches = []
        self.decode = mock.patch.object(pending_step, "decode_media", wraps=pending_step.decode_media).start()
        torch.nn.modules.module.register_module_forward_pre_hook(self.count)

    def count(self, module, args):
        if type(module).__name__.endswith("VisionPatchEmbed"):
            self.patches.append(len(args[0]))

    def on_train_step_end(self, context):
        decoded = sum(len(call.args[2]) for call in self.decode.call_args_list)
        with open(1, "w", closefd=False) as output:
            print("tower work", json.dumps([decoded, self.patches]), file=output)
        self.patches = []
        self.decode.reset_mock()


def tower_work(run):
    """[step][rank]"""
    lines = ([line for line in output.splitlines() if line.startswith("tower work")] for output in run.outputs)
    return list(zip(*([json.loads(line.removeprefix("tower work")) for line in own] for own in lines), strict=True))


def test_ranks_take_even_shares_in_bounded_calls_and_keep_what_fits(tmp_path, tiny):
    """A step has 12 images of 100 patches and 25 tokens. A call takes up to 140 tokens, and 1 MiB holds one image's."""
    model, images = tiny("qwen2_5_vl"), [noise_image(tmp_path / f"{n}.png", (168, 168), n) for n in range(3)]
    data = write_rows(tmp_path / "rows.jsonl", [chat("what", "a cat", *images)] * 4)
    flags = "--hf-model", model, "--train-data-path", data, BASE, "--train-iters 1", pp(2), "--tower-memory 1"
    run = train(tmp_path, *flags, ranks=2, record=[1], callbacks=[CountWork()]).succeeded()
    assert_same_steps(run, expect(model, data, (4,))[0])
    assert tower_work(run) == [([6, [500, 100, 500]],) * 2]
    assert run.steps[0]["towers_recomputed"] == pytest.approx(5 / 6)
    assert 2**17 < run.steps[0]["tower_memory_bytes"] <= 2**20


def test_a_cached_item_returns_to_the_stage_that_has_it(tmp_path, tiny):
    model, data = tiny("qwen3_vl"), write_conversations(tmp_path / "rows.jsonl", (2, 0, 1, 1, 0, 1))
    flags = "--hf-model", model, "--train-data-path", data, BASE, UNPACKED, "--train-iters 3 --freeze vision", CACHED
    run = train(tmp_path, *flags, pp(3), ranks=3, record=[1, 2, 3], callbacks=[CountWork()]).succeeded()
    assert_same_steps(run, expect(model, data, (4, 4, 4), frozen=("vision",))[0])
    first, _, third = ([decoded for decoded, _ in ranks] for ranks in tower_work(run))
    assert (sum(first), min(first), third) == (4, 1, [0, 0, 0])


def test_a_teachers_towers_are_on_all_stages_and_cached_too(tmp_path, tiny, data):
    case = {"names": ("qwen3_vl", "qwen3_vl"), "kind": "jsd", "lora": True, "ranks": 2, "flags": f"{pp(2)} {CACHED}"}
    test_distillation.test_a_teacher_of_other_sizes_beside_the_student(tmp_path, tiny, data, **case)


def test_a_recomputed_call_has_the_dropout_masks_of_the_first(tmp_path, tiny, data):
    """The second step also shows that recomputing leaves the generators where they were."""
    flags = "--hf-model", tiny("qwen3_vl"), "--train-data-path", data, BASE, "--train-iters 2", pp(2), ALL_STAGES
    lora = "--lora-rank 2 --lora-targets vision language --lora-dropout 0.5"
    kept, repeated = (
        train(tmp_path, *flags, lora, memory, ranks=2, record=[2], reuse=True).succeeded() for memory in ("", NO_ROOM)
    )
    assert [run.steps[1]["towers_recomputed"] for run in (kept, repeated)] == [0, 1]
    torch.testing.assert_close(repeated.gradients(2), kept.gradients(2), rtol=1e-5, atol=1e-8)


def test_a_checkpoint_with_its_optimizer_moves_between_placements(tmp_path, tiny, data):
    model, saved, export = tiny("qwen3_vl"), tmp_path / "saved", tmp_path / "export"
    flags = "--hf-model", model, "--train-data-path", data, BASE, pp(2), SHARDED, "--save", saved, "--load", saved
    lines = train(tmp_path, *flags, ALL_STAGES, "--exit-interval 1", ranks=2, reuse=True).succeeded().steps
    for rest in (f"{FIRST_STAGE} --exit-interval 2", f"{ALL_STAGES} --export-hf {export}"):
        lines += train(tmp_path, *flags, rest, ranks=2).succeeded().steps
    expected, trained = expect(model, data, tuple(line["samples"] for line in lines))
    assert [line["loss"] for line in lines] == pytest.approx([step.loss for step in expected], rel=1e-5)
    assert_same_update(model, export, trained)
