"""The processes that tokenise and decode, so that the training thread does neither."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import torch

from megamm.data.collate import Collator
from megamm.data.parcel import Parcel
from megamm.kernels.host_memory import reuse_freed_pages

_collator: Collator  # in a worker


class Workers:
    """Runs functions of a `Collator`. With no workers it runs them in this process."""

    def __init__(self, collator: Collator, count: int) -> None:
        """Forks at once. Call it before the model loads and before CUDA or a process group starts."""
        self.collator, self.count = collator, count
        self._pool = None
        self._processes: set[Any] = set()
        if count:
            before = set(multiprocessing.active_children())
            context = multiprocessing.get_context("fork")  # datasets and processors need not be picklable
            self._pool = ProcessPoolExecutor(count, context, _start_worker, (collator, os.getpid()))
            self._pool.submit(int).result()
            self._processes = set(multiprocessing.active_children()) - before
            for process in self._processes:  # They ignore SIGTERM, on which the pool would wait once one has died.
                vars(process)["terminate"] = process.kill

    def submit(self, job: Callable[..., Any], *args: Any) -> Future:
        return self._pool.submit(_call, job, *args) if self._pool else run_now(job, self.collator, *args)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)

    def kill(self) -> None:
        for process in self._processes:
            process.kill()


def run_now(job: Callable[..., Any], *args: Any) -> Future:
    future: Future = Future()
    try:
        future.set_result(job(*args))
    except Exception as error:
        future.set_exception(error)
    return future


def _start_worker(collator: Collator, parent: int) -> None:
    global _collator
    _collator = collator
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    reuse_freed_pages(2**28)  # for an image's large temporaries
    # A signal to the whole job is the trainer's to handle: it may want to finish its step and save.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def _call(job: Callable[..., Any], *args: Any) -> Any:
    return Parcel(job(_collator, *args))
