"""Cuts a long video into parts, which are then assigned to ranks like any other items."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from megamm.data.encoding.placeholders import PlacedMedia
from megamm.families.family import Family


class VideoPart(NamedTuple):
    slices: range
    features: int


@dataclass(frozen=True)
class VideoSharing:
    """Each part costs a seek, so a video stays whole if it is within a quarter of a rank's tokens of a pack."""

    seq_length: int = 1
    local_ranks: int = 1  # that share a pack's tokens
    groups: int = 1  # of so many ranks, among which media is assigned: replicas and pipeline stages

    def count(self, slices: int, features: float) -> int:
        """Returns into how many parts a video is cut. No rank needs two."""
        small_enough = math.ceil(4 * self.local_ranks * features / self.seq_length)
        return max(1, min(small_enough, slices, self.local_ranks * self.groups))

    def parts(self, item: PlacedMedia, family: Family) -> list[VideoPart]:
        """Returns parts of about one size. An item that stays whole has none."""
        cut, slices, features = family.modalities[item.media.kind].cut, item.plan.slices, len(item.tokens)
        if (count := self.count(slices, features)) == 1:
            return []
        each, edges = (features - cut.closing_rows) // slices, [slices * part // count for part in range(count + 1)]
        *earlier, last = itertools.starmap(range, itertools.pairwise(edges))
        return [*(VideoPart(one, each * len(one)) for one in earlier), VideoPart(last, features - each * last.start)]
