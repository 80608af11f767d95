"""The Megatron flags that megamm only passes on take effect. The rest are tested with what they are for."""

import gc
import json
import math
import multiprocessing
import os
import re
import signal

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pretrain_vlm
from megamm import UserError
from megamm.checkpoint.bucket_series import series_at
from megamm.flags.parser import parse_flags
from megamm.losses import memory
from megamm.storage import as_path
from megamm.training.kernels import setup
from megamm.training.kernels.determinism import set_determinism
from tests.support.launch import train

import megatron.training.training as megatron_training
from megatron.training.callbacks import Callback
from megatron.training.global_vars import get_tensorboard_writer


class TellsWhatItSees(Callback):
    def on_train_start(self, context):
        self.collections = self.emptyings = 0
        gc.collect = lambda *args, **kwargs: setattr(self, "collections", self.collections + 1)
        torch.cuda.empty_cache = lambda: setattr(self, "emptyings", self.emptyings + 1)

    def on_train_step_end(self, context):
        group = max(context.optimizer.param_groups, key=lambda group: group["wd_mult"])
        board = get_tensorboard_writer()
        seen = {name: group.get(name) for name in ("betas", "momentum", "weight_decay")}
        seen |= {"collects": gc.isenabled(), "collections": self.collections, "emptyings": self.emptyings}
        seen["buckets"] = [bucket.grad_data.numel() for bucket in context.model[0].buffers[0].buckets]
        print("seen:", json.dumps(seen | {"queue": board and board.max_queue}))


def watched(tmp_path, tiny, data, *flags):
    inputs = ("--hf-model", tiny("llava"), "--train-data-path", data, "--seq-length 140 --num-workers 0 --lr 1e-3")
    run = train(tmp_path, *inputs, *flags, callbacks=[TellsWhatItSees()]).succeeded()
    return run, [json.loads(text) for text in re.findall("seen: (.*)", run.outputs[0])]


def test_the_flags_of_adam_its_schedules_validation_and_logging(tmp_path, tiny, data):
    flags = """
        --train-iters 6 --adam-beta1 0.8 --adam-beta2 0.9 --lr-decay-style WSD --lr-wsd-decay-style linear
        --lr-decay-iters 5 --lr-wsd-decay-iters 2 --lr-warmup-fraction 0.4 --lr-warmup-init 2e-4 --min-lr 1e-4
        --weight-decay-incr-style linear --start-weight-decay 0 --end-weight-decay 0.6
        --eval-interval 2 --eval-iters 1 --start-eval-at-iter 3 --manual-gc --manual-gc-interval 2 --no-manual-gc-eval
        --log-interval 4 --tensorboard-log-interval 3 --tensorboard-queue-size 7 --log-world-size-to-tensorboard
        --log-validation-ppl-to-tensorboard
    """
    run, seen = watched(tmp_path, tiny, data, flags, "--valid-data-path", data, "--tensorboard-dir", tmp_path / "board")
    assert [line["lr"] for line in run.steps] == pytest.approx([2e-4, 6e-4, 1e-3, 1e-3, 5.5e-4, 1e-4])
    assert [one["weight_decay"] for one in seen] == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5, 0.6])
    assert (seen[0]["betas"], seen[0]["collects"], seen[0]["queue"]) == ([0.8, 0.9], False, 7)
    assert [one["collections"] for one in seen] == [0, 0, 1, 1, 2, 2]
    validated = {line["iteration"]: line["valid_loss"] for line in run.lines if "valid_loss" in line}
    assert list(validated) == [4, 6] and "has no effect" not in run.outputs[0]
    assert re.findall(r"step (\d)/6", run.outputs[0]) == ["4", "6"]
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [[event.step for event in board.Scalars(tag)] for tag in ("mfu", "world-size")] == [[3, 6]] * 2
    assert board.Scalars("lm loss validation ppl")[0].value == pytest.approx(math.exp(validated[4]))


def test_the_flags_of_sgd_and_of_the_gpus_cache(tmp_path, tiny, data):
    flags = "--train-iters 2 --optimizer sgd --sgd-momentum 0.5 --empty-unused-memory-level 2"
    run, seen = watched(tmp_path, tiny, data, flags, "--eval-iters 3")
    assert "--eval-iters has no effect without a validation or a test set" in run.outputs[0]
    assert [(one["momentum"], one["emptyings"], one["collects"]) for one in seen] == [(0.5, 2, True), (0.5, 4, True)]


def test_the_flags_of_the_gradient_buckets(tmp_path, tiny, data):
    flags = "--use-distributed-optimizer --overlap-grad-reduce --ddp-num-buckets 4"
    _, (seen,) = watched(tmp_path, tiny, data, "--train-iters 1", flags, "--ddp-pad-buckets-for-high-nccl-busbw")
    assert 1 < len(seen["buckets"]) <= 4
    assert not any(size % 2**16 for size in seen["buckets"])


class SetsTheClockAhead(Callback):
    def on_train_step_end(self, context):
        megatron_training._TRAIN_START_TIME -= 3600


def test_a_run_saves_and_stops_when_its_time_is_up(tmp_path, tiny, data):
    flags = ("--hf-model", tiny("llava"), "--train-data-path", data, "--seq-length 140 --num-workers 0 --lr 1e-3")
    limit = ("--train-iters 5 --exit-duration-in-mins 110 --save", tmp_path / "saved")
    run = train(tmp_path, *flags, *limit, callbacks=[SetsTheClockAhead()]).succeeded()
    assert "stopped after step 2 of 5" in run.outputs[0]
    assert (tmp_path / "saved/iter_0000002").is_dir()


class SignalsEveryProcess(Callback):
    """As a scheduler does: the data workers get it too."""

    def on_train_step_start(self, context):
        if context.train_state.iteration == 4:
            for process in (*multiprocessing.active_children(), multiprocessing.current_process()):
                os.kill(process.pid, signal.SIGUSR1)

    def on_train_step_end(self, context):
        assert len(multiprocessing.active_children()) == 1


def test_a_chosen_signal_stops_a_run_that_retains_every_fourth_step_in_a_bucket(tmp_path, tiny, data, s3):
    saved = f"{s3.bucket()}/run"
    flags = ("--hf-model", tiny("llava"), "--train-data-path", data, "--seq-length 140 --num-workers 1 --lr 1e-3")
    flags += (f"--train-iters 9 --save {saved} --save-interval 2 --save-retain-interval 4 --exit-signal SIGUSR1",)
    run = train(tmp_path, *flags, callbacks=[SignalsEveryProcess()], main=s3.main(pretrain_vlm.main)).succeeded()
    assert "stopped after step 5 of 9" in run.outputs[0] and "iter_0000002" in run.outputs[0]
    assert series_at(as_path(saved)).iterations() == [4, 5]


def test_a_retained_checkpoint_is_a_start_without_its_optimizer(tmp_path, tiny, data):
    flags = ("--train-data-path", data, "--seq-length 140 --num-workers 0 --lr 1e-3 --train-iters 2")
    first = ("--hf-model", tiny("llava"), "--save", tmp_path / "saved", "--export-hf", tmp_path / "export")
    train(
        tmp_path, *flags, *first, "--train-iters 5 --save-interval 1 --save-retain-interval 2", reuse=True
    ).succeeded()
    assert series_at(tmp_path / "saved").iterations() == [2, 4, 5]
    steps = [
        [(line["iteration"], line["loss"]) for line in train(tmp_path, *flags, *start, reuse=True).succeeded().steps]
        for start in (
            ("--pretrained-checkpoint", tmp_path / "saved", "--no-load-optim --no-load-rng"),
            ("--hf-model", tmp_path / "export"),
        )
    ]
    assert steps[0] == steps[1]


class TellsWhatIsFixed(Callback):
    def on_train_step_end(self, context):
        slices = set()
        for free in (2**20, 2**40):
            memory.free_bytes = lambda device, free=free: free
            slices.add(memory.logits_at_once(torch.device("cpu")))
        fixed = torch.are_deterministic_algorithms_enabled(), os.environ["CUBLAS_WORKSPACE_CONFIG"], len(slices)
        print("fixed:", *fixed)


def without_timing(*args, **kwargs):
    def settle(*args, settle=setup.settle):
        assert torch.are_deterministic_algorithms_enabled() and "CUBLAS_WORKSPACE_CONFIG" in os.environ
        settle(*args)

    setup._NARROW, setup.fastest_on_cpu, setup.settle = 0, None, settle
    pretrain_vlm.main(*args, **kwargs)


def test_deterministic_mode_holds_from_the_first_kernel_on_and_lets_no_measurement_choose(tmp_path, tiny, data):
    flags = ("--hf-model", tiny("qwen3_5_moe"), "--train-data-path", data, "--seq-length 140 --num-workers 0 --lr 1e-3")
    flags += ("--train-iters 1 --deterministic-mode",)
    run = train(tmp_path, *flags, callbacks=[TellsWhatIsFixed()], main=without_timing).succeeded()
    assert "fixed: True :4096:8 1" in run.outputs[0]


def test_deterministic_mode_refuses_an_environment_that_undoes_it(monkeypatch):
    monkeypatch.setenv("NCCL_ALGO", "Tree")
    with pytest.raises(UserError, match=r"--deterministic-mode: NCCL_ALGO='Tree'.* Unset that variable"):
        set_determinism(parse_flags(["--deterministic-mode"]))
