"""The `decisions` folder beside the checkpoints: one file for each step that was skipped, or ended in a rollback."""

import dataclasses
import json
import re
from dataclasses import dataclass
from pathlib import Path

from megamm.atomic_files import write_atomically
from megamm.errors import UserError
from megamm.storage import AnyPath

FORMAT_VERSION = 1
_NAME = re.compile(r"step_(\d{7,})\.json")


@dataclass(frozen=True)
class Decision:
    step: int
    skipped: str | None = None  # the reason
    rolled_back_to: int | None = None
    gave_up: bool = False


class Decisions:
    """Only rank 0 uses it."""

    def __init__(self, save: AnyPath, run: int) -> None:
        """`run` is a checksum of what decides the run's course. Another run's decisions are not repeated."""
        self._folder, self._run = save / "decisions", run

    def path(self, step: int) -> AnyPath:
        return self._folder / f"step_{step:07}.json"

    def store(self, decision: Decision, why: str, rows: list[str]) -> None:
        fields = {"format_version": FORMAT_VERSION, "run": self._run, **dataclasses.asdict(decision)}
        try:
            if isinstance(self._folder, Path):
                self._folder.mkdir(exist_ok=True)
            write_atomically(self.path(decision.step), json.dumps({**fields, "why": why, "rows": rows}, indent=1))
        except OSError as error:
            raise UserError(
                f"{self.path(decision.step)} cannot be written ({error.strerror}). Check that the folder has space, "
                "then run the same command again."
            ) from None

    def to_repeat(self, steps_done: int) -> tuple[list[Decision], list[str]]:
        """Returns those of the steps that are still to come, and notices. It removes any that no longer hold."""
        found = (_NAME.fullmatch(path.name) for path in self._folder.iterdir()) if self._folder.is_dir() else ()
        steps = sorted(int(match[1]) for match in found if match)
        ahead = [self._read(step) for step in steps if step > steps_done]
        if any(decision.gave_up for _, decision in ahead):  # The cause may have been a device that is now replaced.
            reason = "the run had given up there"
        elif any(run != self._run for run, _ in ahead):
            reason = "the data or the flags have changed"
        else:
            return [decision for _, decision in ahead], []
        for _, decision in ahead:
            self.path(decision.step).unlink()
        return [], [f"the steps after step {steps_done} are judged anew, as {reason}"]

    def _read(self, step: int) -> tuple[int, Decision]:
        path = self.path(step)
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields["format_version"]) > FORMAT_VERSION:
                raise UserError(f"{path} has format {version}, and this release {FORMAT_VERSION}. Upgrade megamm.")
            target = None if fields["rolled_back_to"] is None else int(fields["rolled_back_to"])
            return fields["run"], Decision(step, fields["skipped"], target, fields["gave_up"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error!r}). Delete it to have that step judged anew.") from None
