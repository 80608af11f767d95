"""Training in fp32 on a GPU gives the numbers of plain Hugging Face on the CPU, and exports its weights."""

import pytest

from tests.parallel.test_long_video import assert_shared_like_plain_hf
from tests.support import oracle
from tests.support.conversations import write_conversations
from tests.support.layouts import (
    FIRST_STAGE,
    FSDP,
    FULL,
    HYBRID,
    INTERLEAVED,
    KEPT,
    OVERLAPPED,
    SHARDED,
    SP,
    UNPACKED,
    cp,
    ep,
    pp,
    tp,
)
from tests.support.parity import BASE, STEPS, assert_same_steps, assert_same_update, expect

SMALL = f"{BASE} --global-batch-size 2"
OFFLOADED = f"{SHARDED} --optimizer-cpu-offload --optimizer-offload-fraction 0.5"


def assert_parity(gpu, model, data, *flags, steps=2, frozen=(), **options):
    export = gpu.folder / "export"
    inputs = ("--hf-model", model, "--train-data-path", data, "--export-hf", export, SMALL, f"--train-iters {steps}")
    run = gpu.train(*inputs, *flags, record=range(1, steps + 1), **options)
    assert [line["iteration"] for line in run.steps] == list(range(1, steps + 1))
    expected, trained = expect(model, data, tuple(line["samples"] for line in run.steps), frozen=frozen)
    assert_same_steps(run, expected)
    assert_same_update(model, export, trained)
    return run, trained


@pytest.mark.parametrize(
    ("family", "ranks", "flags"),
    [
        ("qwen3_vl", 1, ""),
        ("qwen3_vl_moe", 1, "--fused-kernels off"),
        ("qwen3_5", 1, ""),
        ("smolvlm", 1, OFFLOADED),
        ("llava", 1, f"{OFFLOADED} --overlap-cpu-optimizer-d2h-h2d"),
        ("qwen3_vl", 2, OVERLAPPED),
        ("qwen3_vl", 2, f"{tp(2)} {SP}"),
        ("qwen3_vl", 2, f"{pp(2)} {FIRST_STAGE}"),
        ("qwen3_vl", 3, pp(3)),
        ("qwen3_vl", 2, cp(2)),
        ("qwen2_5_vl", 2, cp(2, "p2p")),
        ("qwen3_5", 2, cp(2, "a2a")),
        ("qwen3_vl_moe", 4, f"{HYBRID} {KEPT} {ep(2)} {UNPACKED} --global-batch-size 8"),
        ("qwen3_vl", 2, "--balance-towers"),
        ("qwen3_vl_moe", 2, f"{ep(2)} --deterministic-mode"),
    ],
)
def test_fp32_matches_plain_hf(gpu, tiny, data, family, ranks, flags):
    assert_parity(gpu, tiny(family), data, flags, ranks=ranks)


def test_the_ranks_of_a_ring_share_a_video(gpu, tmp_path, tiny):
    assert_shared_like_plain_hf(gpu.train, tmp_path, tiny("qwen3_vl"), cp(2, "p2p"), ranks=2, frames=60)


@pytest.mark.parametrize(
    ("ranks", "flags", "frozen"),
    [
        (4, f"{INTERLEAVED} {OVERLAPPED} --balance-towers --global-batch-size 4", ()),
        (2, "--freeze vision", ("vision",)),
    ],
)
def test_towers_on_all_stages_with_no_room_on_the_device(gpu, tmp_path, tiny, ranks, flags, frozen):
    """Features wait on the host, as does what a projector keeps, and a tower that trains runs again.

    Some ranks get no image, and one step has none.
    """
    data = write_conversations(tmp_path / "rows.jsonl", (2, 1, 0, 0, 0, 0, 0, 0))
    flags = f"{pp(2)} {UNPACKED} --tower-memory 0 {flags}"
    run, _ = assert_parity(gpu, tiny("qwen3_vl"), data, flags, steps=2, ranks=ranks, frozen=frozen)
    assert [(line["tower_memory_bytes"], line["towers_recomputed"]) for line in run.steps] == [(0, not frozen), (0, 0)]


def test_kernels_compiled_for_fixed_shapes_can_be_recomputed(gpu, tiny, data):
    assert_parity(gpu, tiny("qwen2_5_vl"), data, FULL, "--fixed-shapes", trace=True)


def test_a_frozen_towers_cached_features_give_the_same_steps(gpu, tiny, data):
    """With workers, and so with the thread that pins batches, and then validation."""
    model, flags = tiny("qwen3_vl"), "--freeze vision --tower-cache-gib 1 --num-workers 1 --valid-data-path"
    run, trained = assert_parity(gpu, model, data, flags, data, steps=STEPS, frozen=("vision",))
    wanted = oracle.evaluate(trained, oracle.load_samples(model, data))
    assert run.lines[-1]["valid_loss"] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize(("ranks", "layout"), [(1, SHARDED), (2, FSDP)])
def test_a_resumed_run_goes_on_as_plain_hf(gpu, tmp_path, tiny, data, ranks, layout):
    """It goes on with one rank, and its last checkpoint is exported."""
    model, saved, export = tiny("qwen3_vl"), tmp_path / "saved", tmp_path / "export"
    flags = ("--hf-model", model, "--train-data-path", data, SMALL, "--save", saved, "--load", saved)
    first = gpu.train(*flags, layout, "--exit-interval 2", ranks=ranks).steps
    rest = gpu.train(*flags, SHARDED).steps
    expected, trained = expect(model, data, tuple(line["samples"] for line in first + rest))
    assert [line["loss"] for line in rest] == pytest.approx([step.loss for step in expected[2:]], rel=1e-5)
    gpu.command("export --load", saved, "--output", export)
    assert_same_update(model, export, trained)
