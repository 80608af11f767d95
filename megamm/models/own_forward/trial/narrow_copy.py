"""A random copy of a model that is small enough to try on a CPU."""

import copy
from typing import Any

import torch
from torch import nn

from megamm.errors import UserError
from megamm.families.narrowing import narrow
from megamm.families.skeleton import build_random, build_skeleton
from megamm.models.own_forward.architecture import keep_score_caps

_SMALL, _TOO_LARGE = 30_000_000, 800_000_000  # parameters


def narrow_config(config: Any, parameters: int, ranks: int = 2) -> Any:
    """A model that has few `parameters` stays as it is. `ranks` divide the heads and the experts of any other."""
    if parameters <= _SMALL:
        return copy.deepcopy(config)
    config = narrow(config, ranks)
    if build_skeleton(config).num_parameters() > _TOO_LARGE:
        raise UserError("its sizes have unknown names, so no small copy of it can be tried")
    return config


@torch.no_grad()
def random_copy(config: Any) -> Any:
    """Returns the model with weights under which each part matters. Its own start with zeros, or with tiny matrices."""
    model = build_random(config, experts_implementation="eager")
    keep_score_caps(model)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if name == "weight" and isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
                parameter.normal_(std=0.5 * parameter[0].numel() ** -0.5)
            elif parameter.is_floating_point():
                parameter += torch.randn_like(parameter).mul_(0.05)
    for name, parameter in model.named_parameters():
        if name.endswith("q_norm.weight"):  # Some leave the scores' scale to it, and would saturate their softmax.
            parameter *= 0.25
    return model


def agree(ours: torch.Tensor, wanted: torch.Tensor) -> bool:
    return ours.shape == wanted.shape and bool((ours - wanted).norm() <= 1e-4 * wanted.norm())


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
