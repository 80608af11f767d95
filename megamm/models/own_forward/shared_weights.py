"""Weights that several layers share, under pipeline parallelism.

The first stage holds them, and sends them along with each micro-batch. Their gradients come back as any side input's
do, so there is one copy to update, to count in the norm and to save.
"""

from collections import defaultdict
from typing import Any

import torch

type Slots = tuple[tuple[str, ...], ...]  # for each shared parameter, all its names


def shared_slots(model: Any, layers: str) -> Slots:
    """Returns those of the parameters that have several names, one of which is in a layer."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    return tuple(tuple(x) for x in names.values() if len(x) > 1 and any(name.startswith(f"{layers}.") for name in x))


def lend(model: Any, slots: Slots, weights: list[torch.Tensor]) -> None:
    """Puts the weights that came with a micro-batch in the places of a stage that holds none of them."""
    for names, weight in zip(slots, weights, strict=True):
        for path, _, leaf in (name.rpartition(".") for name in names):
            vars(model.get_submodule(path))[leaf] = weight
