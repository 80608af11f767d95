"""One side's process. It takes a step only when told to, so the others have the machine meanwhile."""

import json
import subprocess
import sys

from benchmarks.trainer_race.protocol import REPORT, Setting, Step, Task


class SideEnded(Exception):
    """It has said why on stderr: most often, its micro-batch does not fit."""


class Runner:
    def __init__(self, task: Task, setting: Setting, steps: int) -> None:
        module = f"benchmarks.trainer_race.{'hf' if setting.trainer == 'trl' else setting.trainer}_side"
        python = task.swift_python if setting.trainer == "swift" else sys.executable
        command = [python, "-m", module, json.dumps([task, setting, steps])]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def step(self) -> Step:
        assert self._process.stdin and self._process.stdout
        print(file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if REPORT in line:
                return Step(*json.loads(line.partition(REPORT)[2]))
        raise SideEnded

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate("\n")
