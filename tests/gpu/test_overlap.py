"""Transfers run beside matmuls, with no race between streams, and the numbers stay those of plain Hugging Face."""

import functools
import re
from unittest import mock

import pytest
import torch
from torch import nn

import pretrain_vlm
from megamm.models.offload.copier import Copier
from megamm.models.offload.layers import Offloader
from tests.gpu.test_low_precision import ALIGNED, TORCH_ONLY, train_beside_plain_bf16
from tests.gpu.test_training import assert_parity
from tests.support.emulated_gpu import races
from tests.support.emulated_gpu.tally import HIDDEN, TRANSFER, WAIT
from tests.support.emulated_gpu.training import tally_of
from tests.support.layouts import (
    EP_OVERLAP,
    FSDP,
    FULL,
    HALVES,
    INTERLEAVED,
    OFFLOAD,
    TP_OVERLAP,
    UNPACKED,
    WARMUP_FLUSH,
    ep,
    pp,
    tp,
)

from megatron.training.callbacks import Callback

MICRO_BATCHES = 2


def transfers(run, file, *labels, rank=0):
    """Returns how many that file starts in the second step, and how many of them can run beside a matmul."""
    counts = (tally_of(run, rank).count(kind, "step 2", *labels, by="line") for kind in (TRANSFER, HIDDEN))
    return tuple(sum(times for line, times in one.items() if file in line) for one in counts)


def test_each_gather_and_scatter_of_a_layer_runs_beside_a_matmul(gpu, tiny, data):
    run, _ = assert_parity(
        gpu, tiny("qwen3_vl"), data, tp(2), TP_OVERLAP, "--tp-regather", OFFLOAD, ranks=2, races=True
    )
    if gpu.emulated:
        assert transfers(run, "overlapped_linear", "layer 1 forward") == (4 * MICRO_BATCHES,) * 2
        assert transfers(run, "overlapped_linear", "layer 1 backward") == (6 * MICRO_BATCHES,) * 2
        started, hidden = transfers(run, "tensor_parallel/mappings")  # The embedding's and the head's still block.
        assert started > hidden == 0
        assert not transfers(run, "tensor_parallel/mappings", "layer 1 forward")[0]


def test_the_tokens_travel_while_the_shared_experts_or_the_other_half_run(gpu, tiny, data):
    """Each half sends its rows and their weights, and gets its rows back. Only the last of these has to be awaited."""
    run, _ = assert_parity(gpu, tiny("qwen3_5_moe"), data, ep(2), EP_OVERLAP, ranks=2, races=True)
    if gpu.emulated:
        assert transfers(run, "exchange", "layer 1 forward") == (6, 5)
        assert transfers(run, "exchange", "layer 1 backward") == (6, 5)


def test_an_interleaved_pipeline_sends_and_receives_beside_its_layers(gpu, tiny, data):
    flags = (pp(2), INTERLEAVED, WARMUP_FLUSH, UNPACKED, FULL, OFFLOAD)
    run, _ = assert_parity(gpu, tiny("qwen2_5_vl"), data, *flags, ranks=2, races=True)
    if gpu.emulated:
        for rank in range(2):
            started, hidden = transfers(run, "p2p_communication", rank=rank)
            assert started == 12 and hidden >= 8


def test_fsdps_streams_and_the_others_do_not_race(gpu, tiny, data):
    assert_parity(gpu, tiny("qwen3_vl_moe"), data, FSDP, ep(2), HALVES, OFFLOAD, ranks=2, races=True)


def test_compiled_kernels_and_fp8_run_with_overlapped_tensors_and_offload(gpu, tiny, data):
    model, flags = tiny("llava", dtype=torch.bfloat16, **ALIGNED), f"{tp(2)} {TP_OVERLAP} {OFFLOAD} {TORCH_ONLY}"
    run, ours, theirs = train_beside_plain_bf16(gpu, model, data, f"{flags} --fp8-format hybrid", ranks=2, trace=True)
    assert theirs < ours < 0.3
    gpu.assert_launched(run, "_scaled_mm")


def print_device_bytes():
    print(f"device bytes: {races.device_bytes() or torch.cuda.memory_allocated()};", flush=True)


def loss_that_counts_bytes(batch, token_losses):
    print_device_bytes()
    return pretrain_vlm.loss_func(batch, token_losses)


class CountsBytesAtRest(Callback):
    def on_train_step_start(self, context):
        print_device_bytes()


def test_offloaded_layers_and_towers_leave_the_device_beside_the_next_layers_matmuls(gpu, tiny, data):
    def activations(*flags):
        hooks = {"loss_func": loss_that_counts_bytes, "callbacks": [CountsBytesAtRest()]}
        run, _ = assert_parity(gpu, tiny("qwen3_vl"), data, "--global-batch-size 1", *flags, races=True, **hooks)
        at_rest, at_the_loss = map(int, re.findall(r"device bytes: (\d+);", run.outputs[0])[-2:])
        return run, at_the_loss - at_rest

    (plain, kept), (run, left) = activations(), activations(OFFLOAD)
    assert 0 < left < 0.3 * kept
    if gpu.emulated:
        for label in ("layer 1 forward", "layer 2 backward"):
            started, hidden = transfers(run, "offload/copier", label)
            assert started == hidden > 0
        assert tally_of(run).count(WAIT, "step 2") == tally_of(plain).count(WAIT, "step 2")


def train_offloaded_layers():
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(3))).cuda()
    offloader = Offloader(Copier(torch.device("cuda", 0)), least_values=0)
    for layer in layers:
        offloader.surround(layer, moves=layer is not layers[-1])
    layers(torch.ones(4, 8, device="cuda")).sum().backward()


def drop_each_wait():
    def without_its_wait(wait, copier):
        with mock.patch.object(torch.cuda.current_stream(), "wait_stream"):
            wait(copier)

    races.watch()
    train_offloaded_layers()
    with mock.patch.object(Copier, "_follow_training"), pytest.raises(RuntimeError, match="wait between streams"):
        train_offloaded_layers()
    torch.cuda.synchronize()
    early = functools.partialmethod(functools.partial(without_its_wait, Copier.wait))
    with mock.patch.object(Copier, "wait", early), pytest.raises(RuntimeError, match=r"is freed while.*offload/copier"):
        train_offloaded_layers()


def test_the_emulator_misses_neither_of_the_offloads_waits(emulator):
    emulator.call(drop_each_wait)
