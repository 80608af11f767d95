"""Transfers that run behind compute leave the numbers those of plain Hugging Face. tests/gpu shows their order."""

import pytest

from tests.support.conversations import TEXT_ONLY, write_conversations
from tests.support.layouts import (
    EP_OVERLAP,
    FSDP,
    FULL,
    INTERLEAVED,
    OFFLOAD,
    OVERLAPPED,
    SELECTIVE,
    TP_OVERLAP,
    UNPACKED,
    WARMUP_FLUSH,
    cp,
    ep,
    pp,
    tp,
)
from tests.support.parity import assert_parity

CASES = {
    "tp2-biases-padded-heads": ("smolvlm", 2, f"{tp(2)} {TP_OVERLAP} --tp-regather {UNPACKED} {OFFLOAD}"),
    "tp3-one-rank-without-heads": ("qwen2_5_vl", 3, f"{tp(3)} {TP_OVERLAP} --tp-regather {SELECTIVE}"),
    "tp2-fsdp": ("qwen3_vl", 4, f"{tp(2)} {TP_OVERLAP} {FSDP} {FULL} {OFFLOAD} {UNPACKED}"),
    "shared-experts-first": ("qwen3_5_moe", 4, f"{tp(2)} {TP_OVERLAP} {ep(2)} {EP_OVERLAP} {OVERLAPPED} {UNPACKED}"),
    "shared-experts-last": ("glm4v_moe", 2, f"{ep(2)} {EP_OVERLAP} {FULL} --recompute-num-layers 2 {OFFLOAD}"),
    "cp2-gathered": ("qwen3_vl", 4, f"{tp(2)} {TP_OVERLAP} {cp(2)} {OFFLOAD} {SELECTIVE}"),
    "cp2-heads": ("qwen3_5_moe", 2, f"{cp(2, 'a2a')} {ep(2)} {EP_OVERLAP} {FSDP} {OFFLOAD}"),
}


@pytest.mark.parametrize("name", CASES)
def test_overlap_and_offload_match_plain_hf(tmp_path, tiny, data, name):
    family, ranks, flags = CASES[name]
    assert_parity(tmp_path, tiny(family), data, flags, ranks, steps=3 if UNPACKED in flags else 2)


@pytest.mark.parametrize("flag", [WARMUP_FLUSH, "--no-overlap-p2p-communication"])
def test_three_interleaved_stages_train_and_validate_on_micro_batches_of_many_shapes(tmp_path, tiny, data, flag):
    flags = f"{pp(3)} {INTERLEAVED} {flag} {OFFLOAD} {UNPACKED} --global-batch-size 6 --valid-data-path {data}"
    flags += " --distributed-timeout-minutes 1"
    assert_parity(tmp_path, tiny("qwen2_5_vl", num_hidden_layers=6), data, flags, ranks=3, steps=2)


def test_latent_attention_overlaps_only_the_projections_that_read_its_input(tmp_path, tiny):
    data = write_conversations(tmp_path / "text.jsonl", TEXT_ONLY)
    flags = f"{tp(2)} {TP_OVERLAP} {ep(2)} --moe-shared-expert-overlap"
    assert_parity(tmp_path, tiny("deepseek_v3"), data, flags, ranks=2, steps=2)
