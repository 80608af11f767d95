"""One rank and data parallelism give the numbers of plain Hugging Face."""

import itertools
import math
import re

import pytest

from tests.support import oracle
from tests.support.launch import loss_naming_media
from tests.support.layouts import OVERLAPPED, SHARDED
from tests.support.parity import BASE, STEPS, assert_parity

FAMILIES = ["idefics3", "qwen2_5_vl", "llava"]


@pytest.mark.parametrize(("packing", "ranks"), [("", 2), ("--no-packing", 1)])
@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_plain_hf(tmp_path, tiny, data, family, packing, ranks):
    run = assert_parity(tmp_path, tiny(family), data, packing, ranks, steps=3)
    assert all(line["samples"] == 4 if packing else line["samples"] > 4 for line in run.steps)


@pytest.mark.parametrize("family", ["smolvlm", "llava_qwen2", "llava_qwen3", "llava_mistral"])
def test_other_model_types_match_with_workers_and_larger_micro_batches(tmp_path, tiny, data, family):
    assert_parity(tmp_path, tiny(family), data, "--num-workers 2 --micro-batch-size 2", steps=2)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("idefics3", SHARDED),
        ("llava", "--overlap-grad-reduce --ddp-bucket-size 2000"),
        *((f, OVERLAPPED) for f in FAMILIES),
    ],
)
def test_sharded_and_overlapped_reduction_survives_a_text_only_rank(tmp_path, tiny, data, family, flags):
    run = assert_parity(
        tmp_path, tiny(family), data, f"--no-packing {flags}", ranks=2, steps=3, loss_func=loss_naming_media
    )
    third_step = [re.findall(r"has media: (\w+)", output)[4:6] for output in run.outputs]
    assert sorted(third_step) == [["False", "False"], ["False", "True"]]


@pytest.mark.parametrize("normalization", ["sample", "sqrt"])
def test_normalization_spans_the_global_batch(tmp_path, tiny, data, normalization):
    flags = f"--loss-normalization {normalization}"
    assert_parity(tmp_path, tiny("qwen2_5_vl"), data, flags, ranks=2, steps=2, normalization=normalization)


@pytest.mark.parametrize("layout", ["", "--context-parallel-size 2"], ids=["dp2", "cp2"])
def test_a_mean_of_micro_batches_means_takes_consecutive_samples_in_every_layout(tmp_path, tiny, data, layout):
    flags = f"--loss-normalization micro-batch --no-packing --micro-batch-size 2 --global-batch-size 8 {layout}"
    run = assert_parity(tmp_path, model := tiny("llava"), data, flags, ranks=2, steps=2, normalization=2)
    first = list(itertools.islice(itertools.cycle(oracle.load_samples(model, data)), 8))
    for other in ("token", "sample", 4):
        assert run.steps[0]["loss"] != pytest.approx(oracle.evaluate(oracle.load_model(model), first, other), rel=1e-4)


@pytest.mark.parametrize("frozen", ["vision", "vision language", "vision projector", "language projector"])
def test_frozen_parts_get_no_gradient_and_stay_unchanged(tmp_path, tiny, data, frozen):
    flags = f"--no-packing --freeze {frozen} {OVERLAPPED}"
    assert_parity(tmp_path, tiny("qwen2_5_vl"), data, flags, ranks=2, steps=3, frozen=frozen.split())


@pytest.mark.parametrize(
    "flags",
    [
        "full",
        "full --recompute-method uniform --recompute-num-layers 3",
        "full --recompute-method block --recompute-num-layers 2",
        "selective --recompute-modules core_attn mlp",
    ],
)
def test_recomputation_changes_no_number(tmp_path, tiny, data, flags):
    assert_parity(tmp_path, tiny("llava"), data, f"--recompute-granularity {flags}", steps=2)


def test_components_follow_one_schedule_from_their_own_peaks(tmp_path, tiny, data):
    def schedule(step):
        return step if step <= 1 else 0.1 + 0.45 * (1 + math.cos(math.pi * (step - 1) / (STEPS - 1)))

    flags = (
        "--lr-decay-style cosine --lr-warmup-iters 1 --min-lr 1e-4 --component-lr vision=2e-4 projector=3e-3 "
        "--weight-decay 2 --no-weight-decay embed_tokens '*.mlp.down_proj.*' --clip-grad 0"
    )
    recipe = {
        "rates": {"vision": 2e-4, "projector": 3e-3},
        "no_decay": ("embed_tokens", "down_proj"),
        "clip": 0,
    }
    run = assert_parity(tmp_path, tiny("idefics3"), data, flags, schedule=schedule, weight_decay=2, **recipe)
    assert [line["lr"] for line in run.steps] == pytest.approx([1e-3 * schedule(step) for step in range(STEPS)])


def test_sgd_matches(tmp_path, tiny, data):
    base = BASE.replace("--adam-eps 1e-5", "--optimizer sgd")
    assert_parity(tmp_path, tiny("llava"), data, "--lr 0.1", ranks=2, base=base, optimizer="sgd", lr=0.1)
