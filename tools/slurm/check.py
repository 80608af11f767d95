"""Runs a launcher under a real Slurm, and holds each job's weights and metrics to those of a run under plain bash.

It needs root, and `apt-get install slurmctld slurmd slurm-client munge iproute2`. All runs in namespaces of its own,
whose only network is loopback and whose processes end with it. No other Slurm on the machine is touched.
"""

import argparse
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.faults import workload
from tools.slurm.cluster import PROGRAMS, ask, job_field, running_cluster, wait_until

_COMMAND = [str(workload.LAUNCHER), *workload.flags(steps=6), "--callbacks", "tools.slurm.slow_step:SlowStep"]
_NAMESPACES = "--net --uts --pid --mount-proc --kill-child"
# It stays to reap the daemons that Slurm lets go. With 127.0.0.1 as the only address, Slurm would resolve no name.
_FIRST_PROCESS = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && "$@"; exit'


class Case:
    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.output, self._log, self._undisturbed = folder / "out", folder / "log", folder.with_name("bash") / "out"
        self.job = ""

    @property
    def log(self) -> str:
        return self._log.read_text() if self._log.exists() else ""

    @property
    def state(self) -> str:
        return job_field(self.job, "JobState")

    def run(self, *starter: str) -> None:
        with self._log.open("w") as log:
            command = ["env", f"OUTPUT={self.output}", "NPROC_PER_NODE=2", *starter, "bash", *_COMMAND]
            self.expect("the exit code", subprocess.call(command, stdout=log, stderr=subprocess.STDOUT), 0)

    def submit(self, *options: str, nodes: int = 1, seconds_after_signal: int = 1, wraps: bool = False) -> None:
        """Returns once the job is in its slow step."""
        variables = [f"OUTPUT={self.output}", f"NPROC_PER_NODE={2 // nodes}"]
        variables.append(f"SECONDS_AFTER_SIGNAL={seconds_after_signal}")
        options += ("--parsable", "--exclusive", "--time=30", f"--nodes={nodes}", f"--output={self._log}")
        script = ["--wrap", shlex.join(["bash", *_COMMAND])] if wraps else _COMMAND
        self.job = ask("env", f"--chdir={self._log.parent}", *variables, "sbatch", *options, *script)
        wait_until("step 3", lambda: "step 3 waits" in self.log or self.state not in ("PENDING", "RUNNING"))
        self.expect("the job's state", self.state, "RUNNING")

    def expect_end(self, state: str, requeues: int) -> None:
        def has_ended() -> bool:
            return not ask("squeue", "--noheader", "--jobs", self.job)

        wait_until(f"job {self.job} to end", has_ended)
        self.expect("the job's state", self.state, state)
        self.expect("the requeues", job_field(self.job, "Restarts"), str(requeues))
        self.expect("the stops in good order", self.log.count("stopped after step 3 of 6"), 1)

    def expect_undisturbed_result(self) -> None:
        self.expect("the exports", self.log.count("exported to"), 1)
        self.expect("torchrun's restarts", self.log.count("launcher: restarting"), 0)
        self.expect("the differences from plain bash", workload.differences(self.output, self._undisturbed), [])

    def expect(self, what: str, found: object, wanted: object) -> None:
        if found != wanted:
            raise SystemExit(f"{what}: {found} in place of {wanted}. See {self._log}")


def _srun(case: Case) -> None:
    """Eight tasks are one job, whose ranks have the cores of all."""
    case.run("srun", "--nodes=1", "--exclusive", "--ntasks-per-node=8", "--cpu-bind=mask_cpu:0x1,0x2")
    case.expect("the ranks", case.log.count("this rank has 2 cores"), 2)
    case.expect_undisturbed_result()


def _time_limit(case: Case) -> None:
    """On two nodes, with a step that outlasts torchrun's 30 s, the job saves on its --signal and requeues itself."""
    case.submit("--ntasks-per-node=2", nodes=2, seconds_after_signal=35)
    ask("scontrol", "update", f"JobId={case.job}", "TimeLimit=5")
    wait_until("the signal", lambda: "asked to stop" in case.log)
    ask("scontrol", "update", f"JobId={case.job}", "TimeLimit=30")
    case.expect_end("COMPLETED", requeues=1)
    case.expect_undisturbed_result()


def _hard_limit(case: Case) -> None:
    """Under --wrap, with no --signal, the job saves within KillWait and requeues itself."""
    case.submit("--open-mode=append", wraps=True)
    ask("scontrol", "update", f"JobId={case.job}", "EndTime=now+2")
    wait_until("the requeue", lambda: case.state not in ("RUNNING", "COMPLETING"))
    case.expect("the job's state", case.state, "PENDING")
    ask("scontrol", "update", f"JobId={case.job}", "TimeLimit=30")
    case.expect_end("COMPLETED", requeues=1)
    case.expect_undisturbed_result()


def _preempt(case: Case, partition: str) -> None:
    case.submit(f"--partition={partition}")
    ask("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    case.expect_end("COMPLETED", requeues=1)
    case.expect_undisturbed_result()


def _graceful_preemption(case: Case) -> None:
    """An urgent job takes the node. This one saves within its GraceTime, and requeues itself."""
    _preempt(case, "graceful")


def _abrupt_preemption(case: Case) -> None:
    """The same without a GraceTime. The job saves within KillWait, and Slurm requeues it."""
    _preempt(case, "abrupt")


def _scancel(case: Case) -> None:
    """A cancelled job saves, and stays cancelled."""
    case.submit()
    ask("scancel", case.job)
    case.expect_end("CANCELLED", requeues=0)


_CASES: dict[str, Callable[[Case], None]] = {
    "srun": _srun,
    "time-limit": _time_limit,
    "hard-limit": _hard_limit,
    "graceful-preemption": _graceful_preemption,
    "abrupt-preemption": _abrupt_preemption,
    "scancel": _scancel,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"Default: all of {', '.join(_CASES)}.")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)  # given within the namespaces
    args = parser.parse_args()
    if unknown := set(args.cases) - _CASES.keys():
        parser.error(f"there is no case {min(unknown)}.")
    if args.folder:
        return _check(args.cases or list(_CASES), args.folder)
    if os.geteuid() or not all(map(shutil.which, PROGRAMS)):
        raise SystemExit(__doc__.split("\n\n")[1])
    again = [sys.executable, "-m", "tools.slurm.check", *args.cases, "--folder", tempfile.mkdtemp(prefix="slurm-")]
    os.execvp("unshare", ["unshare", *_NAMESPACES.split(), "bash", "-c", _FIRST_PROCESS, "bash", *again])


def _check(names: list[str], folder: Path) -> None:
    socket.sethostname("localhost")
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
        del os.environ[name]
    os.environ.update(workload.prepare(folder), PYTHON=sys.executable)
    Case(folder / "bash").run()
    with running_cluster(folder / "cluster"):
        print(ask("sinfo", "--version"), flush=True)
        for name in names:
            started = time.monotonic()
            _CASES[name](Case(folder / name))
            print(f"passed in {time.monotonic() - started:3.0f} s  {name}: {_CASES[name].__doc__}", flush=True)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
