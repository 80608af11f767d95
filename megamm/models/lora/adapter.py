"""LoRA: low-rank factors beside the stock weights, in PEFT's shapes. The stock modules keep their names."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from megamm.families.mixtures import weights_inputs
from megamm.kernels.grouped import Groups, grouped_linear
from megamm.models.lora.token_rows import ROWS, attach_rows


class Factors(NamedTuple):
    rank: int
    alpha: float


@dataclass(frozen=True)
class Lora:
    targets: Mapping[str, Factors]  # by the name of the adapted weight
    whole: frozenset[str] = frozenset()  # the tensors that train in full beside them
    dropout: float = 0.0
    rank_stabilised: bool = False
    token_rows: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # the ids that train, by their table's path

    def scale(self, weight: str) -> float:
        rank, alpha = self.targets[weight]
        return alpha / (rank**0.5 if self.rank_stabilised else rank)

    @functools.cached_property
    def factors(self) -> dict[str, tuple[str, str]]:
        """Maps the name of each factor to its weight, and to "A" or "B"."""
        return {f"{weight}_lora.{side}": (weight, side) for weight in self.targets for side in "AB"}

    @functools.cached_property
    def row_names(self) -> frozenset[str]:
        return frozenset(f"{table}.{ROWS}" for table in self.token_rows)

    def attach(self, model: nn.Module) -> None:
        for table, ids in self.token_rows.items():
            attach_rows(model.get_submodule(table), len(ids))
        for weight, (rank, _) in self.targets.items():
            path, _, leaf = weight.rpartition(".")
            module = model.get_submodule(path)
            shape, is_flipped = as_peft_sees(module, module.get_parameter(leaf)).shape, weights_inputs(module)
            adapter = Adapter(shape, rank, self.scale(weight), self.dropout, is_flipped)
            module.add_module(f"{leaf}_lora", adapter)


class Adapter(nn.Module):
    """Of a matrix: A [r, in] and B [out, r]. Of E experts' matrices: A [E * r, in] and B [out, r * E]."""

    def __init__(self, shape: torch.Size, rank: int, scale: float, dropout: float, is_flipped: bool) -> None:
        """With `is_flipped`, the experts' matrices are transposed without PEFT's knowing, and so is B @ A."""
        super().__init__()
        *experts, outputs, inputs = shape
        self.rank, self.scale, self.dropout, self.is_flipped = rank, scale, dropout, is_flipped
        self.is_on = True
        self.A = nn.Parameter(torch.empty(rank * math.prod(experts), inputs, device="meta"))
        self.B = nn.Parameter(torch.empty(outputs, len(self.A), device="meta"))

    def forward(self, x: torch.Tensor, groups: Groups | None = None) -> torch.Tensor:
        """Returns the update for `x`. `groups` says which of its rows are each expert's."""
        if groups is None:
            return F.linear(self.narrowed(x), self.B)
        x = self._dropped(x)
        down, up = by_expert(self.A, self.B, self.rank)
        if self.is_flipped:
            down, up = up.mT.contiguous(), down.mT
        return grouped_linear(grouped_linear(x, down, groups) * self.scale, up.contiguous(), groups)

    def narrowed(self, x: torch.Tensor) -> torch.Tensor:
        """Returns what B multiplies, [..., r]."""
        return F.linear(self._dropped(x), self.A) * self.scale

    def _dropped(self, x: torch.Tensor) -> torch.Tensor:
        return F.dropout(x, self.dropout, self.training) if self.dropout else x


@contextlib.contextmanager
def adapters_off(adapters: Sequence[Adapter]) -> Iterator[None]:
    for adapter in adapters:
        adapter.is_on = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.is_on = True


def as_peft_sees(module: nn.Module, weight: torch.Tensor) -> torch.Tensor:
    """Returns the view of a module's weight to which PEFT adds B @ A. The view of that view is the weight again."""
    return weight.mT if getattr(module, "is_transposed", False) else weight


def by_expert(a: torch.Tensor, b: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the factors as [E, r, in] and [E, out, r]."""
    return a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).permute(2, 0, 1)


def apply_adapters(model: nn.Module) -> None:
    """Makes the linear layers add their adapters. The experts, and those marked so, look for theirs themselves."""
    for linear in model.modules():
        if hasattr(linear, "weight_lora") and not hasattr(linear, "adds_adapter"):
            linear.forward = functools.partial(_adapted, linear.forward, linear.weight_lora)


def _adapted(stock: Callable[..., torch.Tensor], adapter: Any, x: torch.Tensor) -> torch.Tensor:
    if not adapter.is_on:
        return stock(x)
    return adapter(x) + stock(x)  # in this order, so that a recomputation can stop before the large matmul
