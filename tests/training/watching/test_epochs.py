"""Callbacks hear of each epoch's start and end once, also across a resume."""

from tests.support.conversations import write_conversations
from tests.support.launch import train

from megatron.training.callbacks import Callback

BASE = "--seq-length 140 --no-packing --lr 1e-3 --num-workers 0"


class Listener(Callback):
    def on_epoch_start(self, context):
        print(f"event ({context.user_state['epoch']}")

    def on_train_step_end(self, context):
        print("event .")

    def on_epoch_end(self, context):
        print(f"event {context.user_state['epoch']})")


def events(tmp_path, tiny, *flags, reuse=True):
    run = train(tmp_path, "--hf-model", tiny("llava"), BASE, *flags, callbacks=[Listener()], reuse=reuse).succeeded()
    return " ".join(line.removeprefix("event ") for line in run.outputs[0].splitlines() if line.startswith("event "))


def rows(tmp_path, count):
    return write_conversations(tmp_path / f"rows{count}.jsonl", (0,) * count)


def test_whole_epochs_with_resumes_within_one_and_between_two(tmp_path, tiny):
    flags = ("--train-data-path", rows(tmp_path, 3), "--global-batch-size 2 --train-epochs 3")
    flags += ("--save", tmp_path / "saved", "--load", tmp_path / "saved")
    assert events(tmp_path, tiny, *flags, "--exit-interval 2") == "(1 . . 1)"
    assert events(tmp_path, tiny, *flags, "--exit-interval 3", reuse=False) == "(2 ."
    assert events(tmp_path, tiny, *flags, reuse=False) == ". 2) (3 . . 3)"


def test_a_step_may_run_through_several_epochs(tmp_path, tiny):
    flags = ("--train-data-path", rows(tmp_path, 2), "--global-batch-size 3 --train-iters 3")
    assert events(tmp_path, tiny, *flags) == "(1 . 1) (2 . 2) (3 3) (4 . 4) (5"


def test_a_streamed_mixtures_epoch_ends_when_every_source_has_been_read_through(tmp_path, tiny):
    sources = ("--train-data-path 1", rows(tmp_path, 3), "1", rows(tmp_path, 2), "--streaming")
    assert events(tmp_path, tiny, *sources, "--global-batch-size 2 --train-iters 4") == "(1 . . . 1) (2 ."
