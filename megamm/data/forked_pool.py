"""A pool of forked processes that neither outlive their parent nor leave it waiting when one of them dies."""

import multiprocessing
import multiprocessing.connection
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from megamm.errors import UserError


class ForkedPool(ProcessPoolExecutor):
    def __init__(self, count: int, start: Callable[[], None] | None = None) -> None:
        """Forks at once, so `start`, which each process runs first, need not be picklable."""
        try:
            super().__init__(count, multiprocessing.get_context("fork"), _start, (os.getpid(), start))
            first = self.submit(int)
        except (OSError, NotImplementedError) as error:
            raise UserError(
                f"the data workers cannot start ({error}). They need a little room in /dev/shm, and memory to fork. "
                "Make room, or use --num-workers 0."
            ) from None
        self._forked = list(self._processes.values())
        for process in self._forked:  # They may ignore SIGTERM, on which the pool would wait once one has died.
            vars(process)["terminate"] = process.kill
        # A process that dies halfway through a result leaves the pool reading the rest, until the pipe has no writer.
        results: Any = self._result_queue
        results._writer.close()
        threading.Thread(target=self._kill_all_once_one_ends, daemon=True).start()
        first.result()

    def kill(self) -> None:
        for process in self._forked:
            process.kill()

    def _kill_all_once_one_ends(self) -> None:
        multiprocessing.connection.wait([process.sentinel for process in self._forked])
        self.kill()


def end_with_parent(parent: int) -> None:
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _start(parent: int, start: Callable[[], None] | None) -> None:
    end_with_parent(parent)
    if start is not None:
        start()


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)
