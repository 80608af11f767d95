"""Gives a part of a job a process of its own, which takes its device memory, groups and patches with it as it ends."""

import ctypes
import os
import signal
import sys
from collections.abc import Collection
from typing import NoReturn

import torch

from megamm.data.forked_pool import end_with_parent
from megamm.errors import STAGE_KILLED, UserError

_PASSED_ON = (signal.SIGTERM, signal.SIGINT)
_OMP_PAUSE_SOFT = 1
_FIRST_ANSWER = 64  # Exit codes from here on are answers.


def ask_a_child(further_signals: Collection[int] = ()) -> int | None:
    """Forks. Returns None in the child, and in the parent what the child has passed to `answer`.

    A child that ends in any other way has ended the job, and the parent exits with its code. Meanwhile it passes
    on SIGTERM, SIGINT and the `further_signals`.
    """
    if torch.cuda.is_initialized():
        raise UserError(
            "--train-stages starts a process for each stage, and cannot once CUDA has started. Leave the GPU alone "
            "until main() is called, or take one stage a job with --train-stage."
        )
    sys.stdout.flush()
    sys.stderr.flush()
    ctypes.CDLL(None).omp_pause_resource_all(_OMP_PAUSE_SOFT)  # A child would wait for OpenMP's threads for ever.
    parent = os.getpid()
    if (child := os.fork()) == 0:
        end_with_parent(parent)
        return None
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        os.kill(child, number)

    handlers = {number: signal.signal(number, pass_on) for number in {*_PASSED_ON, *further_signals}}
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # Until it is reaped, its number is no other process's.
    for number, handler in handlers.items():
        signal.signal(number, handler)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code >= _FIRST_ANSWER:
        for late in received:  # They came too late for the child.
            signal.raise_signal(late)
        return code - _FIRST_ANSWER
    if code < 0:
        raise UserError(f"{STAGE_KILLED} {signal.Signals(-code).name}.")
    os._exit(code)  # The child has gone on through the user's script, and has run its exit handlers.


def answer(value: int = 0) -> NoReturn:
    """Ends a child."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(_FIRST_ANSWER + value)
