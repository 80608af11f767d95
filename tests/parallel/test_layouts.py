"""Every model-parallel layout gives the numbers of plain Hugging Face."""

import pytest

from tests.support.conversations import chat, noise_image, write_rows
from tests.support.layouts import FSDP, FULL, HYBRID, INTERLEAVED, OVERLAPPED, SELECTIVE, SP, UNPACKED, cp, pp, tp
from tests.support.parity import assert_parity

# Heads/KV heads: idefics3 and smolvlm (with biases) 9/3, qwen2_5_vl (tied) 4/2, the llavas 4/1.
LAYOUTS = {
    "tp2-heads-not-divided": ("smolvlm", 2, f"{tp(2)} {UNPACKED}"),
    "tp2-one-kv-head-with-head-norms": ("llava_qwen3", 2, tp(2)),
    "tp3-sp": ("idefics3", 3, f"{tp(3)} {SP}"),
    "tp2-sp-regathered": ("qwen3_vl", 2, f"{tp(2)} {SP} --tp-regather {SELECTIVE}"),
    "tp3-sp-one-rank-without-heads": ("qwen2_5_vl", 3, f"{tp(3)} {SP} {SELECTIVE}"),
    "tp2-sp-recomputed": ("smolvlm", 2, f"{tp(2)} {SP} {FULL} --recompute-method block --recompute-num-layers 2"),
    "tp2-dp2-overlapped": ("smolvlm", 4, f"{tp(2)} {SP} {OVERLAPPED} {UNPACKED}"),
    "pp2-tied": ("qwen2_5_vl", 2, f"{pp(2)} {UNPACKED} {FULL}"),
    "pp3-uneven": ("qwen2_5_vl", 3, pp(3)),
    "pp2-towers-alone": ("idefics3", 2, f"{pp(2)} --decoder-first-pipeline-num-layers 0"),
    "pp2-interleaved": ("qwen2_5_vl", 2, f"{pp(2)} {INTERLEAVED}"),
    "pp2-interleaved-dp2": ("qwen2_5_vl", 4, f"{pp(2)} --pipeline-model-parallel-layout E|tt|t|tL {OVERLAPPED}"),
    "cp2-a2a": ("qwen2_5_vl", 2, cp(2, "a2a")),
    "cp2-a2a-heads-not-divided": ("idefics3", 2, f"{cp(2, 'a2a')} {UNPACKED} {FULL}"),
    "cp2-a2a-one-kv-head": ("llava_mistral", 2, f"{cp(2, 'a2a')} {SELECTIVE}"),
    "cp3-all-gather": ("llava", 3, f"{cp(3)} {SELECTIVE} --use-distributed-optimizer"),
    "cp3-a2a": ("idefics3", 3, cp(3, "a2a")),
    "fsdp-tied": ("qwen2_5_vl", 2, f"{FSDP} {UNPACKED}"),
    "fsdp-unused-parameters": ("llava", 2, f"{FSDP} {UNPACKED} {FULL}"),
    "fsdp-cp3": ("idefics3", 3, f"{FSDP} {cp(3)} --torch-fsdp2-no-reshard-after-forward"),
    "fsdp-tp2": ("smolvlm", 4, f"{FSDP} {tp(2)} {SP}"),
    "fsdp-hybrid": ("qwen2_5_vl", 4, f"{HYBRID} {UNPACKED}"),
    "tp3-sp-fused-gate": ("glm4v", 3, f"{tp(3)} {SP}"),
    "tp3-one-rank-without-linear-heads": ("qwen3_5", 3, f"{tp(3)} {SELECTIVE}"),
    "cp3-a2a-two-way-images": ("gemma3", 3, cp(3, "a2a")),
    "pp2-tp2-deepstack-after-towers-alone": (
        "qwen3_vl",
        4,
        f"{tp(2)} {SP} {pp(2)} --decoder-first-pipeline-num-layers 0 {UNPACKED} {FULL}",
    ),
    "tp2-pp2-cp2": ("qwen2_5_vl", 8, f"{tp(2)} {SP} {pp(2)} {cp(2, 'a2a')} {FULL}"),
    "tp2-pp2-dp2": ("qwen2_5_vl", 8, f"{tp(2)} {pp(2)} {OVERLAPPED} {UNPACKED}"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_matches_plain_hf(tmp_path, tiny, data, name):
    family, ranks, flags = LAYOUTS[name]
    # In the third step without packing, one of two ranks gets no image.
    assert_parity(tmp_path, tiny(family), data, flags, ranks, steps=3 if UNPACKED in flags else 2)


@pytest.mark.parametrize(
    ("frozen", "ranks", "flags"),
    [
        ("vision language", 4, f"{tp(2)} {SP} {cp(2)}"),
        ("vision language", 2, f"{pp(2)} --use-distributed-optimizer"),
        ("vision language", 2, f"{pp(2)} {INTERLEAVED} {FULL}"),
        ("vision language", 2, FSDP),
        ("vision projector", 2, FSDP),
        ("vision projector", 4, f"{tp(2)} {cp(2, 'a2a')}"),
    ],
)
def test_frozen_parts_in_parallel(tmp_path, tiny, data, frozen, ranks, flags):
    flags = f"{flags} {UNPACKED} --freeze {frozen}"
    assert_parity(tmp_path, tiny("qwen2_5_vl"), data, flags, ranks, steps=3, frozen=frozen.split())


@pytest.mark.parametrize("kind", ["all_gather", "a2a"])
def test_context_shards_without_a_supervised_token(tmp_path, tiny, kind):
    """Two supervised tokens at the end of a long prompt both fall to the first rank."""
    image = noise_image(tmp_path / "image.png", (100, 100))
    rows = [chat("what is near the tree " * (2 + row), "a", *[image] * (row % 2)) for row in range(4)]
    data = write_rows(tmp_path / "short-replies.jsonl", rows)
    flags = f"{cp(3, kind)} {UNPACKED} --loss-normalization sqrt"
    assert_parity(tmp_path, tiny("qwen2_5_vl"), data, flags, ranks=3, steps=2, normalization="sqrt")
