"""What a plan knows of a pack: its work, and that of each media item."""

from collections.abc import Iterable
from typing import NamedTuple

from megamm.data.batch import Work


class MediaItem(NamedTuple):
    work: Work  # of the towers
    slices: int = 1  # of a video's time, which a tower can take apart

    def pieces(self, ranks: int) -> list[Work]:
        """Returns the work of the parts that so many ranks share."""
        count = min(self.slices, ranks)
        if count == 1:
            return [self.work]
        shares = ((self.slices + piece) // count / self.slices for piece in range(count))
        return [Work(*(share * value for value in self.work)) for share in shares]


class Pack(NamedTuple):
    """A pack, or one row of it."""

    work: Work
    media: tuple[MediaItem, ...] = ()


class Steps(NamedTuple):
    timed: list[list[Pack]]  # the packs of each step that is simulated
    seen: list[Pack]  # those and any further ones, among which memory must hold the worst
    origin: str  # where they come from, in words
    is_made_up: bool


def joined(rows: Iterable[Pack]) -> Pack:
    rows = list(rows)
    work = Work(*map(sum, zip(*(row.work for row in rows), strict=True)))
    return Pack(work, tuple(item for row in rows for item in row.media))


def steps_to_time(packs_a_step: int) -> int:
    """Small steps differ more from each other, and cost less to simulate."""
    return min(16, -(-1024 // packs_a_step))
