"""Completes the losses that Megatron has reduced, and gives them to every rank. Both functions are collectives."""

import numpy as np
import torch
import torch.distributed as dist

from megamm.models.routing import routing_metrics
from megamm.parallel.agreement import AgreedError
from megamm.training.model_provider import ModelProvider
from megamm.training.reporting import MAIN_LOSS


def shared_losses(
    reduced: dict[str, torch.Tensor], models: ModelProvider, group: dist.ProcessGroup
) -> dict[str, float]:
    """Only the last pipeline stage has them."""
    shared = [{"loss" if key == MAIN_LOSS else key: float(value) for key, value in reduced.items()}]
    if models.layout.pp.size > 1:
        dist.broadcast_object_list(shared, src=group.size() - 1, group=group)
    if "loss" not in shared[0]:
        raise AgreedError(f"the loss_func must report its loss under {MAIN_LOSS!r}.")
    return shared[0]


def with_parts(losses: dict[str, float], models: ModelProvider, group: dist.ProcessGroup) -> dict[str, float]:
    """Adds what the routers of all stages have counted, and makes `loss` the whole of what is minimised."""
    coefficients = models.objective.coefficients
    if tallies := [stage.routing.take() for stage in models.stages if stage.routing]:
        dist.all_reduce(tally := torch.stack(tallies).sum(0), group=group)
        losses = losses | routing_metrics(tally, models.architecture.sizes)
    if not coefficients:
        return losses
    # A depth of prediction that no sample is long enough for has no value.
    parts = [weight * losses.get(name, 0) for name, weight in coefficients.items()]
    return {"ce_loss": losses["loss"]} | losses | {"loss": losses["loss"] + float(np.nansum(parts))}
