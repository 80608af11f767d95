"""Ranks wait for one that indexes for longer than the timeout, and not for one that fails or dies meanwhile."""

import functools
import os
import signal
import time
from datetime import timedelta

import torch.distributed as dist

import pretrain_vlm
from megamm.errors import UserError
from megamm.training import start as starting
from megamm.training.job import Job
from tests.support.launch import launch, train
from tests.support.parity import BASE

TIMEOUT = timedelta(seconds=5)


def start(indexing, folder):
    """`indexing` is what the last rank does before the process groups start."""
    job = Job()
    with job.failing_together():
        job.meet(TIMEOUT)
        if job.rank == job.size - 1:
            indexing()
        group = job.start_process_groups(TIMEOUT)
        dist.barrier(group)
        job.finish(group)


def take_long():
    time.sleep(2 * TIMEOUT.total_seconds())


def fail():
    raise UserError("the shard is cut short.")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_slow_indexer_is_waited_for(tmp_path):
    launch(functools.partial(start, take_long), tmp_path, ranks=2).succeeded()


def test_a_failure_ends_the_ranks_that_wait(tmp_path):
    launch(functools.partial(start, fail), tmp_path, ranks=2).refused("the shard is cut short.")


def test_a_dead_rank_ends_the_ranks_that_wait_and_is_named(tmp_path):
    run = launch(functools.partial(start, die), tmp_path, ranks=3)
    assert run.codes == [1, 1, -signal.SIGKILL]
    for output in run.outputs[:2]:
        assert "rank 2 has given no sign of life" in output


def main_noting_fetches(*args, **hooks):
    def fetch(name, stock=starting.fetch_weights):
        print(f"fetches {name} {'after' if dist.is_initialized() else 'before'} the groups start", flush=True)
        return stock(name)

    starting.fetch_weights = fetch
    pretrain_vlm.main(*args, **hooks)


def test_a_students_and_a_teachers_weights_are_fetched_while_ranks_still_wait_patiently(tmp_path, tiny, data):
    student, teacher = tiny("llava"), tiny("llava", num_hidden_layers=2)
    flags = "--hf-model", student, "--teacher-model", teacher, "--train-data-path", data, BASE, "--train-iters 1"
    (output,) = train(tmp_path, *flags, main=main_noting_fetches).succeeded().outputs
    for model in (student, teacher):
        assert f"fetches {model} before the groups start" in output
