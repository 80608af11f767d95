"""Which kernels the flags and the machine give, and what is refused."""

import dataclasses
import functools
import types
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from megamm import UserError
from megamm.flags.parser import parse_flags
from megamm.flags.rules import check_flags
from megamm.hf.source import open_source
from megamm.kernels import choice, cpu_library, machine
from megamm.kernels.attention import AttentionShape, Sequences
from megamm.kernels.choice import Fp8, Kernels
from megamm.replies.stock.model import load_model, open_weights
from megamm.training.kernels.attention_choice import attention_choice, flex_choice
from megamm.training.kernels.choices import kernel_choices
from megamm.training.kernels.setup import describe_kernels, kernel_settings
from tests.support.gpu_packages import installed

ENGINE = "transformer_engine"


@functools.cache
def parsed(flags):
    args = parse_flags(f"--seq-length 64 --train-iters 1 --lr 1 {flags}".split())
    check_flags(args)
    return args


def chosen(flags, device, packages=""):
    """What runs if every trial passes."""
    args, device = parsed(flags), torch.device(device)
    with installed(*packages.split()):
        best = {choice.field: next(iter(choice.candidates)) for choice in kernel_choices(args, device, [])}
        return dataclasses.replace(kernel_settings(args, device, hidden=64), **best)


@pytest.mark.parametrize(
    ("flags", "device", "packages", "wanted"),
    [
        ("--bf16", "cpu", f"{ENGINE} flash_attn apex", Kernels()),
        ("", "cuda", "flash_attn", Kernels(compiled=True)),
        ("--bf16", "cuda", "", Kernels("torch", compiled=True)),
        ("--bf16", "cuda", "flash_attn apex", Kernels("flash_attn", compiled=True, adam="apex")),
        ("--bf16", "cuda", f"{ENGINE} flash_attn apex", Kernels(ENGINE, compiled=True, adam=ENGINE)),
        (f"--bf16 --transformer-impl {ENGINE}", "cuda", ENGINE, Kernels(ENGINE, True, compiled=True, adam=ENGINE)),
        (
            "--bf16 --fp8-format e4m3",
            "cuda",
            ENGINE,
            Kernels(ENGINE, True, fp8=Fp8("e4m3"), compiled=True, adam=ENGINE),
        ),
        ("--bf16 --use-torch-fsdp2", "cuda", "apex", Kernels("torch", compiled=True)),
        (
            "--bf16 --attention-backend local --transformer-impl local --adam-impl torch --fused-kernels off "
            "--fp8-format hybrid --loss-memory 2",
            "cuda",
            f"{ENGINE} flash_attn apex",
            Kernels("torch", fp8=Fp8("hybrid"), loss_memory=2**21),
        ),
    ],
)
def test_what_is_installed_is_used_unless_a_flag_says_otherwise(flags, device, packages, wanted):
    assert chosen(flags, device, packages) == wanted


HOPPER, AMPERE, TURING = (9, 0), (8, 0), (7, 5)
DECODER = AttentionShape(16, 8, 128, causal=True)


@pytest.mark.parametrize(
    ("flags", "card", "shape", "wanted"),
    [
        ("", HOPPER, DECODER, f"flash_attn_3 {ENGINE} flash_attn torch sdpa"),
        ("", AMPERE, DECODER, f"{ENGINE} flash_attn torch sdpa"),
        ("", TURING, DECODER, "sdpa"),
        ("", HOPPER, DECODER._replace(dropout=0.1), f"{ENGINE} flash_attn torch sdpa"),
        ("--fixed-shapes", HOPPER, DECODER, f"flash_attn_3 {ENGINE} cudnn flash_attn torch sdpa"),
        ("--attention-backend flash", HOPPER, DECODER, "flash_attn_3 flash_attn"),
        ("--attention-backend fused", HOPPER, DECODER, ENGINE),
        ("--attention-backend unfused", HOPPER, DECODER, "sdpa"),
        ("--attention-backend local", HOPPER, DECODER, "torch"),
        ("--attention-backend local", TURING, DECODER, "sdpa"),
        ("--attention-backend local --fixed-shapes", HOPPER, DECODER, "cudnn torch"),
        ("--attention-backend local --fixed-shapes", HOPPER, DECODER._replace(head_dim=256), "torch"),
        ("--attention-backend local --fixed-shapes", HOPPER, DECODER._replace(sliding=True), "torch"),
        ("--attention-backend local --fixed-shapes --flash-attention-version 2", HOPPER, DECODER, "torch"),
        ("--flash-attention-version 2", HOPPER, DECODER, "flash_attn torch"),
        ("--flash-attention-version 3", AMPERE, DECODER, "flash_attn_3"),
    ],
)
def test_attention_is_ordered_by_the_card_and_narrowed_by_the_flags(flags, card, shape, wanted):
    cudnn = mock.patch.object(machine, "has_cudnn_attention", return_value=card == HOPPER)
    with installed(ENGINE, "flash_attn", "flash_attn_3", capability=card), cudnn:
        choice = attention_choice(parsed(f"--bf16 {flags}"), torch.device("cuda"), [shape])
    assert list(choice.candidates) == wanted.split()


@pytest.mark.parametrize(
    ("flags", "shape", "wanted"),
    [
        ("--bf16", DECODER, [True, False]),
        ("--bf16", DECODER._replace(head_dim=8), [False]),
        ("--bf16", DECODER._replace(dropout=0.1), [False]),
        ("--bf16 --attention-backend unfused", DECODER, [False]),
        ("--bf16 --fused-kernels off", DECODER, [False]),
        ("", DECODER, [False]),
    ],
)
def test_flex_attention_is_tried_only_where_it_can_be_compiled(flags, shape, wanted):
    with installed():
        assert list(flex_choice(parsed(flags), torch.device("cuda"), [shape]).candidates) == wanted


def test_cudnn_needs_few_plans_for_packs_of_one_size(monkeypatch):
    monkeypatch.setattr(choice, "_active", Kernels("cudnn"))
    generator, plans = torch.Generator().manual_seed(0), set()
    for _ in range(200):
        count = int(torch.randint(3, 20, (), generator=generator))
        cuts = sorted((torch.randperm(8191, generator=generator)[:count] + 1).tolist())
        lengths = torch.tensor([0, *cuts, 8192]).diff().tolist()
        sequences = Sequences.of(lengths, lengths, torch.device("cpu"))
        assert sequences.query_starts is sequences.key_starts  # or torch leaves causal attention to its flash kernel
        assert sequences.query_starts.unique().tolist() == [0, *cuts, 8192] and sequences.most_queries >= max(lengths)
        plans.add((len(sequences.query_starts), sequences.most_queries))
    assert len(plans) <= 16


def test_the_commands_that_load_a_stock_model_keep_sdpa_off_cudnn(tiny):
    source = open_source(str(tiny("llama")))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]):  # which restores the switches
        load_model(source, open_weights(source)[0], torch.device("cpu"), torch.float32, sharded=False)
        assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("cpu", "slow", "wanted"),
    [("intel", "blas", "blas"), ("wide", "onednn", "onednn"), ("other", "blas", "onednn"), ("other", "onednn", "blas")],
)
def test_a_cpus_matmul_is_the_clearly_faster_one_unless_its_kind_says_which(monkeypatch, cpu, slow, wanted):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)

    def taking_time(library):
        return lambda *_: setattr(clock, "now", clock.now + (2 if library == slow else 1))

    monkeypatch.setattr(cpu_library, "time", clock)
    monkeypatch.setattr(cpu_library, "F", types.SimpleNamespace(linear=taking_time("blas")))
    monkeypatch.setattr(cpu_library, "by_onednn", taking_time("onednn"))
    monkeypatch.setattr(cpu_library, "_has_mkl_on_intel", lambda: cpu == "intel")
    monkeypatch.setattr(cpu_library, "mkl_is_held_back", lambda: cpu == "wide")
    assert cpu_library.fastest_on_cpu() == wanted


def test_a_cpu_on_which_the_switch_to_onednn_rounds_is_left_to_mkl(monkeypatch):
    monkeypatch.setattr(cpu_library, "fp32_on_onednn", lambda: torch.autocast("cpu", torch.bfloat16))
    monkeypatch.setattr(cpu_library, "_has_mkl_on_intel", lambda: False)
    assert not cpu_library._keeps_all_bits() and not cpu_library.mkl_is_held_back.__wrapped__()


def test_the_summary_names_each_package():
    text = describe_kernels(Kernels("flash_attn", True, fp8=Fp8("e4m3"), adam="apex"), parsed("--bf16"))
    assert all(name in text for name in ("flash-attn", "Transformer Engine in FP8 (e4m3, tensorwise)", "Apex"))


@pytest.mark.parametrize(
    ("flags", "device", "packages", "message"),
    [
        ("--bf16 --attention-backend flash", "cuda", ENGINE, "needs flash-attn, which does not import"),
        ("--bf16 --attention-backend flash", "cpu", "flash_attn", "needs a GPU"),
        ("--bf16 --attention-backend fused", "cuda", "", "needs Transformer Engine"),
        (f"--bf16 --transformer-impl {ENGINE}", "cuda", "", "needs Transformer Engine"),
        ("--bf16 --fp8-format e4m3 --fp8-recipe blockwise", "cuda", "", "needs Transformer Engine"),
        ("--bf16 --fp8-format e4m3 --fp8-recipe delayed", "cuda", ENGINE, "Use tensorwise"),
        ("--bf16 --flash-attention-version 3", "cuda", "flash_attn", "needs FlashAttention-3"),
        ("--bf16 --flash-attention-version 2", "cpu", "flash_attn", "needs a GPU"),
        ("--bf16 --flash-attention-version 4", "cuda", "", "takes 2 or 3"),
        ("--bf16 --flash-attention-version 3 --attention-backend local", "cuda", "flash_attn_3", "contradicts"),
        ("--flash-attention-version 2", "cuda", "flash_attn", "needs --bf16"),
        ("--adam-impl apex", "cuda", "", "needs Apex"),
        ("--fp8-format e4m3", "cuda", "", "needs --bf16"),
        ("--cpu-matmul onednn", "cuda", "", "needs a run on a CPU"),
        ("--optimizer-cpu-offload", "cuda", "", "needs --use-distributed-optimizer"),
    ],
)
def test_asking_for_what_is_absent_is_an_error(flags, device, packages, message):
    with pytest.raises(UserError, match=message):
        chosen(flags, device, packages)
