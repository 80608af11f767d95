"""What a worker reports about a row. Workers only report; `Ledger` decides what follows."""

from typing import Literal, NamedTuple

Kind = Literal["bad", "long", "truncated", "notice", "changed"]


class Finding(NamedTuple):
    row: int
    kind: Kind  # "changed": it is no longer as long as it was measured
    where: str
    cause: str

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}"


class Measure(NamedTuple):
    """What packing and balancing need to know of a row. Its length is 0 if it cannot be used."""

    length: int = 0
    cost: float = 0
    kinds: int = 0  # bit i: it has media of KINDS[i]
