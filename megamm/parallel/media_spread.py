"""Shares a micro-batch's media among its tensor- and context-parallel ranks, so each item is encoded once."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from megamm.parallel.layout import Layout
from megamm.parallel.token_split import TokenSplit


@dataclass(frozen=True)
class FeatureRoute:
    """How the feature rows that this rank computes reach the context-parallel ranks that hold their tokens."""

    send_order: torch.Tensor  # [rows computed here], sorted by destination
    send_counts: list[int]
    receive_counts: list[int]
    slots: torch.Tensor  # [rows received]: where each goes among this rank's tokens


def assign_largest_first(costs: Sequence[float], ranks: int) -> list[int]:
    """The rank of each item."""
    loads = [(0.0, rank) for rank in range(ranks)]
    owners = [0] * len(costs)
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, owners[item] = heapq.heappop(loads)
        heapq.heappush(loads, (load + costs[item], owners[item]))
    return owners


def spread_media(
    costs: Sequence[float], tokens: Sequence[torch.Tensor], split: TokenSplit, layout: Layout
) -> tuple[list[int], FeatureRoute]:
    """This rank's items and the route of their features. `tokens[i]` are item i's places in the micro-batch.

    Features cross only the context-parallel group. Within the tensor-parallel group they ride on the sum
    that the vocabulary-parallel embedding needs anyway.
    """
    tp, cp = layout.tp, layout.cp
    owners = assign_largest_first(costs, tp.size * cp.size)
    items = [
        [item for item, owner in enumerate(owners) if owner == peer * tp.size + tp.rank] for peer in range(cp.size)
    ]
    nothing = torch.empty(0, dtype=torch.long)
    rows = [split.order[torch.cat([nothing, *(tokens[item] for item in held)])] for held in items]
    destinations = rows[cp.rank] // split.width
    arriving = [sent[sent // split.width == cp.rank] % split.width for sent in rows]
    route = FeatureRoute(
        send_order=destinations.argsort(stable=True),
        send_counts=destinations.bincount(minlength=cp.size).tolist(),
        receive_counts=[len(slots) for slots in arriving],
        slots=torch.cat(arriving),
    )
    return items[cp.rank], route
