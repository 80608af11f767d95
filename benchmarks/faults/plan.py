"""Which fault comes when. It follows from the seed alone."""

import random
from dataclasses import dataclass

RANKS, SAVE_INTERVAL, EVAL_INTERVAL = 4, 2, 2
_SPARE_STEPS = 8  # for faults that wait for their moment, and for the steps that a SIGTERM completes
_KINDS = ("kill", "stall", "full disk", "SIGTERM")
_MOMENTS = ("save", "step", "start-up", "save", "validation")


@dataclass(frozen=True)
class Fault:
    kind: str
    moment: str
    first_step: int  # It comes at the first such moment from this step on, but for a start-up.
    rank: int  # that is hit, and whose moment it is
    delay: float  # seconds into the moment
    attempts: int  # that fail before a full disk has room again
    to_all: bool  # whether a SIGTERM goes to every process, as Slurm's does, or to the launcher


def plan(count: int, seed: int) -> list[Fault]:
    """With 20 faults, each kind meets each moment. The last is a kill in the export."""
    chance = random.Random(seed)
    pairs = [(_KINDS[index % len(_KINDS)], _MOMENTS[index % len(_MOMENTS)]) for index in range(1, count)]
    chance.shuffle(pairs)
    faults = []
    for index, (kind, moment) in enumerate([*pairs, ("kill", "export")]):
        rank = 0 if moment == "export" else chance.randrange(RANKS)
        delay = chance.uniform(0, 1.0 if moment == "start-up" else 0.05)
        faults.append(Fault(kind, moment, index + 1, rank, delay, chance.randint(1, 3), chance.random() < 0.5))
    return faults


def steps_for(faults: list[Fault]) -> int:
    return len(faults) + _SPARE_STEPS
