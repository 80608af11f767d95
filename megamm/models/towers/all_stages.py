"""Runs a rank's share of a step's media before the pipeline starts, and its backward pass after the pipeline ends."""

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.autograd.graph import GradientEdge, get_gradient_edge

from megamm.data.batch import TowerCall
from megamm.data.loader.staging import copied_ahead
from megamm.data.towers.step_share import StepShare, Transfer
from megamm.models.stage import Stage
from megamm.models.towers.kept import Allowance, RandomState, SavedActivations, on_host

type ByItem = dict[int, torch.Tensor]  # features or their gradients, by the item's number


class _Ran(NamedTuple):
    """A call whose backward pass is to come."""

    call: TowerCall
    items: list[int]
    output: GradientEdge | None  # None if its activations were not kept
    random: RandomState


class SharedTowers:
    """One model's towers on one of the ranks of `group`, which must all make the same calls.

    Nothing here runs inside Megatron's schedule, but that the first stage takes features and leaves their gradients.
    """

    def __init__(self, stage: Stage, group: dist.ProcessGroup, device: torch.device) -> None:
        """`stage` holds the towers' modules. It is the first stage, or has nothing else."""
        self._stage, self._group, self._device, self._dtype = stage, group, device, stage.config.params_dtype
        component_of = stage.architecture.family.component_of
        self._trained = {component_of(name) for name, x in stage.hf.named_parameters() if x.requires_grad}
        self._trained.discard("language")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._ran: deque[_Ran] = deque()
        self._gradients: dict[int, torch.Tensor] = {}  # of the features that each exchange brought

    @property
    def rows_to_repeat(self) -> int:
        """The number of features whose calls must run again for the backward pass."""
        return sum(sum(one.call.rows) for one in self._ran if one.output is None)

    def forward(self, share: StepShare, allowance: Allowance) -> None:
        """Encodes the share, and leaves each first stage the features of all its micro-batches."""
        self._share, self._fits = share, allowance.take(share.rows * self._stage.towers.width * self._dtype.itemsize)
        features: ByItem = {}
        numbers = iter(share.items)
        for call, on_device in zip(share.calls, self._on_device(share.calls), strict=True):
            items = list(itertools.islice(numbers, len(call.rows)))
            encoded = self._stored(self._encode(call, on_device, items, allowance))
            features.update(zip(items, encoded.split(call.rows), strict=True))
        waiting: deque[tuple[int, torch.Tensor]] = deque()
        for number, (leaving, arriving, is_taken) in enumerate(share.exchanges):
            arrived = _split(self._exchange(features, leaving, arriving), arriving.rows)
            if is_taken:
                waiting.append((number, self._stored(self._joined(arrived, sorted(arrived)))))
        self._stage.towers.offer(self._offered(waiting, trains=torch.is_grad_enabled() and bool(self._trained)))

    def backward(self) -> None:
        """Returns the features' gradients to the ranks that encoded them, and adds those of the weights there."""
        gradients: ByItem = {}
        for number, (leaving, arriving, is_taken) in enumerate(self._share.exchanges):
            taken = _split(self._gradients.pop(number), dict(sorted(arriving.rows.items()))) if is_taken else {}
            gradients |= _split(self._stored(self._exchange(taken, arriving, leaving)), leaving.rows)
        # Those that were kept come first, so that their memory is free for the others.
        kept = deque(one for one in self._ran if one.output is not None)
        repeated = [one for one in self._ran if one.output is None]
        self._ran.clear()
        while kept:
            one = kept.popleft()
            assert one.output is not None
            torch.autograd.backward([one.output], [self._joined(gradients, one.items)])
        for one, call in zip(repeated, self._on_device([one.call for one in repeated]), strict=True):
            with one.random.restored():
                features = self._stage.towers.encode(call, self._dtype)
            features.backward(self._joined(gradients, one.items))

    def _encode(self, call: TowerCall, on_device: TowerCall, items: list[int], allowance: Allowance) -> torch.Tensor:
        # A frozen tower never runs twice: that would cost far more than to hold what its projector keeps.
        tower_trains = ("audio" if call.kind == "audio" else "vision") in self._trained
        saved, random = (
            SavedActivations(allowance, self._stage.tower_parameters, tower_trains),
            RandomState(self._device),
        )
        with saved.counting():
            features = self._stage.towers.encode(on_device, self._dtype)
        if features.requires_grad:
            self._ran.append(_Ran(call, items, get_gradient_edge(features) if saved.is_complete else None, random))
        return features.detach()

    def _offered(self, waiting: deque[tuple[int, torch.Tensor]], trains: bool) -> Iterator[torch.Tensor]:
        """Yields each micro-batch's features. They are freed with its backward pass, and their gradient is kept."""
        while waiting:
            yield self._leaf(*waiting.popleft(), trains)

    def _leaf(self, exchange: int, stored: torch.Tensor, trains: bool) -> torch.Tensor:
        features = stored.to(self._device, non_blocking=True)
        if trains:
            features.requires_grad_().register_post_accumulate_grad_hook(functools.partial(self._keep, exchange))
        return features

    def _keep(self, exchange: int, features: torch.Tensor) -> None:
        assert features.grad is not None
        self._gradients[exchange] = self._stored(features.grad)

    def _exchange(self, held: ByItem, leaving: Transfer, arriving: Transfer) -> torch.Tensor:
        sent = self._joined(held, leaving.rows)
        received = sent.new_empty(sum(arriving.counts), sent.shape[1])
        dist.all_to_all_single(received, sent, arriving.counts, leaving.counts, self._group)
        return received

    def _joined(self, held: ByItem, items: Iterable[int]) -> torch.Tensor:
        """Takes those items out of `held`, and returns their rows on the device."""
        nothing = torch.empty(0, self._stage.towers.width, dtype=self._dtype, device=self._device)
        return torch.cat([nothing, *(held.pop(item).to(self._device, non_blocking=True) for item in items)])

    def _stored(self, rows: torch.Tensor) -> torch.Tensor:
        return rows if self._fits else on_host(rows)

    def _on_device(self, calls: Sequence[TowerCall]) -> Iterable[TowerCall]:
        return calls if self._stream is None else copied_ahead(calls, self._device, self._stream)


def _split(joined: torch.Tensor, rows: Mapping[int, int]) -> ByItem:
    return dict(zip(rows, joined.split(list(rows.values())), strict=True))
