"""A slow rank, a stuck one and a replica that differs are named."""

import functools
import socket
import time

import numpy as np
import pytest
import torch.distributed as dist

import pretrain_vlm
from megamm.training.care.slow_ranks import slowness
from tests.support.launch import train
from tests.support.layouts import pp, tp
from tests.support.parity import BASE

from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback

HOST = socket.gethostname()


def dawdling(seconds, batch, token_losses):
    if dist.get_rank() == 1:
        time.sleep(seconds)
    return pretrain_vlm.loss_func(batch, token_losses)


def test_a_slow_rank_is_named_though_its_tensor_parallel_peer_takes_as_long(tmp_path, tiny, data):
    flags = "--hf-model", tiny("llava"), "--train-data-path", data, BASE, "--global-batch-size 1 --train-iters 9"
    run = train(tmp_path, *flags, tp(2), "--log-straggler", ranks=2, loss_func=functools.partial(dawdling, 0.5))
    assert [line["slow_rank"] for line in run.succeeded().steps if "slow_rank" in line] == [1]
    assert f"rank 1 on {HOST} is slow" in run.outputs[0]


def timings(stages, slow):
    """Stage 0 has the towers, and its first rank always the most media. The last stage also has the head."""
    random = np.random.default_rng(0)
    tokens = random.uniform(900, 1000, (20, len(stages)))
    rows = random.uniform(0, 1000, tokens.shape) * (stages == 0)
    rows[:, 0] += 1000
    seconds = (tokens * (1 + stages) + rows) / 1000 * random.uniform(0.97, 1.03, tokens.shape)
    if slow is not None:
        seconds[-5:, slow] *= 1.6
    return np.stack([seconds, tokens, tokens**2, rows], -1)


@pytest.mark.parametrize("stages", [[0, 0], [0, 1], [0, 0, 1, 1], [0] * 4 + [1] * 4, [0, 1, 2]])
@pytest.mark.parametrize("slow", [None, 0, 1])
def test_stages_and_uneven_media_make_no_rank_look_slow_and_hide_none(stages, slow):
    factors = slowness(timings(np.array(stages), slow), np.array(stages))[-5:]
    assert np.flatnonzero((factors > 1.25).all(0)).tolist() == ([] if slow is None else [slow])


def test_a_rank_that_is_slow_from_the_start_and_always_has_the_smaller_share_is_found():
    steps = [[(1.0, 130, 3100, 20), (1.6, 110, 2500, 12)], [(1.1, 140, 3900, 30), (1.7, 120, 2400, 8)]] * 3
    assert (slowness(np.array(steps), np.zeros(2)) > 1.25).tolist() == [[False, True]] * 6


def short_timeout(parser):
    parser.set_defaults(distributed_timeout_minutes=5 / 60)


def test_a_rank_that_lives_but_hangs_is_named_with_its_place(tmp_path, tiny, data):
    flags = "--hf-model", tiny("llava"), "--train-data-path", data, BASE, "--log-straggler"
    hooks = {"loss_func": functools.partial(dawdling, 600), "extra_args_provider": short_timeout}
    run = train(tmp_path, *flags, ranks=2, timeout=120, **hooks)
    run.refused(f"rank 1 on {HOST} may be stuck", "in dawdling", "--distributed-timeout-minutes")
    assert "notice: rank 1" in run.outputs[1] and "rank 0 on" not in "".join(run.outputs)


class RoundOtherwise(Callback):
    """As a kernel may that each rank has tuned for itself."""

    def on_train_start(self, context):
        norm = unwrap_model(context.model[0]).hf.get_parameter("model.language_model.norm.weight")
        norm.register_hook(lambda gradient: gradient * (1 + 0.01 * dist.get_rank()))


def test_gradients_that_tensor_parallel_ranks_round_differently_raise_no_alarm(tmp_path, tiny, data):
    flags = "--hf-model", tiny("llava"), "--train-data-path", data, BASE, tp(2)
    flags += ("--train-iters 1 --lr 1 --adam-eps 1 --check-weight-hash-across-dp-replicas-interval 1",)
    train(tmp_path, *flags, ranks=2, callbacks=[RoundOtherwise()]).succeeded()


class FlipBit(Callback):
    """In the last rank's copy of a weight, after the second step."""

    def __init__(self, name):
        self._name = name

    def on_log(self, context):
        if context.train_state.iteration == 2 and dist.get_rank() == dist.get_world_size() - 1:
            stage = unwrap_model(context.model[0])
            stage = stage.tower_copy if "visual" in self._name else stage
            stage.hf.get_parameter(self._name).data.view(-1)[-1:].numpy().view(np.int32)[:] ^= 1


@pytest.mark.parametrize(
    ("layout", "ranks", "changed"),
    [
        ("", 3, "model.language_model.layers.1.mlp.up_proj.weight"),
        (tp(2), 2, "model.language_model.norm.weight"),
        (pp(2), 2, "model.language_model.embed_tokens.weight"),
        (f"{pp(2)} --freeze vision", 2, "model.visual.blocks.0.attn.qkv.weight"),
    ],
    ids=["data-parallel", "tensor-parallel", "tied", "tower-copy"],
)
def test_one_bit_in_one_copy_ends_the_run_unsaved(tmp_path, tiny, data, layout, ranks, changed):
    flags = "--hf-model", tiny("qwen3_vl"), "--train-data-path", data, BASE, layout, "--lr 0 --train-iters 3"
    flags += (
        f"--global-batch-size {ranks} --check-weight-hash-across-dp-replicas-interval 1 --save",
        tmp_path / "saved",
    )
    run = train(tmp_path, *flags, ranks=ranks, callbacks=[FlipBit(changed)])
    odd = f"of rank 2 on {HOST} differs from that of rank 0 on {HOST}, rank 1 on" if ranks == 3 else f"rank 1 on {HOST}"
    run.refused(f"replicas disagree after step 3: {changed} ", odd)
    assert not list(tmp_path.glob("saved/iter_*"))
