"""Which of a model's parameters Muon updates, and the matrices that each is made of."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from megamm.families.mixtures import find_mixtures, is_experts, is_transposed

# A weight of two dimensions with another name is no linear map, but for example the taps of a convolution.
_PROJECTION = re.compile(r"^weight$|(proj|projection)_weight$")


class Matrix(NamedTuple):
    """`rows` and `columns` are places in the whole parameter, or in its entry `expert` if it is a stack."""

    rows: range
    columns: range
    expert: int | None = None
    is_transposed: bool = False  # [in, out]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def outputs_and_inputs(self) -> tuple[int, int]:
        return (len(self.columns), len(self.rows)) if self.is_transposed else self.shape

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        rows, columns = (slice(side.start, side.stop, side.step) for side in (self.rows, self.columns))
        return (whole if self.expert is None else whole[self.expert])[rows, columns]


def muon_matrices(model: nn.Module, head: str, skip_routers: bool) -> dict[str, list[Matrix]]:
    """Returns them by their parameter's name. `model` is whole, and `head` is the path of its head."""
    left_out = [model.get_submodule(head), *(x for x in model.modules() if isinstance(x, nn.Embedding))]
    if skip_routers:
        left_out += [mixture.router for mixture in find_mixtures(model) if mixture.router is not None]
    to_adam = {parameter for module in left_out for parameter in module.parameters()}
    found = {}
    for path, module in model.named_modules():
        for leaf, parameter in module.named_parameters(recurse=False):
            if parameter not in to_adam and (matrices := list(_matrices(module, path, leaf, parameter.shape))):
                found[f"{path}.{leaf}" if path else leaf] = matrices
    return found


def _matrices(module: Any, path: str, leaf: str, shape: torch.Size) -> Iterator[Matrix]:
    if path.endswith("_lora"):
        yield from _factors(leaf, shape, module.rank)
    elif is_experts(module) or type(module).__name__.endswith("Experts"):
        if len(shape) == 3:  # Their biases have two dimensions.
            rows, columns, transposed = range(shape[1]), range(shape[2]), is_experts(module) and is_transposed(module)
            yield from (Matrix(rows, columns, expert, transposed) for expert in range(shape[0]))
    elif len(shape) == 2 and _PROJECTION.search(leaf) and "Norm" not in type(module).__name__:
        transposed = isinstance(module, Conv1D) or leaf.endswith("input_projection_weight")
        yield Matrix(range(shape[0]), range(shape[1]), is_transposed=transposed)


def _factors(side: str, shape: torch.Size, rank: int) -> Iterator[Matrix]:
    """Yields each expert's part of a LoRA factor, as PEFT lays them out. A linear layer counts as one expert."""
    rows, columns = range(shape[0]), range(shape[1])
    if side == "A":
        yield from (Matrix(rows[start : start + rank], columns) for start in rows[::rank])
    else:
        experts = len(columns) // rank
        yield from (Matrix(rows, columns[expert::experts]) for expert in range(experts))
