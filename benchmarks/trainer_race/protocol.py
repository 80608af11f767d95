"""How the benchmark talks to a side's process: a newline in starts a step, and a JSON line out reports it."""

import json
import resource
import sys
import time
from typing import Any, NamedTuple

REPORT = "step report: "
TRAINERS = {
    "hf": "HF Trainer",
    "trl": "TRL SFTTrainer",
    "dpo": "TRL DPOTrainer",
    "swift": "ms-swift",
    "megamm": "megamm",
}
DEFAULTS = "defaults"  # as a setting's only option: all that bears on speed is left as the trainer has it


class Setting(NamedTuple):
    """What a sweep varies."""

    trainer: str
    micro_batch: int  # samples, or packs on a GPU
    options: str = ""  # of: length-grouped, padding-free, liger, tower-recomputed, compiled, tuned

    def __str__(self) -> str:
        return f"{TRAINERS[self.trainer]}, micro-batch {self.micro_batch} {self.options}".strip()


class Task(NamedTuple):
    """What every side trains."""

    model: str
    data: str
    global_batch: int  # samples, or packs on a GPU
    processor: dict[str, Any]
    freezes_tower: bool
    adapter: str  # the folder of the PEFT adapter that trains, if one does
    bf16: bool
    workers: int
    pairs: bool = False  # The data is preference pairs, and the loss DPO's.
    swift_python: str = ""  # the interpreter of ms-swift's environment


class Step(NamedTuple):
    tokens: int
    seconds: float
    loss: float
    peak_bytes: int
    flops_a_second: float = 0  # useful ones, as megamm counts them
    cpu_seconds: float = 0  # of all the side's threads

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


class Side:
    def __init__(self) -> None:
        task, setting, self.steps = json.loads(sys.argv[1])
        self.task, self.setting = Task(*task), Setting(*setting)
        self._wait()

    def report(self, tokens: int, loss: float, flops_a_second: float = 0) -> None:
        """The time runs from one report to the next, so it holds all that a step costs, data loading included."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        seconds, cpu_seconds = time.perf_counter() - self._start, time.process_time() - self._cpu_start
        step = Step(tokens, seconds, loss, peak, flops_a_second, cpu_seconds)
        print(REPORT + json.dumps(step), flush=True)
        self._wait()

    def _wait(self) -> None:
        if not sys.stdin.readline():
            sys.exit()
        self._start, self._cpu_start = time.perf_counter(), time.process_time()
