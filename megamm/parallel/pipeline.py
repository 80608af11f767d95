"""Pipeline parallelism: each stage keeps its own modules of the stock tree and drops the rest."""

from typing import Any

import torch
from torch import nn


class Elsewhere(nn.Module):
    """Stands in for a module of another stage. Layers keep their numbers, which models index by."""

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return hidden_states


def drop_modules(model: nn.Module, paths: list[str]) -> None:
    for path in sorted(paths, key=len, reverse=True):  # children first
        parent, _, name = path.rpartition(".")
        owner = model.get_submodule(parent)
        setattr(owner, name, None if isinstance(getattr(owner, name), nn.Parameter) else Elsewhere())
