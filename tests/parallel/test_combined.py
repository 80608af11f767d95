"""Towers on all stages, shared videos, rings, offload and hidden transfers give plain Hugging Face's numbers together.

tests/gpu calls the `assert_` functions too. Their `train` is `launch.train` with its folder given.
"""

import functools
import json

import pytest
from transformers import AutoProcessor

from tests.families.test_omni import HEARING, QWEN3, SMALL, mixed, stock_inputs  # noqa: F401 (a fixture)
from tests.models.test_lora import EVERYWHERE
from tests.objectives import test_distillation
from tests.parallel.test_long_video import LARGER, flags_for, video_rows
from tests.support import launch, oracle
from tests.support.adapters import save_adapter, trained_parameters
from tests.support.conversations import write_conversations
from tests.support.frozen_step import FROZEN_STEP, assert_matches
from tests.support.layouts import (
    ALL_STAGES,
    EP_OVERLAP,
    FULL,
    HALVES,
    HYBRID,
    INTERLEAVED,
    KEPT,
    OFFLOAD,
    OVERLAPPED,
    TP_OVERLAP,
    UNPACKED,
    WARMUP_FLUSH,
    cp,
    ep,
    pp,
    tp,
)
from tests.support.parity import BASE, assert_same_steps, assert_same_update, expect

RING, PIPELINE, NO_ROOM = cp(2, "p2p"), f"{pp(2)} {ALL_STAGES}", "--tower-memory 0"
VIDEO_CASES = {
    "pipeline": (
        "qwen3_vl_moe",
        8,
        f"{PIPELINE} {INTERLEAVED} {WARMUP_FLUSH} {RING} {tp(2)} {TP_OVERLAP} {ep(2)} {HALVES} {OFFLOAD} {OVERLAPPED}",
    ),
    "fsdp": ("qwen3_5_moe", 4, f"{HYBRID} {KEPT} {RING} {ep(2)} {EP_OVERLAP} {OFFLOAD} --balance-towers"),
}
LATER_STAGES = """
train-stages:
  1: {use-torch-fsdp2: false, num-distributed-optimizer-instances: null, pipeline-model-parallel-size: 2,
      context-parallel-size: 2, cp-comm-type: p2p, cpu-offloading-num-layers: 9, min-offloaded-tensor-size: 0}
  3: {tower-placement: first-stage, context-parallel-size: 1, cp-comm-type: null, tensor-model-parallel-size: 2,
      sequence-parallel: true, tp-comm-overlap: true, tp-regather: true}
"""


def assert_videos_train(train, folder, tiny, case):
    """The first and the third step have a long video, a short one and text. The second has no media."""
    name, ranks, flags = VIDEO_CASES[case]
    model = tiny(name)
    data, samples = video_rows(folder, model, 60, LARGER)
    rows, order = data.read_text().splitlines(keepends=True), [0, 1, 2, 3, 1, 3, 1, 3]
    data.write_text("".join(rows[row] for row in order))
    inputs = *flags_for(model, samples, LARGER), "--train-iters 3 --train-data-path", data
    run = train(*inputs, flags, ranks=ranks, record=(1, 2, 3)).succeeded()
    assert_same_steps(run, oracle.train(model, [samples[row] for row in order], [4, 4, 4])[0])


def assert_an_adapter_learns_from_a_teacher(train, folder, tiny):
    """The towers have adapters too, and run again for their backward pass. Each step has fewer images than ranks."""
    model, teacher = tiny("qwen3_vl"), tiny("qwen3_vl_moe", **test_distillation.OTHER)
    data = write_conversations(folder / "rows.jsonl", (2, 0, 1, 0, 0, 0, 0, 1))
    student = save_adapter(model, folder / "adapter", **EVERYWHERE)
    inputs = "--hf-model", model, "--teacher-model", teacher, "--lora-load", folder / "adapter"
    flags = FROZEN_STEP, UNPACKED, test_distillation.flags_for("jsd"), PIPELINE, NO_ROOM, RING, OFFLOAD, FULL
    run = train(*inputs, "--train-data-path", data, *flags, ranks=4, record=(1, 2)).succeeded()
    losses = functools.partial(test_distillation.distilled_losses, student, oracle.load_model(teacher), "jsd")
    assert_matches(run, [(x, x) for x in oracle.load_samples(model, data)], trained_parameters(student), losses)
    assert [line["towers_recomputed"] for line in run.steps] == [1, 1]


def assert_sound_trains_beside_a_cached_tower(train, tiny, mixed):  # noqa: F811
    (path, rows), model = mixed, tiny(QWEN3)
    flags = f"--tower-cache-gib 1 --freeze vision {PIPELINE} {NO_ROOM} {ep(2)} {HALVES} {OFFLOAD}"
    steps = f"--train-iters 2 --seq-length 200 --global-batch-size 8 --processor-kwargs '{json.dumps(HEARING)}'"
    inputs = "--hf-model", model, "--train-data-path", path
    run = train(*inputs, BASE, UNPACKED, flags, steps, ranks=4, record=(1, 2)).succeeded()
    samples = [stock_inputs(AutoProcessor.from_pretrained(model), *row, size=SMALL) for row in rows]
    assert_same_steps(run, oracle.train(model, samples, [8, 8], frozen=("vision",))[0])
    assert all(0 < line["towers_recomputed"] < 1 for line in run.steps)


@pytest.fixture
def train(tmp_path):
    return functools.partial(launch.train, tmp_path, reuse=True)


@pytest.mark.parametrize("case", VIDEO_CASES)
def test_videos(train, tmp_path, tiny, case):
    assert_videos_train(train, tmp_path, tiny, case)


def test_an_adapter_and_a_teacher(train, tmp_path, tiny):
    assert_an_adapter_learns_from_a_teacher(train, tmp_path, tiny)


def test_sound_with_one_tower_cached_and_the_other_recomputed(train, tiny, mixed):  # noqa: F811
    assert_sound_trains_beside_a_cached_tower(train, tiny, mixed)


def test_a_run_in_stages(tmp_path, tiny, data):
    """The weights and Adam's state go from hybrid sharding to towers on all stages, and then to the first stage."""
    model, export = tiny("qwen3_vl_moe"), tmp_path / "export"
    (tmp_path / "run.yaml").write_text(LATER_STAGES)
    files = "--train-data-path", data, "--config", tmp_path / "run.yaml"
    files += "--save", tmp_path / "saved", "--export-hf", export
    flags = "--hf-model", model, *files, BASE, UNPACKED, HYBRID, ep(2), HALVES
    run = launch.train(tmp_path, *flags, ranks=4, record=(1, 2, 3, 4))
    expected, trained = expect(model, data, (4,) * 4)
    assert_same_steps(run.succeeded(), expected)
    assert_same_update(model, export, trained)
    assert ["towers_recomputed" in line for line in run.steps] == [False, True, True, False]
