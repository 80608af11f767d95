"""Joins this rank's decoded media into the calls of its towers, and finds the routes of their features."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F

from megamm.data.batch import TowerCall, TowerWork
from megamm.data.encoding.media_encoder import Decoded
from megamm.data.setup import DataSetup
from megamm.data.towers.feature_cache import FeatureCache
from megamm.data.towers.media_assignment import Assignment, Item, Owner, Owners
from megamm.families.host_geometry import Tensors
from megamm.families.patches import StillPatches, joined_patches
from megamm.parallel.layout import Layout
from megamm.parallel.media_spread import route_to_replicas


@dataclass(frozen=True)
class TowerRound:
    """The micro-batches whose media one model's towers take at once."""

    setup: DataSetup
    layout: Layout
    model: int
    micro_batches: tuple[int, ...]
    assignments: list[Assignment]  # of all ranks that share the round's media
    kinds_in_step: Sequence[str]  # on any rank

    @functools.cached_property
    def owned(self) -> list[Assignment]:
        """Returns what this rank encodes."""
        here = Owner.of(self.layout)
        return [one for one in self.assignments if one.owner == here]

    @functools.cached_property
    def of_replica(self) -> list[Assignment]:
        """Returns what this rank's replica trains on."""
        return [one for one in self.assignments if one.replica == self.layout.dp.rank]

    @functools.cached_property
    def to_decode(self) -> dict[str, list[Item]]:
        """Returns the items that this rank's towers take, by kind."""
        items, kinds = {}, list(self.setup.encoders[self.model].family.modalities)
        for kind in kinds:
            if fresh := [one.item for one in self.owned if one.item.kind == kind and not one.cached]:
                items[kind] = fresh
            elif self.layout.fsdp and (kind in self.kinds_in_step or kind == kinds[0]):
                # FSDP gathers a tower's weights as it runs, so every rank runs it. The first always, for its gradients.
                items[kind] = [Item(kind, self.model)]
        return items

    @functools.cached_property
    def owners(self) -> dict[int, Owners]:
        """Returns the owners of each micro-batch that takes features from the towers."""
        if self.layout.pp.rank:
            return {}
        owners: dict[int, Owners] = {number: {} for number in self.micro_batches}
        for one in self.of_replica:
            owners[one.micro_batch].setdefault(one.item.kind, []).append(one.owner.local_rank)
        if not self.setup.towers.all_stages:
            # The round's last micro-batch starts the towers' backward pass. FSDP's ranks must all do alike.
            first_kind = next(iter(self.setup.encoders[self.model].family.modalities))
            for number in self.micro_batches if self.layout.fsdp else self.micro_batches[-1:]:
                owners[number] = owners[number] or {first_kind: []}
        return {number: held for number, held in owners.items() if held}

    def calls(
        self, decoded: Mapping[Item, Decoded], cache: FeatureCache | None, for_gpu: bool
    ) -> tuple[tuple[TowerCall, ...], list[Assignment]]:
        """Returns the calls of this rank's towers, and what it encodes in the order of their features."""
        options, encoder, calls, computed = self.setup.towers, self.setup.encoders[self.model], [], []

        def call(items: list[Item], inputs: Tensors, cached: bool, **keeping: Any) -> TowerCall:
            on_device, on_host = encoder.media.placed_inputs(inputs, ahead=for_gpu and not cached)
            rows = [item.features for item in items]
            return TowerCall(items[0].kind, on_device, MappingProxyType(on_host), rows, cached, **keeping)

        for kind, items in self.to_decode.items():
            computed += [one for one in self.owned if one.item.kind == kind and not one.cached]
            keeps = cache is not None and not cache.full and kind in options.cached
            apart = keeps and options.before_projector and self.model == 0
            for joined in [[item] for item in items] if apart else _within(items, options.rows_a_call):
                dim, parts = encoder.family.modalities[kind].concat_dim, [decoded[item] for item in joined]
                inputs = {name: joined_inputs([part[name] for part in parts], dim) for name in parts[0]}
                keep = [functools.partial(cache.keep, x.key) for x in joined if cache and keeps and x.key]
                calls.append(call(joined, inputs, cached=False, keep=keep, before_projector=apart))
        for one in self.owned:
            if one.cached and cache is not None:
                computed.append(one)
                calls.append(call([one.item], cache[one.item.key], cached=True))
        return tuple(calls), computed

    def work(self, decoded: Mapping[Item, Decoded], cache: FeatureCache | None, for_gpu: bool) -> TowerWork:
        """Returns the work of a first stage that alone runs the towers."""
        calls, computed = self.calls(decoded, cache, for_gpu)
        sharing = self.setup.towers.replicas(self.layout)
        first, replicas = sharing.start, len(sharing)
        wanted = [one for one in self.of_replica if one.owner.local_rank == self.layout.local_rank]
        sent = [(one.replica - first, one.number, one.item.features) for one in computed]
        route = route_to_replicas(sent, [(one.owner.replica - first, one.item.features) for one in wanted], replicas)
        rows = [sum(one.item.features for one in wanted if one.micro_batch == number) for number in self.owners]
        return TowerWork(calls, route, rows)


def _within(items: list[Item], most: int | None) -> list[list[Item]]:
    """Cuts the items into runs of at most that many features. An item that has more is alone."""
    runs, rows = list[list[Item]](), 0
    for item in items:
        if not runs or (most is not None and rows + item.features > most):
            runs.append([])
            rows = 0
        runs[-1].append(item)
        rows += item.features
    return runs


def tower_rounds(
    setup: DataSetup, layout: Layout, assignments: list[Assignment], micro_batches: int, kinds: Sequence[str]
) -> Iterator[TowerRound]:
    """Yields the rounds of a step in which this rank takes part."""
    for model, encoder in enumerate(setup.encoders):
        for numbers in itertools.batched(range(micro_batches), setup.towers.micro_batches or micro_batches):
            held = [one for one in assignments if one.item.model == model and one.micro_batch in numbers]
            if encoder.family.modalities and (held or layout.fsdp):
                yield TowerRound(setup, layout, model, numbers, held, kinds)


def joined_inputs(inputs: list[Any], dim: int) -> torch.Tensor:
    """Joins one input of several items, as the workers sent it."""
    if all(isinstance(x, StillPatches) for x in inputs):
        return joined_patches(inputs)
    return join_padded([joined_patches([x]) if isinstance(x, StillPatches) else x for x in inputs], dim)


def join_padded(tensors: list[torch.Tensor], dim: int) -> torch.Tensor:
    """Joins one input of several items, padded as a processor pads a batch."""
    if len(tensors) == 1:
        return tensors[0]
    largest = [max(sizes) for sizes in zip(*(x.shape for x in tensors), strict=True)]

    def padded(x: torch.Tensor) -> torch.Tensor:
        missing = [0 if axis == dim else size - x.shape[axis] for axis, size in enumerate(largest)]
        return F.pad(x, [side for count in reversed(missing) for side in (0, count)]) if any(missing) else x

    return torch.cat(list(map(padded, tensors)), dim)
