"""What the ranks tell their node's launcher. An exit code cannot say whether another attempt is of any use."""

import contextlib
import errno
import json
import os
import re
import tempfile
from enum import StrEnum, auto
from pathlib import Path
from typing import NamedTuple

from megamm.errors import STAGE_KILLED, UNREACHABLE, WORKER_KILLED

_PIPE_VARIABLE = "MEGAMM_LAUNCHER_PIPE"
_MOST_BYTES = 512  # that every system writes to a pipe in one piece

# Errors cross processes and libraries as text, so their classes do not reach the place where the job ends.
_OUTAGES = (
    *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.ECONNRESET, errno.ETIMEDOUT)),
    "Connection closed by peer",  # gloo
    "Timed out waiting",  # gloo
    UNREACHABLE,
    WORKER_KILLED,
    STAGE_KILLED,
)
_OUTAGE = re.compile("|".join(map(re.escape, _OUTAGES)))


class Event(StrEnum):
    STARTING = auto()  # There is nothing to save yet.
    TRAINING = auto()
    SAVED = auto()
    STOPPED = auto()  # in good order, with work left
    FINISHED = auto()
    REFUSAL = auto()  # bad input, which another attempt would meet again
    OUTAGE = auto()  # a lost rank, a full disk or the like, which may pass
    CRASH = auto()  # any other error


class Report(NamedTuple):
    event: Event
    text: str = ""


def kind_of_failure(message: str, otherwise: Event) -> Event:
    return Event.OUTAGE if _OUTAGE.search(message) else otherwise


def has_launcher() -> bool:
    return _PIPE_VARIABLE in os.environ


def report(event: Event, text: str = "") -> None:
    """Tells the launcher, if this rank has one. It never waits."""
    if not has_launcher():
        return
    line = f"{event} {json.dumps(text)}"[: _MOST_BYTES - 1] + "\n"
    with contextlib.suppress(OSError):  # The launcher is gone.
        pipe = os.open(os.environ[_PIPE_VARIABLE], os.O_WRONLY | os.O_NONBLOCK)
        with os.fdopen(pipe, "wb") as file:
            file.write(line.encode())


class Inbox:
    """The launcher's end of the pipe. Unlike a file, it works while the disk is full."""

    def __init__(self) -> None:
        self._path = Path(tempfile.mkdtemp(prefix="megamm-launcher-"), "reports")
        os.mkfifo(self._path)
        self._pipe = os.fdopen(os.open(self._path, os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0)
        os.environ[_PIPE_VARIABLE] = str(self._path)

    def take(self) -> list[Report]:
        """Returns what has come since the last call. A text is only good for comparing with another."""
        lines = (self._pipe.read() or b"").decode().splitlines()
        return [Report(Event(event), text) for event, _, text in (line.partition(" ") for line in lines)]

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._path.unlink()
            self._path.parent.rmdir()
