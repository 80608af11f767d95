"""A run in processes that have trained before is the run that new processes make."""

import os
import signal
import threading
import time

import pytest

from megamm.kernels import choice
from tests.support import launch
from tests.support.layouts import OVERLAPPED, ep, pp
from tests.support.living_ranks import LivingRanks
from tests.support.parity import BASE
from tests.support.tensors import assert_identical

from megatron.training.callbacks import Callback


class TellsItsProcess(Callback):
    def on_train_start(self, context):
        print("process", os.getpid(), "mark", getattr(choice, "mark", None), os.environ.get("MARK"))


class LeavesMarks(Callback):
    def on_train_end(self, context):
        choice.mark = os.environ["MARK"] = "left"


class LeavesAThread(Callback):
    def on_train_start(self, context):
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()


class Dies(Callback):
    def on_train_step_start(self, context):
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def run(tmp_path, tiny, data, monkeypatch):
    monkeypatch.setattr(launch, "_LIVING_RANKS", LivingRanks(launch.CONTEXT))  # none that is near its last run

    def run(model, *flags, callbacks=(), reuse=True, **options):
        inputs = ("--hf-model", tiny(model, attention_dropout=0.2), "--train-data-path", data)
        small = "--train-iters 2 --global-batch-size 2"
        callbacks = [TellsItsProcess(), *callbacks]
        return launch.train(tmp_path, *inputs, BASE, small, *flags, callbacks=callbacks, reuse=reuse, **options)

    return run


def processes(outcome):
    """Each rank's id, and the marks that it saw."""
    return {line for output in outcome.outputs for line in output.splitlines() if line.startswith("process")}


def test_another_model_layout_and_kernels_leave_no_trace_in_the_next_run(tmp_path, run):
    other = f"{ep(2)} {OVERLAPPED} --bf16 --fixed-shapes --component-lr vision=1e-5 --seed 7"
    first = run("qwen3_vl_moe", other, ranks=2, callbacks=[LeavesMarks()]).succeeded()
    second = run("llava", pp(2), "--export-hf", tmp_path / "living", ranks=2).succeeded()
    assert processes(first) == processes(second), "\n".join(first.outputs)
    assert all(line.endswith("mark None None") for line in processes(second))

    fresh = run("llava", pp(2), "--export-hf", tmp_path / "fresh", ranks=2, reuse=False).succeeded()
    assert not processes(fresh) & processes(second)
    assert_identical(tmp_path / "living", tmp_path / "fresh")


def test_a_process_that_fails_or_keeps_a_thread_is_not_used_again(run):
    run("llava", "--seq-length 4").refused("--seq-length")
    assert run("llava", callbacks=[Dies()]).codes == [-signal.SIGKILL]
    spoilt = run("llava", callbacks=[LeavesAThread()]).succeeded()
    assert processes(spoilt) != processes(run("llava").succeeded())
