"""The kernels of bf16 and FP8, beside plain Hugging Face in fp32 and in bf16."""

import pytest
import torch

import pretrain_draft
import pretrain_vlm
from tests.gpu.errors import relative_error
from tests.support import fla_stand_in, oracle
from tests.support.drafts import draft_losses, load_draft
from tests.support.frozen_step import FROZEN_STEP
from tests.support.layouts import FSDP, OVERLAPPED, SP, cp, ep, pp, tp
from tests.support.parity import BASE, expect

TORCH_ONLY = "--attention-backend local --transformer-impl local --adam-impl torch"
ALIGNED = {"intermediate_size": 64, "num_key_value_heads": 4}  # as Transformer Engine's FP8 needs
FLASH = ("_flash_attention_forward", "_flash_attention_backward")


def train_beside_plain_bf16(gpu, model, data, flags, **options):
    """Returns the run, and the relative errors of its first gradients and of plain Hugging Face's."""
    inputs = ("--hf-model", model, "--train-data-path", data, BASE, "--train-iters 1 --bf16 --clip-grad 0")
    run = gpu.train(*inputs, flags, record=[1], **options)
    counts = (run.steps[0]["samples"],)
    (truth,), (plain,) = (expect(model, data, counts, clip=0, dtype=x)[0] for x in (torch.float32, torch.bfloat16))
    return run, relative_error(run.gradients(1), truth.gradients), relative_error(plain.gradients, truth.gradients)


def assert_as_exact_as_plain_bf16(gpu, model, data, flags, **options):
    run, ours, theirs = train_beside_plain_bf16(gpu, model, data, flags, **options)
    assert 0 < ours <= 1.5 * theirs
    return run


@pytest.mark.parametrize(
    ("family", "ranks", "flags", "trace"),
    [
        ("qwen3_vl", 1, TORCH_ONLY, True),
        ("qwen2_5_vl", 1, f"{TORCH_ONLY} {OVERLAPPED}", False),
        ("qwen3_vl", 2, cp(2), False),
        ("qwen2_5_vl", 3, cp(3, "p2p"), False),
        ("qwen3_vl", 2, f"{tp(2)} {SP}", False),
        ("qwen3_vl", 2, pp(2), False),
        ("qwen3_vl", 2, FSDP, False),
    ],
)
def test_bf16_is_as_exact_as_plain_hf_in_bf16(gpu, tiny, data, family, ranks, flags, trace):
    model = tiny(family, dtype=torch.bfloat16)
    run = assert_as_exact_as_plain_bf16(gpu, model, data, flags, ranks=ranks, trace=trace)
    assert "variable-length" in run.outputs[0]
    gpu.assert_launched(run, *FLASH)


def test_cudnn_attends_for_fixed_shapes_as_exactly_as_plain_hf_in_bf16(gpu, tiny, data):
    gpu.needs_cudnn_attention()
    model = tiny("qwen3_vl", dtype=torch.bfloat16)
    run = assert_as_exact_as_plain_bf16(gpu, model, data, f"{TORCH_ONLY} --fixed-shapes")
    assert "attention: cuDNN" in run.outputs[0]
    gpu.assert_launched(run, "_cudnn_attention_forward", "_cudnn_attention_backward")


@pytest.mark.parametrize("head_dim", [8, 16])
def test_images_that_attend_both_ways_are_as_exact_as_in_plain_hf(gpu, tiny, data, head_dim):
    """Heads that are too narrow for FlexAttention get SDPA."""
    run = assert_as_exact_as_plain_bf16(gpu, tiny("gemma3", dtype=torch.bfloat16, head_dim=head_dim), data, TORCH_ONLY)
    assert ("FlexAttention" in run.outputs[0]) == (head_dim == 16)


def test_a_drafts_flex_attention_is_as_exact_as_plain_hf_in_bf16(gpu, tmp_path, tiny, data):
    model, export = tiny("qwen3_vl", dtype=torch.bfloat16, head_dim=16), tmp_path / "export"
    inputs = ("--hf-model", model, "--train-data-path", data, "--export-hf", export, FROZEN_STEP)
    draft = "--draft-layers 1 --draft-block-size 4 --draft-format transformers --draft-loss-decay 2"
    flags = "--bf16 --train-iters 1 --global-batch-size 1"
    run = gpu.train(*inputs, draft, flags, record=[1], main=pretrain_draft.main)
    assert "FlexAttention" in run.outputs[0]

    def plain_gradients(dtype):
        target, (draft, parameters) = oracle.load_model(model, dtype=dtype), load_draft(export)
        samples = oracle.load_samples(model, data)[: run.steps[0]["samples"]]
        loss = draft_losses(target, draft.to(dtype), samples, decay=2)["loss"]
        return dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True))

    truth = plain_gradients(torch.float32)
    ours, theirs = (relative_error(found, truth) for found in (run.gradients(1), plain_gradients(torch.bfloat16)))
    assert 0 < ours <= 1.5 * theirs


def with_fla_stand_in(*args, **kwargs):
    with fla_stand_in.installed():
        pretrain_vlm.main(*args, **kwargs)


@pytest.mark.parametrize("rule", ["torch", "fla"])
def test_linear_attention_is_as_exact_as_plain_hf_in_bf16(gpu, tiny, data, rule):
    """The emulator has a stand-in for fla."""
    main = with_fla_stand_in if gpu.emulated else pretrain_vlm.main
    if rule == "fla" and not gpu.emulated:
        gpu.needs("fla")
    model = tiny("qwen3_5", dtype=torch.bfloat16)
    run = assert_as_exact_as_plain_bf16(gpu, model, data, f"--linear-attention-impl {rule}", main=main)
    assert ("linear attention: fla" in run.outputs[0]) == (rule == "fla")


@pytest.mark.parametrize(
    ("package", "flags"),
    [
        ("flash_attn", "--attention-backend flash --flash-attention-version 2"),
        ("flash_attn_interface", "--flash-attention-version 3"),
        ("amp_C", "--adam-impl apex"),
        ("transformer_engine", "--attention-backend fused --transformer-impl transformer_engine"),
    ],
)
def test_a_packages_kernels_are_as_exact_as_plain_hf_in_bf16(gpu, tiny, data, package, flags):
    gpu.needs(package)
    assert_as_exact_as_plain_bf16(gpu, tiny("qwen2_5_vl", dtype=torch.bfloat16), data, flags)


@pytest.mark.parametrize(("ranks", "flags"), [(1, ""), (2, ep(2))])
def test_the_experts_grouped_matmul_is_as_exact_as_plain_hf_in_bf16(gpu, tiny, data, ranks, flags):
    model = tiny("qwen3_vl_moe", dtype=torch.bfloat16, moe_intermediate_size=16)  # as the kernel needs
    run = assert_as_exact_as_plain_bf16(gpu, model, data, f"{TORCH_ONLY} {flags}", ranks=ranks)
    assert "experts: grouped matmul" in run.outputs[0]
    gpu.assert_launched(run, "_grouped_mm")


@pytest.mark.parametrize("package", ["", "transformer_engine"])
def test_fp8_moves_the_gradients_a_little(gpu, tiny, data, package):
    gpu.needs(package)
    model = tiny("llava", dtype=torch.bfloat16, **ALIGNED)
    flags = f"--fp8-format hybrid --transformer-impl {package or 'local'}"
    run, ours, theirs = train_beside_plain_bf16(gpu, model, data, flags)
    assert theirs < ours < 0.3
    gpu.assert_launched(run, "_scaled_mm")
