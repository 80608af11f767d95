"""A worker's death never hangs its rank, a rank's death leaves no worker, and /dev/shm may be small."""

import errno
import functools
import multiprocessing.synchronize
import os
import select
import signal
import struct
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from megamm.data.loader.workers import Workers
from megamm.data.sources import paths
from megamm.errors import UserError
from tests.support.launch import launch

NO_DATA = SimpleNamespace(datasets={})


def die_halfway_through_the_result(setup):
    def send_half(connection, content):
        os.write(connection.fileno(), struct.pack("!i", len(content)) + bytes(content[: len(content) // 2]))
        os.kill(os.getpid(), signal.SIGKILL)

    Connection._send_bytes = send_half


def lose_a_worker(folder):
    workers = Workers(NO_DATA, 2)
    for _ in range(2):  # the task that dies, and one that comes later
        with pytest.raises(UserError, match="data worker was killed"):
            workers.submit(die_halfway_through_the_result).result()
    workers.close()


def test_a_worker_that_is_killed_while_it_writes_fails_the_tasks(tmp_path):
    launch(lose_a_worker, tmp_path, timeout=60).succeeded()


def die_while_indexing(pipe, folder):
    held = pipe.open("wb")  # by this process and all that it forks
    paths.open_rows = lambda *args: time.sleep(120)
    with held, paths._indexing_ahead([None] * 3, folder, paths.ReadOptions(workers=2)):
        os.write(held.fileno(), b"%d" % len(multiprocessing.active_children()))
        os.kill(os.getpid(), signal.SIGKILL)


def test_indexers_end_with_a_rank_that_is_killed(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        run = launch(functools.partial(die_while_indexing, pipe), tmp_path, timeout=30)
        assert run.codes == [-signal.SIGKILL] and reader.read(1) == b"2", run.outputs
        assert select.select([reader], [], [], 30)[0] and reader.read(1) == b""


def pixels(setup):
    return torch.arange(2**20)


def receive_pixels(folder):
    workers = Workers(NO_DATA, 1)
    arrived = workers.submit(pixels).result()
    workers.close()
    assert arrived.equal(pixels(None))
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= arrived.data_ptr() < stop:
            print(line)


@pytest.mark.skipif(sys.platform != "linux", reason="/dev/shm is Linux's")
def test_a_large_result_takes_no_room_in_dev_shm(tmp_path):
    (mapping,) = launch(receive_pixels, tmp_path).succeeded().outputs
    assert "memfd:megamm-result" in mapping


def test_a_full_dev_shm_is_named(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(multiprocessing.synchronize.SemLock, "__init__", refuse)
    with pytest.raises(UserError, match=r"No space left.*/dev/shm.*--num-workers 0"):
        Workers(NO_DATA, 1)
