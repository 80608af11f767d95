"""`--exit-signal-handler` also answers where no step is about to end."""

import functools
import os
import signal
import time

import pytest

import pretrain_vlm
from megamm.training import run as running
from megamm.training import saving, stopping
from megamm.training.stages import processes
from tests.support.launch import train
from tests.support.parity import BASE

from megatron.training.callbacks import Callback


@pytest.fixture
def flags(tmp_path, tiny, data):
    flags = ("--hf-model", tiny("llava"), "--train-data-path", data, BASE, "--num-workers 0 --exit-signal-handler")
    return (*flags, "--train-iters 3 --save", tmp_path / "saved", "--load", tmp_path / "saved")


def signal_the_last_rank(*_):
    if int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
        os.kill(os.getpid(), signal.SIGTERM)


def slow_start(*_):
    signal_the_last_rank()
    time.sleep(600)


class SlowSetUp(Callback):
    on_setup_start = slow_start


@pytest.mark.parametrize(
    ("ranks", "hooks"),
    [(2, {"dataset_provider": slow_start}), (1, {"callbacks": [SlowSetUp()]})],
    ids=["data", "model"],
)
def test_a_signal_in_the_start_up_ends_all_ranks_at_once_with_0(tmp_path, flags, ranks, hooks):
    run = train(tmp_path, *flags, ranks=ranks, timeout=60, **hooks).succeeded()
    assert "stopped: a signal came during the start-up" in run.outputs[0]
    assert not any("error" in output for output in run.outputs)


class SignalInValidation(Callback):
    on_eval_start = signal_the_last_rank


def main_patched(patch, *args, **hooks):
    patch()
    pretrain_vlm.main(*args, **hooks)


def lose_patience():
    stopping._PATIENCE_SECONDS = 0


class SignalBeforeReplies(Callback):
    on_eval_step_end = signal_the_last_rank


@pytest.mark.parametrize(
    ("scoring", "signaller"),
    [("", SignalInValidation), ("--eval-iters 1 --eval-generate cer", SignalBeforeReplies)],
    ids=["loss", "replies"],
)
def test_a_long_validation_makes_way_for_the_save(tmp_path, flags, data, scoring, signaller):
    main, validation = functools.partial(main_patched, lose_patience), ("--eval-interval 2 --valid-data-path", data)
    run = train(tmp_path, *flags, *validation, scoring, ranks=2, main=main, callbacks=[signaller()]).succeeded()
    assert [line["iteration"] for line in run.lines] == [1, 2]
    assert "cut short by the signal" in run.outputs[0] and "stopped after step 2 of 3" in run.outputs[0]
    assert (tmp_path / "saved/latest_checkpointed_iteration.txt").read_text() == "2"


def signal_in_each_save():
    prepare = saving.prepare_checkpoint
    saving.prepare_checkpoint = lambda *args: signal_the_last_rank() or prepare(*args)


def test_after_a_signal_during_a_save_no_further_step_is_taken(tmp_path, flags):
    main = functools.partial(main_patched, signal_in_each_save)
    assert len(train(tmp_path, *flags, "--save-interval 1", main=main).succeeded().steps) == 1


def signal_as_a_stage_leaves():
    def answer():
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(0.2)
        processes.answer()

    running.answer = answer


def test_a_signal_that_comes_too_late_for_a_stage_stops_the_next(tmp_path, flags):
    main = functools.partial(main_patched, signal_as_a_stage_leaves)
    run = train(tmp_path, *flags, """--train-stages '{"1": {"lr": 1e-4}}'""", main=main).succeeded()
    assert len(run.steps) == 1 and "stopped: a signal came" in run.outputs[0]
