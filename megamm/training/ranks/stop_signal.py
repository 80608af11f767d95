"""`--exit-signal-handler` before the first step. Megatron answers the signal only after a step."""

import os
import signal
from collections.abc import Collection


class StoppedInStartUp(BaseException):
    """Like `KeyboardInterrupt`, it passes through code that catches errors."""


class StopSignal:
    def __init__(self) -> None:
        self.numbers: Collection[int] = ()
        self.has_come = False
        self._interrupted_process: int | None = None  # The workers that it forks inherit the handler.

    def listen(self, numbers: Collection[int]) -> None:
        self.numbers = numbers
        for number in numbers:
            signal.signal(number, self._handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)  # The launcher's ranks inherit some blocked.

    def interrupt_from_now_on(self) -> None:
        """Has the signal raise `StoppedInStartUp` in this process, at once if it has come already."""
        self._interrupted_process = os.getpid()
        if self.has_come:
            self._handle()

    def interrupt_no_longer(self) -> None:
        self._interrupted_process = None

    def _handle(self, *_: object) -> None:
        self.has_come = True
        if self._interrupted_process == os.getpid():
            self.interrupt_no_longer()
            raise StoppedInStartUp
