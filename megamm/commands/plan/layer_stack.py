"""Adds a chunk's layers up: what they keep for a token, what they offload, and what they need while they run."""

from collections.abc import Callable, Sequence

from megamm.commands.plan.probe import Footprint

type Run = Sequence[int]  # of layers


def stacked(
    layers: range,
    recomputed: list[Run],
    offloaded: list[Run],
    least: float,
    footprint: Callable[[int, bool], Footprint],
) -> Footprint:
    """`footprint` takes a layer and whether it is recomputed. A tensor under `least` bytes a token is not offloaded.

    A run of recomputed layers keeps one output, and its backward pass holds all that they make.
    """
    in_runs = {index for run in recomputed for index in run}
    parts = {index: footprint(index, False) for index in layers if index not in in_runs}
    for run in recomputed:
        last, inner = footprint(run[-1], True), sum(footprint(index, False).kept for index in run[:-1])
        parts[run[-1]] = last._replace(working=last.working + inner)
    kept, working = sum(one.kept for one in parts.values()), max((one.working for one in parts.values()), default=0)
    if not offloaded:
        return Footprint(kept, working)
    leaving = [parts[run[-1]] for run in offloaded]
    moved = [min(one.kept, sum(size for size in one.tensors if size >= least)) for one in leaving]
    # One run is on its way while another runs. That is before the layers that stay have run, or after they are freed.
    in_transit = max(0, sum(sorted(moved)[-2:]) - (kept - sum(one.kept for one in leaving)))
    if len(moved) == 1:
        in_transit = moved[0]
    return Footprint(kept - sum(moved), working + in_transit, sum(moved))
