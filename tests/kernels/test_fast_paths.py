"""Every fast path gives the numbers of plain Hugging Face. Where it needs a GPU, a stand-in does the arithmetic."""

import functools
import inspect

import pytest
import torch
from torch.nn.attention import varlen

import pretrain_vlm
from tests.support import gpu_packages, parity
from tests.support.conversations import TEXT_ONLY, write_conversations
from tests.support.launch import train
from tests.support.layouts import FULL, OVERLAPPED, SHARDED, SP, UNPACKED, cp, tp
from tests.support.parity import BASE, assert_parity, expect, norm_of_all


def training_with(*packages, **chosen):
    return functools.partial(train, main=functools.partial(gpu_packages.main_with, packages, chosen))


ENGINE = "transformer_engine"
STAND_INS = {  # qwen2_5_vl has a sliding window, and windows in its tower
    "torch-cp2": ("qwen2_5_vl", 2, f"{cp(2)} {FULL}", training_with(attention="torch"), ["torch's flash kernel"]),
    "cudnn": (
        "qwen3_vl",
        1,
        "--fixed-shapes",
        training_with(attention="cudnn"),
        ["varlen_attn on cuDNN", "torch's flash kernel"],
    ),
    "flash-attn-3-cp2": (
        "qwen2_5_vl",
        2,
        cp(2),
        training_with("flash_attn_3", attention="flash_attn_3"),
        ["flash_attn_3_varlen_func"],
    ),
    "flash-attn-apex": (
        "qwen3_vl",
        1,
        "--fixed-shapes",
        training_with("flash_attn", "apex", attention="flash_attn", adam="apex"),
        ["flash_attn_varlen_func", "FusedAdam", "multi_tensor_l2norm"],
    ),
    "engine-one-kv-head": (
        "llava",
        1,
        "",
        training_with(ENGINE, attention=ENGINE),
        ["DotProductAttention"],
    ),
    "engine-cp2": (
        "qwen2_5_vl",
        2,
        f"{cp(2)} {FULL} {OVERLAPPED}",
        training_with(ENGINE, attention=ENGINE, engine_linear=True),
        ["DotProductAttention", "Linear under None"],
    ),
}


@pytest.mark.parametrize("name", STAND_INS)
def test_a_gpu_package_is_called_so_that_it_gives_plain_hfs_numbers(tmp_path, monkeypatch, tiny, data, name):
    if name == "cudnn" and "enable_gqa" not in inspect.signature(varlen.varlen_attn).parameters:
        pytest.skip("this torch's varlen_attn has no grouped queries")
    family, ranks, flags, trainer, called = STAND_INS[name]
    monkeypatch.setattr(parity, "train", trainer)
    run = assert_parity(tmp_path, tiny(family), data, flags, ranks, steps=2)
    training = run.outputs[0].partition("compute")[2]  # after the trial at start-up
    assert all(f"called {function}" in training for function in called)


@pytest.mark.parametrize(
    ("family", "ranks", "flags"),
    [
        ("smolvlm", 2, f"{tp(2)} {SP} --fixed-shapes --cpu-matmul onednn --loss-memory 1"),
        ("qwen3_vl", 1, f"--fused-kernels on {UNPACKED} {FULL} --recompute-method block"),
    ],
)
def test_a_fast_path_of_the_cpu_matches_plain_hf(tmp_path, tiny, data, family, ranks, flags):
    assert_parity(tmp_path, tiny(family), data, flags, ranks, steps=2)


def test_fixed_shapes_give_every_micro_batch_the_full_length(tmp_path, tiny, data):
    inputs = ("--hf-model", tiny("llava"), "--train-data-path", data, BASE, "--train-iters 1 --fixed-shapes")
    train(tmp_path, *inputs, "--micro-batch-size 2", loss_func=loss_of_280_rows).succeeded()


def loss_of_280_rows(batch, token_losses):
    assert len(batch.input_ids) == 280 > batch.work.tokens
    return pretrain_vlm.loss_func(batch, token_losses)


def test_fp8_pads_so_that_each_tensor_parallel_rank_has_a_multiple_of_32_rows(tmp_path, tiny, data):
    inputs = ("--hf-model", tiny("llava"), "--train-data-path", data, BASE, "--train-iters 1 --bf16 --fp8-format e4m3")
    train(tmp_path, *inputs, tp(2), SP, UNPACKED, ranks=2, loss_func=loss_of_a_multiple_of_64_rows).succeeded()


def loss_of_a_multiple_of_64_rows(batch, token_losses):
    assert len(batch.input_ids) % 64 == 0
    return pretrain_vlm.loss_func(batch, token_losses)


def test_fp8_moves_the_gradients_a_little(tmp_path, tiny, data):
    model = tiny("qwen2_5_vl", dtype=torch.bfloat16)
    inputs = ("--hf-model", model, "--train-data-path", data, BASE, "--train-iters 1 --bf16 --clip-grad 0")
    run = train(tmp_path, *inputs, "--fp8-format hybrid", record=[1]).succeeded()
    (truth,), _ = expect(model, data, (run.steps[0]["samples"],), clip=0)
    error = norm_of_all(run.gradients(1)[name] - wanted for name, wanted in truth.gradients.items())
    assert 0.04 < error / truth.grad_norm < 0.3  # One FP8 matmul is off by 0.04, and a gradient passes several.
    assert run.steps[0]["loss"] == pytest.approx(truth.loss, rel=1e-2)


def test_transformer_engine_runs_under_the_recipe_of_the_flags(tmp_path, tiny, data):
    trainer, flags = training_with(ENGINE, engine_linear=True), "--train-iters 1 --bf16 --fp8-format hybrid"
    model = tiny("llama", intermediate_size=64, num_key_value_heads=4)
    run = trainer(tmp_path, "--hf-model", model, "--train-data-path", text_rows(tmp_path), BASE, flags, FULL)
    calls = {line for line in run.succeeded().outputs[0].splitlines() if line.startswith("called")}
    assert calls == {"called Linear under Float8CurrentScaling HYBRID"}


def main_with_engine_2_12(*args, **hooks):
    gpu_packages.PACKAGES[ENGINE][ENGINE]["__version__"] = "2.12.0"
    gpu_packages.main_with([ENGINE], {"engine_linear": True}, *args, **hooks)


def test_an_old_transformer_engine_trains_with_recomputation_and_overlap(tmp_path, monkeypatch, tiny, data):
    monkeypatch.setattr(parity, "train", functools.partial(train, main=main_with_engine_2_12))
    run = assert_parity(tmp_path, tiny("llava"), data, f"{FULL} {OVERLAPPED}", steps=2)
    assert "linear: Transformer Engine" in run.outputs[0]


def text_rows(folder):
    return write_conversations(folder / "text.jsonl", TEXT_ONLY)


@pytest.mark.parametrize("precision", ["", "--bf16"])
def test_an_offloaded_optimizer_resumes_and_is_resumed_by_a_plain_one(tmp_path, tiny, data, precision):
    inputs = ("--hf-model", tiny("qwen2_5_vl"), "--train-data-path", data, BASE, "--train-iters 5", precision)
    offload = "--optimizer-cpu-offload --optimizer-offload-fraction 0.6 --overlap-cpu-optimizer-d2h-h2d"
    whole = train(tmp_path, *inputs, SHARDED).succeeded().steps
    saving = ("--save", tmp_path / "saved", "--load", tmp_path / "saved")
    legs = [f"{offload} --exit-interval 1", f"{offload} --exit-interval 3", ""]
    lines = [line for flags in legs for line in train(tmp_path, *inputs, SHARDED, *saving, flags).succeeded().steps]
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in lines] == pytest.approx([line[key] for line in whole], rel=1e-5)
