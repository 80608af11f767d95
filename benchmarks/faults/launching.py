"""Starts the launcher: as a user does, or forked from this process, which has done the imports."""

import functools
import multiprocessing
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import torch.multiprocessing

from megamm.launcher import __main__ as launcher

_GRACE_SECONDS = 2  # before torchrun kills the ranks that are left after a failure, in place of 30


@dataclass
class Launch:
    command: list[str]
    variables: dict[str, str]
    is_cold: bool
    scratch: Path

    def start(self) -> tuple[multiprocessing.process.BaseProcess, TextIO]:
        """Returns the launcher's process and its output."""
        reading, writing = os.pipe()
        process = multiprocessing.get_context("fork").Process(target=self._become_launcher, args=(writing,))
        process.start()
        os.close(writing)
        return process, os.fdopen(reading)

    def _become_launcher(self, output: int) -> None:
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.environ.update(self.variables, PYTHON=sys.executable)
        if self.is_cold:
            os.execvp(self.command[0], self.command)
        forked_ranks = torch.multiprocessing.ProcessContext
        forked_ranks.join = functools.partialmethod(forked_ranks.join, grace_period=_GRACE_SECONDS)  # type: ignore
        sys.argv[1:] = ["--run-path", "--start-method", "fork", *self._launchers_arguments()]
        launcher.main()

    def _launchers_arguments(self) -> list[str]:
        """Returns what the script would hand to `python -m megamm.launcher`."""
        python = self.scratch / "python"
        python.write_text('#!/bin/sh\nshift 2\nprintf "%s\\n" "$@"\n')
        python.chmod(0o755)
        return subprocess.check_output(self.command, env=os.environ | {"PYTHON": str(python)}, text=True).splitlines()
