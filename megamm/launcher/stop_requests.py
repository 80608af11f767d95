"""The signals that ask the launcher to save and stop. It passes each on to the ranks as SIGTERM."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class StopRequests:
    """A thread waits for the signals, as a handler would not run while torchrun waits for the other nodes.

    Slurm signals every process of a step. The ranks inherit SIGUSR1 and SIGUSR2 blocked, and so survive them.
    """

    def __init__(self, before_any_rank: Callable[[], None]) -> None:
        """Create it before any other thread. `before_any_rank` answers a request that finds no rank started yet."""
        self.count = 0
        self._before_any_rank = before_any_rank
        self._has_started_ranks = False
        self._starting = threading.Lock()
        self._requested = threading.Event()
        signal.signal(signal.SIGTERM, self._note)
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        threading.Thread(target=self._listen, daemon=True).start()

    @contextlib.contextmanager
    def starting_ranks(self) -> Iterator[None]:
        """Processes that start in the block get SIGTERM as usual."""
        with self._starting:
            self._has_started_ranks = True
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def comes_within(self, seconds: float) -> bool:
        return self._requested.wait(seconds)

    def _listen(self) -> None:
        while True:
            signal.sigwait(_SIGNALS)
            self._note()
            with self._starting:
                if not self._has_started_ranks:
                    self._before_any_rank()

    def _note(self, *_: object) -> None:
        self.count += 1
        self._requested.set()
