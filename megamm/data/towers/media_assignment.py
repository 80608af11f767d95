"""Decides which rank decodes and encodes each media item of a step."""

import itertools
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from megamm.data.cache import name_for
from megamm.data.sample import KINDS, Sample
from megamm.families.family import MediaPlan
from megamm.parallel.agreement import gather_lists
from megamm.parallel.layout import Layout
from megamm.parallel.media_spread import assign_largest_first

type Owners = dict[str, list[int]]  # for each kind of media in a micro-batch, the local rank that has each item


@dataclass(frozen=True)
class TowerOptions:
    balanced: bool = False  # Replicas encode each other's media.
    micro_batches: int | None = 1  # of a round, whose media the towers take at once; None for the whole step
    cached: frozenset[str] = frozenset()  # the kinds whose tower's results are kept
    before_projector: bool = False  # The projector trains, so its inputs are kept, and not its results.
    all_stages: bool = False  # Every pipeline rank encodes a share, and the round is the whole step.
    rows_a_call: int | None = None  # the most features that a tower makes at once, unless one item has more

    def replicas(self, layout: Layout) -> range:
        """Returns those among which this rank's replica shares its media."""
        return range(layout.dp.size) if self.balanced else range(layout.dp.rank, layout.dp.rank + 1)


class Item(NamedTuple):
    """What any rank must know of an image, a video or a sound to take it on."""

    kind: str
    model: int  # whose tower is to encode it; see `DataSetup.encoders`
    row: int = -1  # its sample's key. -1: a blank, for a rank that must run a tower and has nothing for it
    place: tuple[int, int] = (0, 0)  # a sequence of the row, and the item's number among its media
    features: int = 0  # rows that it gives the decoder
    cost: float = 0
    fingerprint: str = ""
    key: tuple[int, str] | None = None  # the model and a name of its bytes, if results are kept
    slices: range | None = None  # of a video, if this is only a part of it


def cache_key(model: int, content: str, slices: range | None) -> tuple[int, str]:
    """Returns an item's `key`, from the name of its media's content."""
    return model, content if slices is None else name_for(content, slices.start, slices.stop)


def fingerprint(sample: Sample, plan: MediaPlan) -> str:
    """Names an item's sizes and the text around it, which must be the same when its row is read again to decode it."""
    texts = [part for turn in sample.turns for part in turn.parts if isinstance(part, str)]
    geometry = {name: value.tolist() for name, value in plan.geometry.items()}
    return name_for(texts, sample.label, sample.objects, plan.text, plan.patches, geometry)


class Owner(NamedTuple):
    """The rank that encodes an item."""

    replica: int
    local_rank: int
    stage: int

    @classmethod
    def of(cls, layout: Layout) -> "Owner":
        return cls(layout.dp.rank, layout.local_rank, layout.pp.rank)


class Assignment(NamedTuple):
    """One item: where its sample is, and who encodes it."""

    number: int  # in the step's list
    item: Item
    replica: int
    micro_batch: int
    owner: Owner
    cached: bool  # The owner has kept what the tower made of it.


def assign_media(
    items: Sequence[Sequence[Item]],
    options: TowerOptions,
    layout: Layout,
    group: dist.ProcessGroup,
    cache: Container[object],
    earlier: Sequence[Assignment],
) -> list[Assignment]:
    """Assigns each micro-batch's `items`, in the order of replicas, micro-batches and kinds. Every rank must call it.

    `earlier` is how the step was assigned before it lost a sample. What is left stays where it has been decoded.
    """
    found = [(item, layout.dp.rank, number) for number, held in enumerate(items) for item in held]
    found.sort(key=lambda one: (one[2], KINDS.index(one[0].kind)))
    replicas = options.replicas(layout)
    stages = range(layout.pp.size if options.all_stages else 1)
    candidates = [Owner(*one) for one in itertools.product(replicas, range(layout.tp.size * layout.cp.size), stages)]
    numbers = {owner: number for number, owner in enumerate(candidates)}
    if options.balanced:
        found = gather_lists(found if layout.local_rank == layout.pp.rank == 0 else [], group)
    holders = {}
    if options.cached and found:
        holding = torch.tensor([numbers[Owner.of(layout)] if item.key in cache else -1 for item, _, _ in found])
        dist.all_reduce(holding, dist.ReduceOp.MAX, group=group)
        holders = {item: holder for (item, _, _), holder in zip(found, holding.tolist(), strict=True) if holder >= 0}
    if layout.pp.rank not in stages:
        return []
    settled = {one.item: numbers[one.owner] for one in earlier} | holders

    # Ranks wait for each other after each round of each model, so each is balanced on its own.
    rounds, owners = defaultdict(list), dict[int, int]()
    for index, (item, _, micro_batch) in enumerate(found):
        rounds[micro_batch // (options.micro_batches or len(items)), item.model].append(index)
    for indexes in rounds.values():
        together = [found[index][0] for index in indexes]
        costs = [0 if item in holders else item.cost for item in together]
        fixed = list(map(settled.get, together))
        owners.update(zip(indexes, assign_largest_first(costs, len(candidates), fixed), strict=True))
    return [Assignment(n, *x, candidates[owners[n]], x[0] in holders) for n, x in enumerate(found)]
