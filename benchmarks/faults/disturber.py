"""Runs the launcher, reads its output, and brings each fault about when its moment is announced."""

import contextlib
import errno
import os
import signal
import time
from collections import deque
from pathlib import Path

import psutil

from benchmarks.faults.launching import Launch
from benchmarks.faults.plan import RANKS, Fault

_RESTART = "launcher: restarting"


class Disturber:
    def __init__(self, launch: Launch, faults: list[Fault], log: Path) -> None:
        self._launch, self._log = launch, log
        self._output = Path(launch.variables["OUTPUT"])
        self._ballast = self._output.with_name("ballast")
        self.pending = deque(faults)
        self.restarts = self.requeues = self.amid_files = 0
        self._active: Fault | None = None  # until the attempt that it hit has ended
        self._failures_left = 0  # while the disk is full
        self._processes: set[psutil.Process] = set()  # all that the launchers have started

    def run(self) -> None:
        """Starts the launcher again only after a SIGTERM, as a scheduler would."""
        try:
            while True:
                if code := self._run_launcher():
                    raise SystemExit(f"the launcher has ended with {code}. See {self._log}")
                if self._active is None or self._active.kind != "SIGTERM":
                    break
                self._active, self.requeues = None, self.requeues + 1
            if orphans := self._alive_after(seconds=5):
                raise SystemExit(f"these processes have outlived the run: {orphans}")
        finally:
            for process in self._alive_after(seconds=0):
                process.kill()

    def _run_launcher(self) -> int | None:
        started, output = self._launch.start()
        self._processes.add(launcher := psutil.Process(started.pid))
        with output, self._log.open("a", buffering=1) as log:
            for line in output:
                if line.startswith("@ "):
                    _, moment, step, rank, process = line.split()
                    self._on_moment(launcher, moment, int(step), int(rank), int(process))
                elif line.strip():
                    log.write(line)
                    if _RESTART in line:
                        self._on_restart()
        started.join()
        return started.exitcode

    def _on_moment(self, launcher: psutil.Process, moment: str, step: int, rank: int, process: int) -> None:
        if moment == "step" and rank == RANKS - 1:
            self._processes.update(launcher.children(recursive=True))
        if self._failures_left:  # The run makes room itself, as it removes what failed saves have left.
            self._fill_disk()
        if self._active or not self.pending:
            return
        fault = self.pending[0]
        if (moment, rank) != (fault.moment, fault.rank) or (moment != "start-up" and step < fault.first_step):
            return
        everyone = launcher.children(recursive=True)
        self._processes.update(everyone)
        time.sleep(fault.delay)
        self._active = self.pending.popleft()
        is_amid_files = any(self._output.glob("*/*.partial*"))
        self._bring_about(fault, process, [launcher, *everyone] if fault.to_all else [launcher])
        self.amid_files += is_amid_files
        where = f"rank {rank}'s {moment}" + (f" at step {step}" if step else "")
        note = f"{fault.kind} in {where}" + (", with files half written" if is_amid_files else "")
        print(note, flush=True)
        with self._log.open("a") as log:
            log.write(f"=== {note}\n")

    def _bring_about(self, fault: Fault, rank_process: int, signalled: list[psutil.Process]) -> None:
        if fault.kind == "SIGTERM":
            for process in signalled:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()
        elif fault.kind == "full disk":
            self._failures_left = fault.attempts
            self._fill_disk()
        else:
            os.kill(rank_process, signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)

    def _on_restart(self) -> None:
        self.restarts += 1
        self._failures_left = max(self._failures_left - 1, 0)
        if not self._failures_left:
            self._ballast.unlink(missing_ok=True)
            self._active = None

    def _fill_disk(self) -> None:
        with self._ballast.open("ab", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(2**20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def _alive_after(self, seconds: float) -> list[psutil.Process]:
        alive = psutil.wait_procs(list(self._processes), timeout=seconds)[1]
        return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
