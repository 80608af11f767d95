"""The processes that tokenise and decode, so that the training thread does neither."""

import functools
import gc
import itertools
import os
import signal
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch

from megamm.data.forked_pool import ForkedPool
from megamm.data.loader.shared_memory import SharedResult
from megamm.data.setup import DataSetup
from megamm.data.streaming.shard_list import StreamedSet
from megamm.errors import WORKER_KILLED, UserError
from megamm.kernels.host_memory import reuse_freed_pages

WORKER_DIED = f"{WORKER_KILLED}, most often for want of memory. Lower --num-workers or --max-pixels."

_setup: DataSetup  # in a worker


class Workers:
    """Runs jobs, which are functions of a `DataSetup`. With no workers they run in this process."""

    def __init__(self, setup: DataSetup, count: int) -> None:
        """Forks at once. Call it before the model loads and before CUDA or a process group starts."""
        self.setup, self.count = setup, count
        start = functools.partial(_start_worker, setup)
        self._pool = ForkedPool(count, start) if count else None
        is_streamed = any(isinstance(dataset, StreamedSet) for dataset in setup.datasets.values())
        self._downloaders = ForkedPool(count, start) if count and is_streamed else None

    def submit(self, job: Callable[..., Any], *args: Any) -> Future:
        """Starts `job(setup, *args)`. Once a worker has died it gives a `UserError`, on which the ranks can agree."""
        return self._submit(self._pool, job, *args)

    def submit_download(self, job: Callable[..., Any], *args: Any) -> Future:
        """Does the same in processes of their own, so that no batch waits behind the network."""
        return self._submit(self._downloaders, job, *args)

    def results(self, tasks: Iterator[Future], ahead_a_worker: int = 2) -> Iterator[Any]:
        """Yields them in order. `tasks` starts each as it is asked for it, which is just ahead of its turn."""
        ahead = deque(itertools.islice(tasks, max(1, ahead_a_worker * self.count)))
        while ahead:
            yield ahead.popleft().result()
            ahead.extend(itertools.islice(tasks, 1))

    def _submit(self, pool: ForkedPool | None, job: Callable[..., Any], *args: Any) -> Future:
        if pool is None:
            return run_now(job, self.setup, *args)
        future: Future = Future()
        try:
            pool.submit(_call, job, *args).add_done_callback(functools.partial(_pass_on, future))
        except BrokenProcessPool:
            future.set_exception(UserError(WORKER_DIED))
        return future

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        if self._downloaders is not None:  # Nobody needs what they are fetching.
            self._downloaders.kill()

    def kill(self) -> None:
        for pool in filter(None, (self._pool, self._downloaders)):
            pool.kill()


def run_now(job: Callable[..., Any], *args: Any) -> Future:
    future: Future = Future()
    try:
        future.set_result(job(*args))
    except Exception as error:
        future.set_exception(error)
    return future


def _pass_on(future: Future, done: Future) -> None:
    if done.cancelled():
        future.cancel()
    elif (error := done.exception()) is None:
        future.set_result(done.result())
    else:
        future.set_exception(UserError(WORKER_DIED) if isinstance(error, BrokenProcessPool) else error)


def _start_worker(setup: DataSetup) -> None:
    global _setup
    _setup = setup
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    gc.freeze()  # A full collection would visit, and so copy, every page of objects that came with the fork.
    gc.set_threshold(50_000)  # Parsing and tokenising make many objects, and hardly any cycles.
    reuse_freed_pages(2**28)  # for an image's large temporaries
    # A signal to the whole job is the trainer's to handle: it may want to finish its step and save.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _call(job: Callable[..., Any], *args: Any) -> Any:
    return SharedResult(job(_setup, *args))
