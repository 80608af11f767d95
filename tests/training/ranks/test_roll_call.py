"""Ranks wait for one that indexes or exports for longer than the timeout, and not for one that fails or stops."""

import functools
import os
import signal
import socket
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

import pretrain_vlm
from megamm.commands.check import local_ranks
from megamm.errors import UserError
from megamm.training import run as running
from megamm.training import saving
from megamm.training.ranks.job import Job
from megamm.training.setup import starting_point as starting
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
        assert "rank 2 has given no sign of life" in output and socket.gethostname() in output


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def main_delayed(module, name, rank, delay, argv, **hooks):
    """That rank calls `delay` before the module's function."""
    module = {"run": running, "saving": saving}[module]
    stock = getattr(module, name)

    def delayed(*args):
        if dist.get_rank() == rank:
            delay()
        return stock(*args)

    def shorten_timeout(parser):
        parser.set_defaults(distributed_timeout_minutes=TIMEOUT / timedelta(minutes=1))

    setattr(module, name, delayed)
    pretrain_vlm.main(argv, extra_args_provider=shorten_timeout, **hooks)


def train_delayed(folder, model, data, *delay):
    flags = "--hf-model", model, "--train-data-path", data, BASE, "--train-iters 1"
    outputs = "--save", folder / "saved", "--export-hf", folder / "export"
    return train(folder, *flags, *outputs, ranks=2, main=functools.partial(main_delayed, *delay), timeout=120)


@pytest.mark.parametrize(
    ("module", "name", "rank"),
    [("saving", "prepare_checkpoint", 1), ("run", "export_run", 1), ("run", "export_run", 0)],
    ids=["in-a-save", "in-an-export", "with-the-store"],
)
def test_a_stopped_rank_ends_the_job_and_is_named(tmp_path, tiny, data, monkeypatch, module, name, rank):
    monkeypatch.setattr(local_ranks, "_GRACE_SECONDS", 0)
    run = train_delayed(tmp_path, tiny("llava"), data, module, name, rank, stop)
    assert (run.codes[rank], run.codes[1 - rank]) == (None, 1)
    assert f"rank {rank} has given no sign of life" in run.outputs[1 - rank]
    assert "Traceback" not in run.outputs[1 - rank]


def test_an_export_may_outlast_the_timeout(tmp_path, tiny, data):
    train_delayed(tmp_path, tiny("llava"), data, "run", "export_run", 0, take_long).succeeded()
    assert (tmp_path / "export/config.json").exists()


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
