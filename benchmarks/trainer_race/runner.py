"""One side's process. It takes a step only when told to, so the others have the machine meanwhile."""

import contextlib
import json
import subprocess
import sys

from benchmarks.trainer_race.protocol import REPORT, Setting, Step, Task

Results = dict[Setting, list[Step]]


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

    def stop(self) -> None:
        """A side leaves when its input ends, and removes its files."""
        if self._process.returncode is None:
            self._process.communicate()

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def in_turn(runners: dict[Setting, Runner], steps: int) -> Results:
    rounds = [{setting: runner.step() for setting, runner in runners.items()} for _ in range(steps)]
    return {setting: [one[setting] for one in rounds] for setting in runners}


def run(task: Task, settings: list[Setting], warm_up: int, steps: int) -> Results:
    """Returns the steps after the warm-up, which the settings take in turn."""
    with contextlib.ExitStack() as stack:
        runners = {}
        for setting in settings:  # One starts at a time, or megamm would time its matmuls on a busy machine.
            runners[setting] = stack.enter_context(Runner(task, setting, warm_up + steps))
            in_turn({setting: runners[setting]}, warm_up)
        return in_turn(runners, steps)


def require_alike(results: Results, tolerance: float) -> None:
    own = next(steps for setting, steps in results.items() if setting.trainer == "megamm")
    for setting, steps in results.items():
        if [step.tokens for step in steps] != [step.tokens for step in own]:
            sys.exit(f"they did not train alike: {setting} took other tokens than megamm")
        gaps = [abs(a.loss / b.loss - 1) for a, b in zip(own, steps, strict=True)]
        if beyond := [gap for gap in gaps if not gap <= tolerance]:  # NaN too
            sys.exit(f"they did not train alike: a loss of {setting} is {max(beyond):.1e} from megamm's")
