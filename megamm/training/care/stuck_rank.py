"""Has a rank say so when it hangs. Its signs of life go on, from their own thread, and its peers only see a timeout."""

import socket
import sys
import threading
import traceback

import torch

from megamm.compat import work_clock
from megamm.training.ranks.job import Job
from megamm.training.ranks.roll_call import SIGN_SECONDS

from megatron.training.callbacks import Callback, CallbackContext

_FRAMES_SHOWN = 6


class StuckRank(Callback):
    """A rank may be stuck if for half the timeout it has neither begun a step, nor waited for a peer or its device."""

    def __init__(self, job: Job, timeout_minutes: float) -> None:
        self._job, self._most_looks = job, max(round(timeout_minutes * 60 / 2 / SIGN_SECONDS), 1)
        self._steps, self._ended = 0, threading.Event()

    def on_train_start(self, context: CallbackContext) -> None:
        threading.Thread(target=self._watch, args=(threading.get_ident(),), daemon=True).start()

    def on_train_step_start(self, context: CallbackContext) -> None:
        self._steps += 1

    on_eval_step_start = on_train_step_start

    def on_train_end(self, context: CallbackContext) -> None:
        self._ended.set()

    def _watch(self, trainer: int) -> None:
        looks, steps = 0, self._steps  # By looks, not by the clock, as a whole job may be suspended.
        while not self._ended.wait(SIGN_SECONDS):
            calls = _calls_of(trainer)
            if steps != self._steps or self._is_waiting(calls):
                if looks >= self._most_looks:
                    self._job.suspect_self("")
                looks, steps = 0, self._steps
            elif (looks := looks + 1) == self._most_looks:
                self._speak_up(calls)

    def _is_waiting(self, calls: list[traceback.FrameSummary]) -> bool:
        device, innermost = self._job.device, calls[-1]
        if device.type == "cuda" and not torch.cuda.default_stream(device).query():
            return True
        has_failed = any(call.name == Job.failing_together.__name__ for call in calls)  # and looks for the cause
        return has_failed or "torch/distributed/" in innermost.filename or ".wait(" in (innermost.line or "")

    def _speak_up(self, calls: list[traceback.FrameSummary]) -> None:
        place = "".join(f"\n  {call.filename}:{call.lineno} in {call.name}" for call in calls[-_FRAMES_SHOWN:])
        seconds = self._most_looks * SIGN_SECONDS
        text = (
            f"rank {self._job.rank} on {socket.gethostname()} may be stuck: for {seconds:.0f} s "
            f"it has neither ended a step nor waited for another rank. It was in:{place}"
        )
        print(f"notice: {text}", file=sys.stderr, flush=True)
        self._job.suspect_self(text)


def _calls_of(thread: int) -> list[traceback.FrameSummary]:
    """Returns the thread's stack. `extract_stack` would ask the file system about each file, on all ranks at once."""
    frames = traceback.walk_stack(sys._current_frames()[thread])
    calls = [
        traceback.FrameSummary(x.f_code.co_filename, line, x.f_code.co_name, lookup_line=False) for x, line in frames
    ]
    return [call for call in reversed(calls) if call.filename != work_clock.__file__]
