"""What Muon's update costs a rank of a pipeline stage, beside its state."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from megamm.commands.plan.layouts import Candidate
from megamm.training.optimizers.muon.newton_schulz import iteration_dtype, iteration_flops
from megamm.training.optimizers.muon.routes import BATCH_VALUES


class Matrices(NamedTuple):
    """Those of one whole parameter."""

    number: int
    shape: tuple[int, int]


class MuonLoad(NamedTuple):
    flops: float = 0
    sent: float = 0  # bytes
    working: float = 0  # bytes


def muon_load(layout: Candidate, parameters: Sequence[tuple[Matrices, float]]) -> MuonLoad:
    """Each parameter comes with the values of it that a rank updates. The ranks are taken to get equal shares."""
    if not parameters:
        return MuonLoad()
    config, ranks = layout.config, layout.ranks_a_stage
    width = iteration_dtype(config.muon, config.bf16).itemsize
    values = flops = sent = 0.0
    for (number, shape), held in parameters:
        size = math.prod(shape)
        of_owner, copies = min(1, held / size), held * ranks / (number * size)
        values += number * size / ranks
        flops += number * iteration_flops(shape) / ranks
        sent += number * size / ranks * (4 * (1 - of_owner) + width * (copies - of_owner))
    shapes = {matrices.shape for matrices, _ in parameters}
    batch = max(min(BATCH_VALUES, values), *map(math.prod, shapes))
    flops = max(flops, *map(iteration_flops, shapes)) * config.muon.iterations
    # The gathered momentum and its normalised copy are in fp32. The iteration has three tensors of about that size.
    return MuonLoad(flops, sent, batch * (8 + 3 * width))
