"""Completes the losses that Megatron has reduced."""

import numpy as np
import torch
import torch.distributed as dist

from megamm.models.layers.routing import routing_metrics
from megamm.parallel.agreement import AgreedError
from megamm.training.model_provider import ModelProvider
from megamm.training.reporting import MAIN_LOSS


def named_losses(reported: dict[str, float]) -> dict[str, float]:
    """Returns the loss_func's report under the names of a metrics line. Every rank must give the same keys."""
    losses = {"loss" if key == MAIN_LOSS else key: value for key, value in reported.items()}
    if "loss" not in losses:
        raise AgreedError(f"the loss_func must report its loss under {MAIN_LOSS!r}.")
    return losses


def routing_tally(models: ModelProvider) -> torch.Tensor:
    """Returns all ranks' routers' counts on the device, or an empty tensor. Every rank must call it."""
    if not (tallies := [stage.routing.tally for stage in models.stages if stage.routing]):
        return torch.empty(0)
    tally = torch.stack(tallies).sum(0)
    dist.all_reduce(tally)
    return tally


def clear_routing(models: ModelProvider) -> None:
    for stage in models.stages:
        if stage.routing:
            stage.routing.clear()


def with_parts(losses: dict[str, float], tally: torch.Tensor, models: ModelProvider) -> dict[str, float]:
    """Adds the figures of the routers' `tally`, and makes `loss` the whole of what is minimised."""
    coefficients = models.objective.coefficients
    if len(tally):
        losses = losses | routing_metrics(tally, models.architecture.sizes, "z_loss" in coefficients)
    if not coefficients:
        return losses
    # A depth of prediction that no sample is long enough for has no value.
    parts = [weight * losses.get(name, 0) for name, weight in coefficients.items()]
    return {models.objective.loss_name: losses["loss"]} | losses | {"loss": losses["loss"] + float(np.nansum(parts))}
