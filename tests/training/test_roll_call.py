"""Ranks wait for one that indexes for longer than the timeout, and not for one that fails or dies meanwhile."""

import functools
import os
import signal
import time
from datetime import timedelta

import torch.distributed as dist

from megamm.errors import UserError
from megamm.training.job import Job
from tests.support.launch import launch

TIMEOUT = timedelta(seconds=5)


def start(indexing, folder):
    """`indexing` is what the last rank does before the process groups start."""
    job = Job()
    with job.failing_together():
        job.meet(TIMEOUT)
        if job.rank == job.size - 1:
            indexing()
        group = job.start_process_groups(None, TIMEOUT)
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
