"""How the benchmark talks to a side's process: a newline in starts a step, and a JSON line out reports it."""

import json
import resource
import sys
import time
from typing import NamedTuple

REPORT = "step report: "


class Setting(NamedTuple):
    side: str
    micro_batch: int  # samples
    batching: str = ""
    adapter: str = ""  # the folder of the PEFT adapter that trains, if one does

    def __str__(self) -> str:
        name = "HF Trainer" if self.side == "hf" else self.side
        return f"{name}, micro-batch {self.micro_batch} {self.batching}".strip()


class Step(NamedTuple):
    tokens: int
    seconds: float
    loss: float
    peak_bytes: int

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


class Side:
    def __init__(self) -> None:
        self.model, self.data, self.steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
        self.setting = Setting(*json.loads(sys.argv[4]))
        self._wait()

    def report(self, tokens: int, loss: float) -> None:
        """The time runs from one report to the next, so it holds all that a step costs, data loading included."""
        import torch

        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(REPORT + json.dumps(Step(tokens, time.perf_counter() - self._start, loss, peak)), flush=True)
        self._wait()

    def _wait(self) -> None:
        if not sys.stdin.readline():
            sys.exit(1)
        self._start = time.perf_counter()
