"""Runs a function in a process of its own, and hands over what it sends as that arrives.

So a job has the whole GPU, its crash ends nothing else, and it can be stopped at any moment.
"""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

type Send = Callable[[Any], None]
_POLL_SECONDS = 0.2
_DONE = None  # the last message of a job that succeeded


class JobFailed(Exception):
    def __init__(self, function: str, output: str) -> None:
        super().__init__("\n".join([f"{function} failed. Its last output:", *output.splitlines()[-12:]]))
        self.out_of_memory = "out of memory" in output


class Jobs:
    def __init__(self, log: Path, preload: Sequence[str] = (), setup: str | None = None) -> None:
        """Jobs fork from a process that has imported `preload`. Each first calls the function that `setup` names."""
        self._log, self._setup = log, setup
        self._output_start = 0
        self._context: Any = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(list(preload))

    def stop_forking(self) -> None:
        """From now on a job imports everything itself. A fork cannot use CUDA if an import has started it."""
        self._context = multiprocessing.get_context("spawn")

    def run(self, function: str, *args: Any, on_message: Send | None = None, gpu: bool = True) -> list[Any]:
        """Calls "module:name" with a `Send` and the args, and returns all that it sent. Its output goes to the log.

        Without `gpu` the job sees none, and needs no setup.
        """
        with self._log.open("a") as log:
            print(f"\n===== {function}", file=log)
            self._output_start = log.tell()
        reader, writer = self._context.Pipe(duplex=False)
        process = self._context.Process(target=_job, args=(writer, self._log, gpu, self._setup, function, args))
        messages: list[Any] = []
        try:
            process.start()
            # The job's own children hold its pipes too, so no pipe's end shows that it has died.
            while process.is_alive() or reader.poll():
                if not reader.poll(_POLL_SECONDS):
                    continue
                if (message := reader.recv()) is _DONE:
                    return messages
                messages.append(message)
                if on_message:
                    on_message(message)
        finally:
            if process.pid:
                process.kill()
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.join()
        raise JobFailed(function, f"{self.output()}exit status {process.exitcode}")

    def output(self) -> str:
        """What the latest job has printed so far."""
        return self._log.read_bytes()[self._output_start :].decode(errors="replace")


def _job(pipe: Any, log: Path, gpu: bool, setup: str | None, function: str, args: tuple) -> None:
    os.setsid()  # Its data workers, compilers and ranks join its process group, and are killed with it.
    threading.Thread(target=_end_with_caller, daemon=True).start()
    multiprocessing.set_start_method("fork", force=True)  # as in a user's script, for torch's DataLoader
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115  (or a killed job's last lines would be lost)
    if not gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif setup:
        pkgutil.resolve_name(setup)()
    pkgutil.resolve_name(function)(pipe.send, *args)
    pipe.send(_DONE)


def _end_with_caller() -> None:
    caller = multiprocessing.parent_process()
    assert caller
    caller.join()
    os.killpg(0, signal.SIGKILL)
