"""FlexAttention gives plain Hugging Face's numbers for two-way images and for a draft's blocks."""

import functools
import itertools
from unittest import mock

import pytest
import torch
from torch.nn.attention import flex_attention

import pretrain_draft
from megamm.kernels import choice
from megamm.kernels.attention import AttentionShape
from megamm.kernels.choice import Kernels
from megamm.kernels.flex import RangeMask, attend_ranges
from megamm.kernels.trial.comparison import TrialInputs, WrongResult
from megamm.kernels.trial.flex import try_flex
from megamm.models.layers import attention
from megamm.models.packing import Packing
from megamm.parallel.token_split import Span, split_tokens
from tests.objectives import test_draft
from tests.support import gpu_packages, parity, sm90
from tests.support.launch import train
from tests.support.layouts import FULL, SELECTIVE, cp
from tests.support.oldest import missed_by_torch_2_11
from tests.support.parity import assert_parity

CPU = torch.device("cpu")
LENGTHS, IMAGES = (700, 30, 411), (Span(0, 5, 261), Span(0, 300, 556), Span(2, 100, 356))
WITH_FLEX = functools.partial(gpu_packages.main_with, (), {"flex": True})


def two_way_mask(window):
    sample = torch.cat([torch.full((length,), number) for number, length in enumerate(LENGTHS)])
    image, firsts = -torch.arange(1, len(sample) + 1), [*itertools.accumulate(LENGTHS, initial=0)]
    for number, span in enumerate(IMAGES):
        image[firsts[span.sample] + span.start : firsts[span.sample] + span.stop] = number
    back = torch.arange(len(sample))[:, None] - torch.arange(len(sample))
    return (sample[:, None] == sample) & ((back >= 0) | (image[:, None] == image)) & (back < (window or len(sample)))


def block_mask_of(mask, keys):
    """What the kernel is handed."""
    query, key = torch.zeros(len(mask.ranges), 1, 16), torch.zeros(keys, 1, 16)
    with mock.patch.object(flex_attention, "flex_attention", side_effect=lambda query, *_, **__: query) as kernel:
        attend_ranges(query, key, key, mask)
    return kernel.call_args.kwargs["block_mask"]


@pytest.mark.parametrize(("window", "rank", "ranks"), [(None, 0, 1), (300, 0, 1), (None, 1, 2), (100, 0, 3)])
def test_the_blocks_of_a_long_pack_hold_its_whole_mask(window, rank, ranks):
    split = split_tokens(LENGTHS, rank, ranks)
    wanted = split.local([two_way_mask(window).T]).T[: split.width - split.padding]
    ranges = attention._visible_keys(IMAGES, window, split.spans, LENGTHS)
    found = block_mask_of(RangeMask.of(ranges[:, None], sum(LENGTHS), CPU), sum(LENGTHS))
    assert torch.equal(gpu_packages.seen_through(found), wanted)
    if ranks == 1:  # It visits no more blocks than torch's own mask would.
        torchs = flex_attention.create_block_mask(lambda b, h, q, k: wanted[q, k], 1, 1, *wanted.shape, device=CPU)
        assert torch.equal(found.kv_num_blocks, torchs.kv_num_blocks)
        assert torch.equal(found.full_kv_num_blocks, torchs.full_kv_num_blocks) and found.full_kv_num_blocks.any()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_torchs_own_function_runs_once_a_layer_on_masks_that_layers_share(monkeypatch):
    monkeypatch.setattr(choice, "_active", Kernels(flex=True))
    packing = Packing(split_tokens(LENGTHS, 0, 1), two_way=IMAGES)
    query, key, value = (torch.randn(1, heads, sum(LENGTHS), 16) for heads in (2, 1, 1))
    with (
        mock.patch.object(RangeMask, "of", wraps=RangeMask.of) as building,
        mock.patch.object(flex_attention, "flex_attention", wraps=flex_attention.flex_attention) as kernel,
    ):
        for window in (100, None, 100):
            options = {"packing": packing, "scaling": 0.3, "sliding_window": window}
            found, _ = attention._packed_attention(None, query, key, value, None, **options)
            plain = torch.nn.functional.scaled_dot_product_attention
            wanted = plain(query, key, value, two_way_mask(window), scale=0.3, enable_gqa=True)
            torch.testing.assert_close(found, wanted.transpose(1, 2))
    assert (building.call_count, kernel.call_count) == (2, 3)


def test_the_trial_finds_a_kernel_that_skips_full_blocks(monkeypatch):
    def without_full_blocks(block_mask, right=gpu_packages.seen_through):
        for counts in (block_mask.full_kv_num_blocks, block_mask.full_q_num_blocks):
            counts.zero_()
        return right(block_mask)

    trial = functools.partial(try_flex, [AttentionShape(4, 2, 256, causal=False)], TrialInputs(CPU, torch.bfloat16))
    with gpu_packages.installed():
        trial()
        monkeypatch.setattr(gpu_packages, "seen_through", without_full_blocks)
        with pytest.raises(WrongResult):
            trial()


def ran_flex(run):
    return "called flex_attention" in run.outputs[0].partition("FlexAttention where a mask is not causal")[2]


@pytest.mark.parametrize(
    ("ranks", "flags"), [(1, f"--fixed-shapes {SELECTIVE}"), (2, f"{cp(2)} {FULL}"), (2, cp(2, "a2a"))]
)
def test_two_way_images_match_plain_hf(tmp_path, monkeypatch, tiny, data, ranks, flags):
    monkeypatch.setattr(parity, "train", functools.partial(train, main=WITH_FLEX))
    assert ran_flex(assert_parity(tmp_path, tiny("gemma3", head_dim=16), data, flags, ranks, steps=2))


def test_a_drafts_pack_matches_one_block_at_a_time(tmp_path, monkeypatch, tiny, data):
    runs = []

    def train_with_flex(*args, **options):
        runs.append(train(*args, **options | {"main": functools.partial(WITH_FLEX, main=pretrain_draft.main)}))
        return runs[-1]

    monkeypatch.setattr(test_draft, "train", train_with_flex)
    test_draft.assert_draft_matches(tmp_path, tiny("qwen3_vl", head_dim=16), data, cp(2), FULL, ranks=2)
    assert ran_flex(*runs)


def traced_at(sizes, heads, kv_heads, head_dim, ranges):
    traces = []
    for queries, keys in sizes:
        mask = RangeMask.of(torch.zeros(queries, ranges, 2, dtype=torch.long), keys, CPU)
        inputs = sm90.tensor(queries, heads, head_dim), *(sm90.tensor(keys, kv_heads, head_dim) for _ in "kv")
        with sm90.traced(ptx=False) as trace:
            sm90.forward_and_backward(functools.partial(attend_ranges, mask=mask, scale=0.0625), *inputs)
        traces.append(trace)
    return traces


@pytest.mark.parametrize("shape", [(8, 4, 256, 1), (32, 8, 128, 2)], ids=["gemma-3-4b", "draft"])
def test_one_compilation_for_an_h100_serves_every_length(shape):
    """torch compiles once more for fewer than 128 queries."""
    first, *others = sm90.run(traced_at, [(8192, 8192), (7001, 7001), (4096, 8100), (128, 128)], *shape)
    assert [trace.compilations for trace in (first, *others)] == [1, 0, 0, 0]
    with missed_by_torch_2_11("launches more kernels in the backward pass"):
        assert (len(first.forward), len(first.backward)) == (1, 2)
