"""Starts the ranks of a job as CPU processes of this machine, without importing everything once a rank."""

import contextlib
import gc
import multiprocessing.connection
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

_GRACE_SECONDS = 20  # for the other ranks to end by themselves once one has failed


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """Bound but not listening: a server that asks for it by number gets it, and the system gives it to no one else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def run_ranks(
    target: Callable[[], None], ranks: int, logs: Path, context: Any, timeout: float | None = None
) -> list[int | None]:
    """The exit codes; None for a rank that had to be killed. Rank r's output goes to `logs`/rank<r>.log."""
    with reserved_port() as port:
        processes = [context.Process(target=_rank, args=(target, rank, ranks, port, logs)) for rank in range(ranks)]
        return _run_to_end(processes, timeout)


def _run_to_end(processes: list[Any], timeout: float | None) -> list[int | None]:
    deadline = time.monotonic() + (timeout or float("inf"))
    try:
        gc.freeze()  # or each rank's first collection would copy every page that it shares with this process
        for process in processes:
            process.start()
        gc.unfreeze()
        while (running := [p.sentinel for p in processes if p.is_alive()]) and time.monotonic() < deadline:
            multiprocessing.connection.wait(running, timeout=1)
            if any(process.exitcode for process in processes):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()


def _rank(target: Callable[[], None], rank: int, ranks: int, port: int, logs: Path) -> None:
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(ranks),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    torch.set_num_threads(1)
    with (logs / f"rank{rank}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    target()
