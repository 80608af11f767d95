"""Which kernels the flags and the machine give, and what is refused."""

import functools
import types

import pytest
import torch

from megamm import UserError
from megamm.kernels import choice, matmul, trial
from megamm.kernels.choice import Fp8, Kernels
from megamm.training.arguments import parse_flags
from megamm.training.flag_rules import check_flags
from megamm.training.kernel_setup import choose_kernels, describe_kernels
from tests.support.gpu_packages import installed

ENGINE = "transformer_engine"


@functools.cache
def parsed(flags):
    args = parse_flags(f"--seq-length 64 --train-iters 1 --lr 1 {flags}".split())
    check_flags(args)
    return args


def chosen(flags, device, packages=""):
    with installed(*packages.split()):
        return choose_kernels(parsed(flags), torch.device(device), hidden=64)


@pytest.mark.parametrize(
    ("flags", "device", "packages", "wanted"),
    [
        ("--bf16", "cpu", f"{ENGINE} flash_attn apex", Kernels()),
        ("", "cuda", "flash_attn", Kernels(compiled=True)),
        ("--bf16", "cuda", "", Kernels("torch", compiled=True)),
        ("--bf16", "cuda", "flash_attn apex", Kernels("flash_attn", compiled=True, adam="apex")),
        ("--bf16", "cuda", f"{ENGINE} flash_attn apex", Kernels(ENGINE, True, compiled=True, adam=ENGINE)),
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


@pytest.mark.parametrize(
    ("intel", "slow", "wanted"), [(True, "blas", "blas"), (False, "blas", "onednn"), (False, "onednn", "blas")]
)
def test_a_cpus_matmul_is_the_clearly_faster_one_except_on_intel(monkeypatch, intel, slow, wanted):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)

    def taking_time(library):
        return lambda *_: setattr(clock, "now", clock.now + (2 if library == slow else 1))

    monkeypatch.setattr(matmul, "time", clock)
    monkeypatch.setattr(matmul, "F", types.SimpleNamespace(linear=taking_time("blas")))
    monkeypatch.setattr(matmul, "_by_onednn", taking_time("onednn"))
    monkeypatch.setattr(matmul, "_has_mkl_on_intel", lambda: intel)
    assert matmul.fastest_on_cpu() == wanted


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
        ("--adam-impl apex", "cuda", "", "needs Apex"),
        ("--fp8-format e4m3", "cuda", "", "needs --bf16"),
        ("--cpu-matmul onednn", "cuda", "", "needs a run on a CPU"),
        ("--optimizer-cpu-offload", "cuda", "", "needs --use-distributed-optimizer"),
    ],
)
def test_asking_for_what_is_absent_is_an_error(flags, device, packages, message):
    with pytest.raises(UserError, match=message):
        chosen(flags, device, packages)


def test_a_kernel_that_gives_wrong_numbers_or_fails_stops_the_run(monkeypatch):
    monkeypatch.setattr(choice, "_active", Kernels("torch"))
    try_kernels, right = functools.partial(trial.try_kernels, torch.device("cpu"), torch.bfloat16), trial.attend_many
    with pytest.raises(UserError, match=r"fails here .* --attention-backend"):  # It has no kernel for a CPU.
        try_kernels(context_parallel=False)
    with installed():
        try_kernels(context_parallel=True)
        monkeypatch.setattr(trial, "attend_many", lambda *inputs, causal: right(*inputs, causal=False))
        with pytest.raises(UserError, match="gives wrong numbers"):
            try_kernels(context_parallel=False)


def test_a_mask_that_starts_at_the_first_key_stops_only_a_context_parallel_run(monkeypatch):
    def from_the_first_key(query, key, value, sequences, causal):
        queries, keys = (starts.diff().tolist() for starts in sequences[:2])
        samples = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
        return torch.cat([trial.sdpa(*sample, is_causal=True) for sample in samples])

    monkeypatch.setattr(choice, "_active", Kernels("torch"))
    monkeypatch.setattr(trial, "attend_many", from_the_first_key)
    trial.try_kernels(torch.device("cpu"), torch.bfloat16, context_parallel=False)
    with pytest.raises(UserError, match="gives wrong numbers"):
        trial.try_kernels(torch.device("cpu"), torch.bfloat16, context_parallel=True)
