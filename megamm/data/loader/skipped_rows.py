"""Applies --on-bad-sample and --on-long-sample: stops the run, or counts and lists what is left out.

Every rank is told the same findings in the same order, so all decide alike.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from megamm.data.findings import MOST_NOTICES, Finding
from megamm.parallel.agreement import AgreedError

_GRACE = 20  # rows an epoch that may be skipped whatever their share, so that a small set is not held to it
_EMPTY_STEPS = 10  # in a row
_MOST_REMEMBERED = 2**20  # rows that are known to be listed. Beyond that, a later epoch lists them again.


@dataclass(frozen=True)
class Policy:
    skip_bad: bool = False
    skip_long: bool = False
    max_skipped: float = 0.1  # a share of the rows read
    # Both do nothing but on one rank.
    say: Callable[[str], None] = lambda text: None
    list_rows: Callable[[str, Sequence[Finding]], None] = lambda dataset, findings: None
    noticed: set[str] = field(default_factory=set)  # A run's sets share a policy, and so say each notice once.
    can_truncate: bool = True  # whether the command offers that, for the remedy in a refusal


class Counts(NamedTuple):
    read: int = 0
    skipped: int = 0
    truncated: int = 0


class SkippedRows:
    def __init__(self, name: str, rows: int | None, policy: Policy) -> None:
        """`rows` is None for a set whose rows are not counted."""
        self._name, self._rows, self._policy = name, rows, policy
        self.counts = Counts()
        self._empty_steps = 0
        self._listed: set[int] = set()
        self._said: set[str] = set()

    def refuse(self, findings: Sequence[Finding]) -> None:
        for finding in findings:
            if finding.kind == "long" and not self._policy.skip_long:
                choices = "skip, truncate or, for a document, split" if self._policy.can_truncate else "skip"
                raise AgreedError(f"{finding} To go on without it, pass --on-long-sample {choices}.")
            if finding.kind not in ("long", "empty") and not self._policy.skip_bad:
                raise AgreedError(f"{finding} To go on without it, pass --on-bad-sample skip.")

    def notice(self, finding: Finding) -> None:
        noticed = self._policy.noticed
        if finding.cause in noticed:
            return
        if len(noticed) < MOST_NOTICES:
            noticed.add(finding.cause)
            self._say(f"notice: {finding.cause} (first at {finding.where})")
        else:
            self._say_once("notice", f"notice: further notices about rows are not shown (first at {finding.where})")

    def add_step(self, read: int, findings: Sequence[Finding], is_empty: bool, epoch: int = 0) -> None:
        """Rows count when their window is begun; those that fail to decode, in their own step."""
        skipped = [finding for finding in findings if finding.kind != "truncated"]
        before, truncated = self.counts, len(findings) - len(skipped)
        counts = Counts(before.read + read, before.skipped + len(skipped), before.truncated + truncated)
        if len(self._listed) > _MOST_REMEMBERED:
            self._listed.clear()
        if new := list({finding.row: finding for finding in findings if finding.row not in self._listed}.values()):
            self._listed.update(finding.row for finding in new)
            self._policy.list_rows(self._name, new)
        for finding in new:
            verb = "truncating" if finding.kind == "truncated" else "skipping"
            self._say_once(finding.kind, f"{verb} {finding} Further such rows are only listed.")

        epochs = -(-counts.read // self._rows) if self._rows else epoch + 1
        if skipped and counts.skipped > max(_GRACE * epochs, self._policy.max_skipped * counts.read):
            raise AgreedError(
                f"{counts.skipped:,} of the {counts.read:,} {self._name} rows read so far were skipped, more than "
                f"--max-skipped-fraction {self._policy.max_skipped}. Mend the data or raise it. The last: {skipped[-1]}"
            )
        self._empty_steps = self._empty_steps + 1 if is_empty else 0
        if self._empty_steps >= _EMPTY_STEPS and skipped and self._policy.max_skipped < 1:
            raise AgreedError(f"every sample of {_EMPTY_STEPS} steps in a row was skipped. The last: {skipped[-1]}")
        self.counts = counts

    def _say_once(self, key: str, text: str) -> None:
        if key not in self._said:
            self._said.add(key)
            self._say(text)

    def _say(self, text: str) -> None:
        encoding = sys.stdout.encoding or "ascii"  # A row's text must not be what ends the run.
        self._policy.say(text.encode(encoding, "backslashreplace").decode(encoding))
