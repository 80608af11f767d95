"""What a plan knows of a pack: its work, and that of each media item."""

from collections.abc import Iterable
from typing import NamedTuple

from megamm.data.batch import Work
from megamm.data.towers.video_parts import VideoSharing


class MediaItem(NamedTuple):
    work: Work  # of the towers
    slices: int = 1  # of a video's time, which a tower can take apart
    seq_length: int = 1  # of the run

    def pieces(self, local_ranks: int, groups: int = 1) -> list[Work]:
        """Returns the work of the parts that training cuts it into. The arguments are those of `VideoSharing`."""
        count = VideoSharing(self.seq_length, local_ranks, groups).count(self.slices, self.work.media_tokens)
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
    longest: int  # the tokens of the longest sequence


def joined(rows: Iterable[Pack]) -> Pack:
    rows = list(rows)
    work = Work(*map(sum, zip(*(row.work for row in rows), strict=True)))
    return Pack(work, tuple(item for row in rows for item in row.media))


def steps_to_time(packs_a_step: int) -> int:
    """Small steps differ more from each other, and cost less to simulate."""
    return min(16, -(-1024 // packs_a_step))
