"""How many packs each step takes, where `--step-batch-size-schedule` lets that grow."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from megamm.errors import UserError

_NUMBER = r"(\d+\.?\d*(?:E\d+)?)([KMBT]?)"
_FACTORS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def read_schedule(text: str) -> list[tuple[int, int]]:
    """Returns Megatron's TOKENS:PACKS pairs, by rising tokens."""
    pairs = []
    for entry in text.replace(",", " ").split():
        if not (found := re.fullmatch(f"{_NUMBER}:{_NUMBER}", entry.upper())):
            raise UserError(f"--step-batch-size-schedule: {entry} is not TOKENS:PACKS, as in '0:256 2.5B:512'.")
        tokens, packs = (int(float(digits) * _FACTORS[unit]) for digits, unit in itertools.batched(found.groups(), 2))
        pairs.append((tokens, packs))
    pairs.sort()
    if not pairs or pairs[0][0] or not all(packs for _, packs in pairs):
        raise UserError("--step-batch-size-schedule must begin at 0 tokens, and give each step a pack or more.")
    return pairs


class BatchSizes(NamedTuple):
    sizes: tuple[tuple[int, int], ...]  # pairs of the packs taken so far, and the packs a step from then on

    def after(self, taken: int) -> Iterator[int]:
        """Yields the size of each step that follows that many packs."""
        while True:
            size = next(size for start, size in reversed(self.sizes) if start <= taken)
            yield size
            taken += size

    def packs_in(self, steps: int) -> int:
        """Returns the packs in a run's first steps."""
        return sum(itertools.islice(self.after(0), steps))

    def steps_between(self, taken: int, total: int) -> int:
        """As in Megatron, a last step that would pass `total` is taken only under a schedule."""
        if len(self.sizes) == 1:
            return max(total - taken, 0) // self.sizes[0][1]
        before_each_step = itertools.accumulate(self.after(taken), initial=taken)
        return next(steps for steps, packs in enumerate(before_each_step) if packs >= total)

    def still_to_come(self, taken: int) -> list[int]:
        return [next(self.after(taken)), *(size for start, size in self.sizes if start > taken)]
