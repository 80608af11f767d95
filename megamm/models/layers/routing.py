"""Watches the routers of a mixture of experts: adds their losses, counts each expert's tokens, and moves the biases."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from megamm.data.batch import Batch
from megamm.families.mixtures import Mixture
from megamm.families.skeleton import DecoderSizes
from megamm.losses.balance import balance_loss, count_choices, router_scores, z_loss
from megamm.parallel.layout import Layout

from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

# (the experts' path, logits, chosen experts, their weights) -> the weights, which now carry the losses.
type _Watcher = Callable[[str, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
# `recompute_together` keeps the context, so a recomputed layer finds its own micro-batch's watcher again.
_WATCHER: ContextVar[_Watcher | None] = ContextVar("watcher", default=None)
_LOSSES = 2  # A row of the tally holds each expert's tokens, then the balance loss and the z-loss.


def watch_router(mixture: Mixture) -> None:
    """Takes the logits from the router, and the choice from the call of the experts."""
    latest: dict[str, torch.Tensor] = {}

    def note(logits: torch.Tensor) -> None:
        if _WATCHER.get() is not None:
            latest["logits"] = logits

    def forward(
        run: Callable[..., Any], hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        if (watcher := _WATCHER.get()) is not None:
            top_k_weights = watcher(mixture.path, latest.pop("logits"), top_k_index, top_k_weights)
        return run(hidden_states, top_k_index, top_k_weights)

    mixture.on_logits(note)
    mixture.experts.forward = functools.partial(forward, mixture.experts.forward)


class Routing:
    """One stage's tally since it was last cleared. The losses reach the gradients where they arise, on any stage."""

    def __init__(
        self,
        mixtures: Sequence[Mixture],
        coefficients: Mapping[str, float],
        layout: Layout,
        group: dist.ProcessGroup,
        device: torch.device,
    ) -> None:
        """`mixtures` are the whole model's. The ranks of `group` hold the other tokens of this one's samples."""
        self._layout, self._group, self._experts = layout, group, mixtures[0].size
        self._routers = {one.path: (row, one.score_function, one.takes_top_logits) for row, one in enumerate(mixtures)}
        self._biases = [one.bias for one in mixtures]
        self._balance, self._z = coefficients["aux_loss"], coefficients.get("z_loss")
        self.tally = torch.zeros(len(mixtures), self._experts + _LOSSES, dtype=torch.float64, device=device)

    @property
    def counts(self) -> torch.Tensor:
        """This rank's tokens for each expert of each layer."""
        return self.tally[:, :-_LOSSES]

    def clear(self) -> None:
        self.tally = torch.zeros_like(self.tally)

    def move_biases(self, model: nn.Module, counts: torch.Tensor, rate: float) -> None:
        """Raises the bias of each expert that had fewer tokens than its layer's mean, and lowers the others'."""
        steps = (counts.sum(1, keepdim=True) - counts * self._experts).sign().float() * rate
        held = dict(model.named_buffers())
        for name, step in zip(self._biases, steps, strict=True):
            if name in held:
                held[name] += step

    @contextlib.contextmanager
    def watching(self, batch: Batch, sample_of: torch.Tensor | None = None) -> Iterator[None]:
        """Surrounds a forward pass. `sample_of` is each routed row's sample, where those are not all the batch's."""
        samples, step, experts = len(batch.split.lengths), batch.step, self._experts
        if sample_of is None:
            sample_of = batch.sample_of.chunk(self._layout.tp.size)[self._layout.tp.rank]
        owners = sample_of if batch.work.samples else torch.full_like(sample_of, samples)
        # Megatron divides gradients by the supervised tokens, and these losses are means over all tokens.
        scale = step.supervised_tokens / max(step.tokens, 1)
        is_first_pass = True

        def watcher(path: str, logits: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
            row, score_function, takes_top_logits = self._routers[path]
            counts = preferred = count_choices(chosen, owners, samples, experts)
            if not takes_top_logits:  # As in Megatron, the loss does not see a bias or groups.
                preferred = count_choices(logits.detach().topk(chosen.shape[1]).indices, owners, samples, experts)
            scores = router_scores(logits if self._balance * scale else logits.detach(), score_function)
            losses = [balance_loss(scores, preferred, owners, chosen.shape[1], self._group)]
            added = losses[0] * (self._balance * scale / len(self._routers))
            if self._z is not None:
                losses.append(z_loss(logits, owners < samples))
                added = added + losses[1] * (self._z * scale)
            if is_first_pass:
                found = torch.cat([counts.sum(0), *(loss.detach()[None] for loss in losses)])
                self.tally[row, : len(found)] += found
            return MoEAuxLossAutoScaler.apply(weights, added) if added.requires_grad else weights

        token = _WATCHER.set(watcher)
        try:
            yield
        finally:
            _WATCHER.reset(token)
            is_first_pass = False


def routing_metrics(tally: torch.Tensor, sizes: DecoderSizes, with_z_loss: bool) -> dict[str, float]:
    """Returns the metrics from the sum of all ranks' tallies. A load is an expert's tokens over its layer's mean."""
    counts = tally[:, :-_LOSSES][tally[:, :-_LOSSES].sum(1) > 0]
    if not len(counts):
        return {}
    loads = counts / counts.mean(1, keepdim=True)
    balance, z = (tally[:, -_LOSSES:].sum(0) * sizes.experts_per_token / counts.sum()).tolist()
    return {
        "aux_loss": balance,  # a mean over the layers, as in transformers
        **({"z_loss": z * len(counts)} if with_z_loss else {}),  # a sum over them, as in Megatron
        "expert_load_max": float(loads.max()),
        "expert_load_min": float(loads.min()),
    }
