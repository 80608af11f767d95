"""Times a rank's own work: all that it does, less what it spends in collectives and waiting for them.

Megatron's detector times whole passes, which a slow rank lengthens on its peers too. While this clock runs, torch's
process groups tell it of each call.
"""

import contextlib
import functools
import re
import threading
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

_COLLECTIVE = re.compile(r"reduce|gather|scatter|all_?to_?all|broadcast|barrier|send|recv|end_coalescing")


class WorkClock:
    """It starts as it is made. On a GPU it goes by events on the current stream, and waits for none of them."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream() if device.type == "cuda" else None
        self._marks: list[Any] = []  # Work begins at each even one, and ends at the next.
        self._is_waiting = False
        waits: list[tuple[type, str]] = [(dist.Work, "wait")]
        waits += [(dist.ProcessGroup, name) for name in dir(dist.ProcessGroup) if _COLLECTIVE.search(name)]
        if self._stream is not None:  # Overlapped collectives have streams of their own.
            waits += [(type(self._stream), "wait_event"), (type(self._stream), "wait_stream")]
        self._patches = contextlib.ExitStack()
        for owner, name in waits:
            self._patches.enter_context(mock.patch.object(owner, name, self._as_waiting(getattr(owner, name))))
        self._mark()

    def stop(self) -> None:
        self._mark()
        self._patches.close()

    def seconds(self) -> float:
        """Call it once the host has waited for the device after `stop`."""
        stretches = zip(self._marks[::2], self._marks[1::2], strict=True)
        if self._stream is None:
            return sum(end - start for start, end in stretches)
        return sum(start.elapsed_time(end) for start, end in stretches) / 1000

    def _mark(self) -> None:
        if self._stream is None:
            self._marks.append(time.perf_counter())
        else:
            self._marks.append(self._stream.record_event(torch.cuda.Event(enable_timing=True)))

    def _as_waiting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def waiting(*args: Any, **kwargs: Any) -> Any:
            # A GPU's backward pass has a thread of its own. Other threads stage batches or save, beside the step.
            in_step = threading.current_thread() is threading.main_thread() or torch._C._current_graph_task_id() >= 0
            if self._is_waiting or not in_step:
                return function(*args, **kwargs)
            self._is_waiting = True
            self._mark()
            try:
                return function(*args, **kwargs)
            finally:
                self._mark()
                self._is_waiting = False

        return waiting
