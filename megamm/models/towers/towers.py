"""Runs the stock towers for a round of micro-batches, and hands each of those its features."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from megamm.data.batch import TowerCall, TowerWork
from megamm.errors import UserError
from megamm.models.architecture import Architecture
from megamm.models.towers.replay import TowerReplay
from megamm.parallel.media_spread import FeatureRoute

from megatron.core.tensor_parallel.mappings import all_to_all

_FEATURES = "features"  # in the cache, where the projector is frozen too


class Towers:
    """In `run`, the forward pass is part of the round's first micro-batch's, and the backward pass of its last one's.

    So Megatron's schedules and gradient reduction see nothing new. They all run a stage's backward passes in the order
    of its forward passes.
    """

    def __init__(self, hf: Any, architecture: Architecture, replicas: dist.ProcessGroup) -> None:
        self._family, self._replicas = architecture.family, replicas
        self._backbone = hf.get_submodule(self._family.backbone)
        self._hidden = architecture.sizes.hidden
        self.width = (1 + architecture.sizes.deepstack) * self._hidden
        self._replay = TowerReplay(hf, self._family)
        self._waiting: Iterator[torch.Tensor] = iter(())

    def run(self, work: TowerWork, like: torch.Tensor, trains: bool) -> None:
        """Encodes a round's media for `take`. The features get the dtype and the device of `like`."""
        parts = [self.encode(call, like.dtype) for call in work.calls]
        features = parts[0] if len(parts) == 1 else torch.cat([like.new_zeros(0, self.width), *parts])
        if trains and not features.requires_grad:  # to join the backward collectives of the ranks whose features do
            features = features.detach().requires_grad_()
        if len(work.route.send_counts) > 1 or len(parts) > 1:  # or they are in order already
            arrived = send(features, work.route, self._replicas)
            features = torch.empty_like(arrived).index_copy_(0, work.route.slots, arrived)
        *earlier, last = features.split(work.rows) if len(work.rows) > 1 else [features]
        leaves = [part.detach().requires_grad_(trains) for part in earlier]
        self.offer(_emptying([*leaves, _BringGradients.apply(leaves, last, *earlier) if leaves and trains else last]))

    def encode(self, call: TowerCall, dtype: torch.dtype) -> torch.Tensor:
        """Returns the features of the call's items, [n, `width`]."""
        features = self._features(call).to(dtype)
        return F.pad(features, (0, missing)) if (missing := self.width - features.shape[1]) else features

    def offer(self, features: Iterable[torch.Tensor]) -> None:
        """Sets what `take` returns from now on."""
        self._waiting = iter(features)

    def take(self) -> torch.Tensor:
        """Returns this rank's rows for the next micro-batch with media: [n, H], and H more for each deepstack layer."""
        return next(self._waiting)

    def _features(self, call: TowerCall) -> torch.Tensor:
        method = self._family.modalities[call.kind].features
        tower = (
            getattr(self._backbone, method) if isinstance(method, str) else functools.partial(method, self._backbone)
        )

        def encode(inputs: dict[str, Any]) -> torch.Tensor:
            output = tower(**inputs, return_dict=True)
            streams = (output.pooler_output, *(getattr(output, "deepstack_features", None) or ()))
            return _joined([_joined([x.reshape(-1, self._hidden) for x in _listed(one)], 0) for one in streams], 1)

        inputs = {**call.inputs, **call.on_host}
        if call.cached:
            return inputs[_FEATURES] if _FEATURES in inputs else self._replay.replay(encode, inputs)
        features, record = (
            self._replay.record(call.kind, encode, inputs) if call.before_projector else (encode(inputs), {})
        )
        expected = sum(call.rows)
        if not expected:  # of the blank that keeps FSDP's ranks in step
            return features[:0]
        if len(features) != expected:
            raise UserError(
                f"the model makes {len(features)} {call.kind} features where the processor writes {expected} "
                "placeholder tokens. The processor's settings do not fit the model: check --processor-kwargs."
            )
        for keep, rows in zip(call.keep, features.detach().split(call.rows), strict=False):
            keep(record or {_FEATURES: rows})
        return features


def send(features: torch.Tensor, route: FeatureRoute, group: dist.ProcessGroup) -> torch.Tensor:
    """Returns the rows that arrive here, in the order of `route.slots`."""
    leaving = features.index_select(0, route.send_order)
    return (
        all_to_all(group, leaving, route.receive_counts, route.send_counts) if len(route.send_counts) > 1 else leaving
    )


class _BringGradients(torch.autograd.Function):
    """Returns `last`. Its backward pass also gives `earlier` the gradients that their detached `leaves` have got."""

    @staticmethod
    def forward(ctx: Any, leaves: list[torch.Tensor], last: torch.Tensor, *earlier: torch.Tensor) -> torch.Tensor:
        ctx.leaves = leaves
        return last.view_as(last)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        leaves, ctx.leaves = ctx.leaves, None
        return None, grad, *(leaf.grad for leaf in leaves)


def _emptying(features: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Yields the features, and holds on to none that it has yielded."""
    while features:
        yield features.pop(0)


def _listed(items: Any) -> Sequence[torch.Tensor]:
    return [items] if isinstance(items, torch.Tensor) else items


def _joined(tensors: list[torch.Tensor], dim: int) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)
