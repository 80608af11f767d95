"""A kernel that fails its start-up trial gives way to the next on every rank, unless a flag asked for it."""

import dataclasses
import functools
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import pretrain_vlm
from megamm import UserError
from megamm.hf.source import open_source
from megamm.kernels import choice, engine, fusion
from megamm.kernels.attention import AttentionShape, sdpa
from megamm.kernels.choice import Kernels, active
from megamm.kernels.trial import attention as attention_trial
from megamm.kernels.trial.adam import try_adam
from megamm.kernels.trial.attention import try_attention
from megamm.kernels.trial.comparison import TrialInputs, WrongResult
from megamm.kernels.trial.compilation import try_compilation
from megamm.kernels.trial.linear import try_engine_linear
from megamm.models.attention_shapes import attention_shapes
from megamm.training.kernels import choices as kernel_choices
from megamm.training.kernels import fallback
from megamm.training.kernels import setup as kernel_setup
from megamm.training.kernels.fallback import Choice, settle
from tests.support import gpu_packages, parity
from tests.support.gpu_packages import installed
from tests.support.launch import train
from tests.support.parity import BASE, assert_parity

ENGINE = "transformer_engine"
DECODER, TOWER = AttentionShape(4, 2, 128, causal=True), AttentionShape(2, 2, 72, causal=False)


@pytest.fixture
def inputs(monkeypatch):
    monkeypatch.setattr(choice, "_active", Kernels())
    return TrialInputs(torch.device("cpu"), torch.bfloat16)


@pytest.fixture
def settled(inputs):
    """settled(*choices) is the list of notices, in a job of one rank."""

    def run(*choices):
        notices = []
        settle(Kernels(), choices, inputs, dist.group.WORLD, notices.append)
        return notices

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield run
    dist.destroy_process_group()


def attention_by(*kinds, flag=None):
    trial = functools.partial(try_attention, [DECODER], False)
    return Choice("attention", {kind: kind for kind in kinds}, trial, "Choose another --attention-backend.", flag)


def test_a_kernel_that_raises_gives_way_to_the_next(settled):
    (notice,) = settled(attention_by("torch", "sdpa"))  # torch has no such kernel for a CPU.
    assert active().attention == "sdpa"
    assert notice.startswith("torch failed its start-up trial: it raises") and notice.endswith("The run uses sdpa.")


def test_a_kernel_that_a_flag_asked_for_stops_the_run(settled):
    with pytest.raises(UserError, match=r"--attention-backend local cannot run here.*raises.*Choose another"):
        settled(attention_by("torch", flag="--attention-backend local"))


def test_a_kernel_that_leaves_the_gpu_unusable_stops_the_run(settled, monkeypatch):
    monkeypatch.setattr(fallback, "_still_works", lambda device: False)
    with pytest.raises(UserError, match=r"torch failed.*unusable.*--attention-backend"):
        settled(attention_by("torch", "sdpa"))


def test_compilation_that_fails_gives_way_to_eager_kernels(settled, monkeypatch):
    monkeypatch.setattr(fusion, "_compiled", mock.Mock(side_effect=RuntimeError("no C compiler")))
    (notice,) = settled(Choice("compiled", {True: "torch.compile", False: "eager"}, try_compilation, ""))
    assert "no C compiler" in notice and not active().compiled


def test_a_trial_leaves_neither_random_draws_nor_compiled_code_behind(settled):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    noisy = torch.compile(lambda x: x + torch.rand(3), backend=backend)
    before = torch.get_rng_state()
    assert not settled(Choice("compiled", {True: ""}, lambda inputs: noisy(torch.ones(3)), ""))
    assert torch.equal(torch.get_rng_state(), before)
    noisy(torch.ones(3))
    assert len(graphs) == 2


def blind_to_strides(right, query, key, value, **options):
    return right(query, key, value.as_strided(value.shape, key.stride()), **options)


def blind_to_windows(right, *inputs, window, **options):
    return right(*inputs, **options)


def always_causal(right, *inputs, causal, **options):
    return right(*inputs, causal=True, **options)


def only_heads_of_64(right, query, key, value, **options):
    return right(query, key * (torch.arange(key.shape[2]) < 64), value, **options)


def grouping_heads_in_turn(right, query, key, value, **options):
    return right(query, *(x.repeat(1, query.shape[1] // x.shape[1], 1) for x in (key, value)), **options)


def without_the_keys_gradient(right, query, key, value, **options):
    return right(query, key.detach(), value, **options)


@pytest.mark.parametrize(
    ("fault", "shape"),
    [
        (blind_to_strides, DECODER),
        (blind_to_windows, DECODER._replace(sliding=True)),
        (always_causal, TOWER),
        (only_heads_of_64, TOWER),
        (grouping_heads_in_turn, DECODER),
        (without_the_keys_gradient, DECODER._replace(head_dim=256)),
    ],
)
def test_the_attentions_trial_finds(inputs, monkeypatch, fault, shape):
    choice.use_kernels(Kernels("torch"))
    with installed():
        try_attention([shape], True, inputs)
        monkeypatch.setattr(attention_trial, "attend_many", functools.partial(fault, attention_trial.attend_many))
        with pytest.raises(WrongResult):
            try_attention([shape], False, inputs)


def test_a_mask_that_starts_at_the_first_key_fails_only_a_context_parallel_run(inputs, monkeypatch):
    def from_the_first_key(query, key, value, sequences, causal, window):
        queries, keys = (starts.diff().tolist() for starts in sequences[:2])
        samples = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
        return torch.cat([sdpa(*sample, is_causal=True) for sample in samples])

    choice.use_kernels(Kernels("torch"))
    monkeypatch.setattr(attention_trial, "attend_many", from_the_first_key)
    try_attention([DECODER], False, inputs)
    with pytest.raises(WrongResult):
        try_attention([DECODER], True, inputs)


def test_the_trial_takes_its_shapes_from_the_decoder_the_tower_and_the_teacher(tiny):
    folders = tiny("qwen2_5_vl"), tiny("llama", head_dim=256, attention_dropout=0.1)
    student, teacher = (open_source(str(folder)).architecture for folder in folders)
    shapes = attention_shapes([student, teacher], tensor_ranks=1)
    tower, own = student.config.vision_config, student.sizes.head_dim
    assert {shape[2:] for shape in shapes} == {
        (tower.hidden_size // tower.num_heads, False, False, 0.0),
        (own, True, False, 0.0),
        (own, True, True, 0.0),
        (256, True, False, 0.1),
    }
    assert any(shape.heads > shape.kv_heads for shape in shapes)


def test_layers_that_the_chosen_kernel_cannot_take_are_named(inputs, tiny):
    folders = tiny("llama", head_dim=12), tiny("llama", head_dim=256, attention_dropout=0.1)
    models = [open_source(str(folder)).architecture for folder in folders]
    choice.use_kernels(Kernels("torch"))
    dropout, heads = kernel_setup._left_to_sdpa(models)
    assert "no attention dropout" in dropout and "no heads of size 12" in heads
    choice.use_kernels(Kernels("flash_attn"))
    assert len(kernel_setup._left_to_sdpa(models)) == 1


def test_a_linear_layer_that_loses_a_recomputed_weights_gradient_fails(inputs, monkeypatch):
    with installed(ENGINE):
        try_engine_linear(True, inputs)
        sys.modules[ENGINE].__version__ = "2.12.0"
        try_engine_linear(True, inputs)  # It is not asked to accumulate.
        monkeypatch.setattr(engine, "_accumulates_in_place", lambda: True)
        with pytest.raises(WrongResult, match="no gradient"):
            try_engine_linear(True, inputs)


@pytest.mark.parametrize("package", [ENGINE, "apex"])
def test_an_adam_without_weight_decay_fails(inputs, monkeypatch, package):
    def undecayed(self, params, lr, betas, eps, **_):
        torch.optim.AdamW.__init__(self, params, lr, betas, eps, weight_decay=0)

    choice.use_kernels(Kernels(adam=package))
    with installed(package):
        try_adam(inputs)
        monkeypatch.setattr(gpu_packages.FusedAdam, "__init__", undecayed)
        with pytest.raises(WrongResult):
            try_adam(inputs)


def main_with_a_bad_second_rank(*args, **hooks):
    """Chooses as for a GPU. On rank 1 FlashAttention-3 is wrong, flash-attn is absent, and Apex's Adam raises."""
    is_bad = os.environ["RANK"] == "1"

    def as_for_a_gpu(config, device, models):
        in_bf16 = dataclasses.replace(config, bf16=True, kernels=dataclasses.replace(config.kernels, fused="off"))
        return kernel_choices.kernel_choices(in_bf16, torch.device("cuda"), models)

    kernel_setup.kernel_choices = as_for_a_gpu
    with installed("flash_attn_3", "apex", *([] if is_bad else ["flash_attn"])):
        if is_bad:
            sys.modules["flash_attn_interface"].flash_attn_varlen_func = lambda q, k, v, **_: q + k.mean() + v.mean()
            sys.modules["apex.optimizers"].FusedAdam = mock.Mock(side_effect=RuntimeError("no kernel image"))
        pretrain_vlm.main(*args, **hooks)


def test_all_ranks_fall_back_when_one_ranks_kernels_are_broken(tmp_path, monkeypatch, tiny, data):
    monkeypatch.setattr(parity, "train", functools.partial(train, main=main_with_a_bad_second_rank))
    first, second = assert_parity(tmp_path, tiny("qwen3_vl"), data, "", ranks=2, steps=2).outputs
    for phrase in (
        "FlashAttention-3 attention failed its start-up trial on rank 1: it gives wrong numbers. The run uses torch",
        "flash-attn attention is not available on rank 1",
        "Apex's Adam failed its start-up trial on rank 1: it raises RuntimeError (no kernel image)",
        "attention: torch variable-length flash",
        "adam: torch",
    ):
        assert phrase in first
    for training in (first.partition("compute")[2], second):
        assert {line for line in training.splitlines() if line.startswith("called")} == {"called torch's flash kernel"}


def test_one_ranks_broken_kernel_stops_all_if_a_flag_asked_for_it(tmp_path, tiny, data):
    flags = ("--hf-model", tiny("qwen3_vl"), "--train-data-path", data, BASE, "--bf16 --flash-attention-version 3")
    run = train(tmp_path, *flags, ranks=2, main=main_with_a_bad_second_rank)
    run.refused("--flash-attention-version 3 cannot run here", "on rank 1: it gives wrong numbers")
