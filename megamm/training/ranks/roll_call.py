"""Lets ranks wait as long as it takes for one that downloads, indexes or exports, but not for one that has stopped."""

import socket
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

SIGN_SECONDS = 1.0  # between two signs of life
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0  # seconds between two looks at the store
_NOTABLE_SECONDS = 60
_ANSWER_SECONDS = 4 * SIGN_SECONDS


class Silence:
    """How long a count has stood still. It goes by looks, not by the clock, as a whole job may be suspended."""

    def __init__(self, timeout: timedelta) -> None:
        self._most_looks = timeout.total_seconds() / SIGN_SECONDS
        self._count = self._looks = 0

    def is_too_long(self, count: int) -> bool:
        """Says whether `count` has stood still for the timeout. Call it every `SIGN_SECONDS`."""
        self._looks = self._looks + 1 if count == self._count else 0
        self._count = count
        return self._looks > self._most_looks


class RollCall:
    """Each rank shows that it is alive, and watches that the next one does."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        """`timeout` is how long a rank may give no sign of life."""
        self._store, self._rank, self._size = store, rank, size
        self._silence = Silence(timeout)  # of the next rank
        store.set(f"host/{rank}", socket.gethostname())

    def node_of(self, rank: int) -> str:
        """Names that rank's host, if the rank has come far enough to tell."""
        key = f"host/{rank}"
        return self._store.get(key).decode() if self._store.check([key]) else "its node"

    def silent_rank(self) -> int | None:
        """Gives a sign of life, and returns the next rank if it has given none in time. Call it in a thread."""
        watched = (self._rank + 1) % self._size
        self._store.add(f"alive/{self._rank}", 1)
        return watched if self._silence.is_too_long(self._signs_of(watched)) else None

    def absent_ranks(self) -> list[int]:
        """Returns the ranks that give no sign of life in the next few seconds."""
        before = {rank: self._signs_of(rank) for rank in range(self._size) if rank != self._rank}
        time.sleep(_ANSWER_SECONDS)
        return [rank for rank, signs in before.items() if self._signs_of(rank) == signs]

    def suspect_self(self, text: str) -> None:
        self._store.set(f"stuck/{self._rank}", text)

    def suspicion(self) -> str | None:
        """Returns what the first rank that may be stuck has said of itself."""
        keys = (f"stuck/{rank}" for rank in range(self._size))
        return next(filter(None, (self._store.get(key).decode() for key in keys if self._store.check([key]))), None)

    def wait_for_all(self, say: Callable[[str], None]) -> None:
        """Returns once every rank has called it."""
        ready, pause = self._store.add("ready", 1), _FIRST_PAUSE
        notable_at: float | None = time.monotonic() + _NOTABLE_SECONDS
        while ready < self._size:
            if notable_at is not None and time.monotonic() > notable_at:
                say(f"notice: waiting for {self._size - ready} rank(s) that still fetch the model or index the data.")
                notable_at = None
            time.sleep(pause)
            ready, pause = self._store.add("ready", 0), min(1.2 * pause, _LONGEST_PAUSE)

    def _signs_of(self, rank: int) -> int:
        return self._store.add(f"alive/{rank}", 0)
