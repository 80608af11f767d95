"""Cuts a simulated step into the spans of time that each rank spends on one thing."""

from typing import NamedTuple

import numpy as np

from megamm.commands.plan.simulator.schedule import BACKWARD, FORWARD
from megamm.commands.plan.simulator.step import Kind, Simulated


class Spans(NamedTuple):
    """One activity, wherever it takes time. The arrays have one value for each span."""

    kind: Kind
    name: str
    rows: np.ndarray  # pipeline rank x replicas + replica, as Megatron orders ranks
    starts: np.ndarray
    seconds: np.ndarray
    # Layers send all the time, so their transfers have no place of their own.
    exposed: np.ndarray  # of those seconds: in transfers during which the rank does not compute
    hidden: np.ndarray  # in transfers behind compute
    micro_batches: np.ndarray  # -1 outside the pipeline's passes
    chunks: np.ndarray


def spans_of(simulated: Simulated, step: int) -> list[Spans]:
    layout, passes, found = simulated.layout, simulated.passes, []
    columns = slice(step * layout.dp, (step + 1) * layout.dp)

    def add(kind: Kind, name: str, starts: np.ndarray, seconds: np.ndarray, *transfers: np.ndarray) -> None:
        """The arrays are [chunks, micro-batches, columns] in the passes, and [pipeline ranks, columns] outside."""
        chunks, *numbers, replicas = places = np.nonzero(seconds[..., columns])
        rows, micro_batches = chunks % layout.pp * layout.dp + replicas, np.full_like(chunks, -1)
        times = (one[..., columns][places] for one in (starts, seconds, *(transfers or (0 * seconds, 0 * seconds))))
        if len(rows):
            found.append(Spans._make((kind, name, rows, *times, numbers[0] if numbers else micro_batches, chunks)))

    towers, layers = np.zeros_like(passes.layers), passes.layers + passes.exposed
    towers[:, 0] = simulated.towers
    for direction in (FORWARD, BACKWARD):
        now, blocked = simulated.played.starts[direction], simulated.played.blocked[direction]
        add("transfer", "A transfer between stages", now - blocked, blocked)
        way: Kind = "forward" if direction == FORWARD else "backward"
        parts: list[tuple[Kind, str, tuple[np.ndarray, ...]]] = [
            ("towers", "Towers", (towers,)),
            (way, "Layers", (layers, passes.exposed, passes.hidden)),
            ("head", "Head and loss", (passes.head,)),
        ]
        for kind, name, times in parts if direction == FORWARD else reversed(parts):
            add(kind, f"{name}, {way}", now, *(one[direction] for one in times))
            now = now + times[0][direction]
    for phase in simulated.phases:
        add(*phase)
    return found
