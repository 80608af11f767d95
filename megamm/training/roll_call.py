"""Lets ranks wait as long as it takes for one that downloads or indexes, but not for one that has died."""

import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0  # seconds between two looks at the store
_NOTABLE_SECONDS = 60


class RollCall:
    """Until all ranks are ready, each shows that it is alive, and watches that the next one does."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        """`timeout` is how long a rank may give no sign of life."""
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout.total_seconds()
        self._signs, self._heard_at = 0, time.monotonic()  # of the next rank
        self._all_ready = False

    def silent_rank(self) -> int | None:
        """Gives a sign of life, and returns the next rank if it has given none in time. Call it often, in a thread."""
        if self._all_ready:
            return None
        watched = (self._rank + 1) % self._size
        self._store.add(f"alive/{self._rank}", 1)
        if (signs := self._store.add(f"alive/{watched}", 0)) > self._signs:
            self._signs, self._heard_at = signs, time.monotonic()
        return watched if time.monotonic() - self._heard_at > self._timeout else None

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
        self._all_ready = True
