"""Runs stages one after another. One that fails or meets its time limit does not stop the next."""

import contextlib
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from benchmarks.gpu.jobs import JobFailed
from benchmarks.gpu.report import Report


class Stage(NamedTuple):
    run: Callable[[Any], None]
    minutes: float  # its limit
    about: str


class StageFailed(Exception):
    """Its message says what was found wrong."""


class OutOfTime(BaseException):
    """No `Exception`, so that a stage that goes on after a failure does not go on after this."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises `OutOfTime` in the main thread, which kills the job that it is waiting for."""

    def interrupt(*_: object) -> None:
        raise OutOfTime

    earlier = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def run_stages(stages: Mapping[str, Stage], bench: Any, report: Report, deadline: float) -> bool:
    """Calls each stage with `bench`, until `time.monotonic()` reaches the deadline. Returns whether all passed."""
    outcomes = {}
    for name, stage in stages.items():
        report.stage, start = name, time.monotonic()
        report.say(f"\n{name}: {stage.about}")
        limit = min(60 * stage.minutes, deadline - start)
        outcomes[name] = _outcome(stage, bench, report, limit) if limit > 0 else "not run: no time was left"
        seconds = time.monotonic() - start
        report.record("outcome", outcome=outcomes[name], seconds=seconds)
        report.say(f"{name}: {outcomes[name]} ({seconds:.0f} s)")
    report.say(f"\nOn {report.card}, written to {report.folder}:")
    for line in [*report.headlines, *(f"{name}: {outcome}" for name, outcome in outcomes.items())]:
        report.say(f"  {line}")
    return set(outcomes.values()) == {"passed"}


def _outcome(stage: Stage, bench: Any, report: Report, seconds: float) -> str:
    try:
        with time_limit(seconds):
            stage.run(bench)
    except OutOfTime:
        return "stopped at its time limit"
    except (StageFailed, JobFailed) as error:
        report.say(f"error: {error}")
        return "failed"
    except Exception:
        report.say(traceback.format_exc())
        return "failed"
    return "passed"
