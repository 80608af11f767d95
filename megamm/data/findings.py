"""What a worker reports about a row. Workers only report; loader/skipped_rows.py decides what follows."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from megamm.data.segments import Length, segment_of

Kind = Literal["bad", "long", "truncated", "notice", "changed", "empty"]
MOST_NOTICES = 100  # that are shown. Rows may each have fields of their own.


class Finding(NamedTuple):
    row: int
    kind: Kind  # "changed": it is no longer as long as it was measured. "empty": it is skipped with no flag.
    where: str
    cause: str

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}"


def without_repeats(findings: Iterable[Finding]) -> list[Finding]:
    """Keeps only the first row of each notice, which most rows of a file tend to share."""
    kept, causes = [], set()
    for finding in findings:
        if finding.kind != "notice" or finding.cause not in causes:
            kept.append(finding)
        if finding.kind == "notice":
            causes.add(finding.cause)
    return kept


class Measure(NamedTuple):
    """What packing and balancing need to know of a row. Its length is 0 if it cannot be used."""

    length: int = 0
    cost: float = 0
    kinds: int = 0  # bit i: it has media of KINDS[i]
    segments: tuple["Measure", ...] = ()  # of a row that is split

    @property
    def lengths(self) -> Length:
        return tuple(segment.length for segment in self.segments) or self.length

    def of(self, key: int) -> "Measure":
        """Returns that of one of the row's samples. It is empty if the row has since been measured with fewer."""
        if not (segment := segment_of(key)):
            return self
        return self.segments[segment - 1] if segment <= len(self.segments) else Measure()
