"""The GPU's kernels against plain Hugging Face on the CPU: `make gpu`."""

import functools
import importlib.util
import multiprocessing

import pytest
import torch

from tests.support import launch
from tests.support.layouts import FSDP, FULL, OVERLAPPED, SHARDED, SP, cp, ep, pp, tp
from tests.support.parity import BASE, assert_parity, expect, norm_of_all

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and pytest's --gpu")
TORCH_ONLY = "--attention-backend local --transformer-impl local --adam-impl torch"
ALIGNED = {"intermediate_size": 64, "num_key_value_heads": 4}  # as Transformer Engine's FP8 needs


@pytest.fixture(autouse=True)
def fresh_processes(monkeypatch):
    monkeypatch.setattr(launch, "CONTEXT", multiprocessing.get_context("spawn"))  # CUDA does not survive a fork.
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")


def gpus(ranks):
    if ranks > max(1, torch.cuda.device_count()):
        pytest.skip(f"needs {ranks} GPUs")
    return ranks


@pytest.mark.parametrize(
    ("family", "ranks", "flags"),
    [
        ("qwen3_vl", 1, ""),
        ("qwen2_5_vl", 1, f"{FULL} --fixed-shapes"),
        ("qwen3_vl_moe", 1, "--fused-kernels off"),
        ("smolvlm", 1, f"{SHARDED} --optimizer-cpu-offload --optimizer-offload-fraction 0.5"),
        ("qwen3_vl", 2, OVERLAPPED),
        ("qwen3_vl", 2, f"{tp(2)} {SP}"),
        ("qwen3_vl", 2, pp(2)),
        ("qwen3_vl", 2, cp(2)),
        ("qwen3_vl", 2, FSDP),
        ("qwen3_vl", 2, "--balance-towers"),
        ("qwen3_vl_moe", 2, ep(2)),
    ],
)
def test_fp32_matches_plain_hf(tmp_path, tiny, data, family, ranks, flags):
    assert_parity(tmp_path, tiny(family), data, flags, gpus(ranks), steps=2)


def test_a_frozen_towers_cached_features_give_the_same_steps(tmp_path, tiny, data):
    flags = "--freeze vision --tower-cache-gib 1"
    assert_parity(tmp_path, tiny("qwen3_vl"), data, flags, frozen=("vision",))


def test_a_resumed_run_goes_on_as_plain_hf(tmp_path, tiny, data):
    model, saved = tiny("qwen3_vl"), tmp_path / "saved"
    flags = ("--hf-model", model, "--train-data-path", data, BASE, SHARDED, "--save", saved, "--load", saved)
    first, rest = (launch.train(tmp_path, *flags, more).succeeded().steps for more in ("--exit-interval 2", ""))
    expected, _ = expect(model, data, tuple(line["samples"] for line in first + rest))
    assert [line["loss"] for line in rest] == pytest.approx([step.loss for step in expected[2:]], rel=1e-5)


@functools.cache
def has(package):
    return not package or importlib.util.find_spec(package)


def error_beside_plain_bf16(tmp_path, model, data, flags, ranks=1):
    inputs = ("--hf-model", model, "--train-data-path", data, BASE, "--train-iters 1 --bf16 --clip-grad 0")
    run = launch.train(tmp_path, *inputs, flags, ranks=gpus(ranks), record=[1]).succeeded()
    counts = (run.steps[0]["samples"],)
    (truth,), (plain,) = (expect(model, data, counts, clip=0, dtype=x)[0] for x in (torch.float32, torch.bfloat16))
    ours, theirs = (
        norm_of_all(found[name].float() - wanted for name, wanted in truth.gradients.items()) / truth.grad_norm
        for found in (run.gradients(1), plain.gradients)
    )
    return ours, theirs


@pytest.mark.parametrize(
    ("family", "package", "flags"),
    [
        ("qwen3_vl", "", TORCH_ONLY),
        ("qwen2_5_vl", "", f"{TORCH_ONLY} {OVERLAPPED}"),
        ("gemma3", "", TORCH_ONLY),
        ("qwen2_5_vl", "flash_attn", "--attention-backend flash"),
        ("qwen2_5_vl", "amp_C", "--adam-impl apex"),
        ("qwen2_5_vl", "transformer_engine", "--attention-backend fused --transformer-impl transformer_engine"),
    ],
)
def test_bf16_is_as_exact_as_plain_hf_in_bf16(tmp_path, tiny, data, family, package, flags):
    if not has(package):
        pytest.skip(f"needs {package}")
    ours, theirs = error_beside_plain_bf16(tmp_path, tiny(family, dtype=torch.bfloat16), data, flags)
    assert 0 < ours <= 1.5 * theirs


def test_the_experts_grouped_matmul_is_as_exact_as_plain_hf_in_bf16(tmp_path, tiny, data):
    model = tiny("qwen3_vl_moe", dtype=torch.bfloat16, moe_intermediate_size=16)  # as the kernel needs
    ours, theirs = error_beside_plain_bf16(tmp_path, model, data, TORCH_ONLY)
    assert 0 < ours <= 1.5 * theirs


def test_flash_attention_across_ranks_is_as_exact_as_plain_hf_in_bf16(tmp_path, tiny, data):
    ours, theirs = error_beside_plain_bf16(tmp_path, tiny("qwen3_vl", dtype=torch.bfloat16), data, cp(2), ranks=2)
    assert 0 < ours <= 1.5 * theirs


@pytest.mark.parametrize("package", ["", "transformer_engine"])
def test_fp8_moves_the_gradients_a_little(tmp_path, tiny, data, package):
    if not has(package):
        pytest.skip(f"needs {package}")
    model = tiny("llava", dtype=torch.bfloat16, **ALIGNED)
    flags = f"--fp8-format hybrid --transformer-impl {package or 'local'}"
    ours, theirs = error_beside_plain_bf16(tmp_path, model, data, flags)
    assert theirs < ours < 0.3
