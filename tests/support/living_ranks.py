"""Processes that run one rank after another. That saves each its fork, its page faults and its first calls.

A process goes on only after a run that succeeded and that `ProcessState` could wholly undo. Any other ends it, with the
exit code that a new process would have had.
"""

import gc
import itertools
import multiprocessing
import os
import sys
import warnings
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import SimpleNamespace

from tests.support.process_state import ProcessState

_MOST_RUNS = 50  # of one process, so that no slow leak adds up


class LivingRanks:
    """A process keeps its rank from run to run, as torch's C++ expects."""

    def __init__(self, context):
        self._context = context
        self._idle = {}

    def for_one_run(self):
        """Stands in for a multiprocessing context in `run_ranks`, which makes its processes in the order of ranks."""
        ranks = itertools.count()
        return SimpleNamespace(Process=lambda target, args: _Turn(self, next(ranks), target, args))

    def take(self, rank):
        """A process, and the connection to it."""
        process, connection = self._idle.pop(rank, (None, None))
        if process is not None and process.is_alive():
            return process, connection
        connection, other_end = self._context.Pipe()
        process = self._context.Process(target=_serve, args=(other_end,), daemon=True)  # so that it ends with pytest
        process.start()
        other_end.close()
        return process, connection

    def give_back(self, rank, process, connection):
        self._idle[rank] = process, connection


class _Turn:
    """One rank of one run, with what `run_ranks` uses of a process."""

    def __init__(self, ranks, rank, target, args):
        self._ranks, self._rank = ranks, rank
        self._work = target, args
        self._process = None
        self._given_back = False

    def start(self):
        work = ForkingPickler.dumps(self._work)  # first, as it may fail
        self._process, self._connection = self._ranks.take(self._rank)
        self.sentinel = self._connection
        self._connection.send((Path.cwd(), sys.path))
        self._connection.send_bytes(work)

    @property
    def exitcode(self):
        if not self._given_back and self.sentinel is self._connection and self._connection.poll():
            try:
                self._connection.recv()
            except (EOFError, ConnectionError):  # It is ending.
                self.sentinel = self._process.sentinel
            else:
                self._given_back = True
                self._ranks.give_back(self._rank, self._process, self._connection)
        return 0 if self._given_back else self._process.exitcode

    def is_alive(self):
        return self._process is not None and self.exitcode is None

    def kill(self):
        self._process.kill()


def _serve(connection):
    multiprocessing.current_process().daemon = False  # or it could start no data workers
    state = ProcessState()
    gc.freeze()
    for run in range(1, _MOST_RUNS + 1):
        try:
            folder, sys.path[:] = connection.recv()
        except EOFError:
            return
        os.chdir(folder)
        _run_next(connection)
        if run == _MOST_RUNS:
            return
        state.restore()
        if leftovers := state.leftovers():
            print("This process is not used again:", ", ".join(leftovers))
            return
        sys.stdout.flush()
        sys.stderr.flush()
        connection.send("done")


def _run_next(connection):
    target, args = connection.recv()
    with warnings.catch_warnings():
        target(*args)
