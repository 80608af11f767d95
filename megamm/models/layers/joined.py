"""Linear layers that read the same input, run as one matmul: Q, K and V, or the MLP's gate and up.

Each keeps its own parameter under its stock name, so checkpoints, exports and the optimizer see nothing new. The
matmul needs only that their weights, and their gradients, lie side by side.
"""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn

from megamm.kernels.choice import Fp8
from megamm.kernels.linear import joined_linear
from megamm.models.layers.reshaped import is_reshaped
from megamm.parallel.overlapped_linear import Operands

from megatron.core.utils import ensure_params_ready


class JoinedProjections:
    """`names` are in the order of the output's columns, and `widths` are theirs."""

    def __init__(self, block: nn.Module, names: Collection[str], in_place: bool, fp8: Fp8 | None) -> None:
        # Megatron's buffers of weights and of gradients hold a model's parameters from the last to the first.
        self.names = tuple(name for name, _ in reversed(list(block.named_children())) if name in names)
        self._linears: list[Any] = [block.get_submodule(name) for name in self.names]
        self.widths = tuple(len(linear.weight) for linear in self._linears)
        self.block, self._in_place, self._fp8 = block, in_place, fp8
        self.ahead: tuple[torch.Tensor, torch.Tensor] | None = None  # the next call's input and its matmul, if known

    def operands(self) -> Operands:
        # The layers are read and not called, so no hook waits for their parameters.
        ensure_params_ready(parameter for linear in reversed(self._linears) for parameter in linear.parameters())
        return Operands([linear.weight for linear in self._linears], self._bias())

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows, ahead, self.ahead = x.reshape(-1, x.shape[-1]), self.ahead, None
        if ahead is not None and is_reshaped(rows, ahead[0]):
            output = ahead[1]
        else:
            output = joined_linear(rows, *self.operands(), self._in_place, self._fp8)
        if any(hasattr(linear, "weight_lora") and linear.weight_lora.is_on for linear in self._linears):
            self._add_adapters(rows, output)
        return output.view(*x.shape[:-1], sum(self.widths))

    def allocate(self, device: torch.device) -> None:
        """Gives the weights, which are on the meta device, one block of zeros."""
        like = self._linears[0].weight
        block = torch.zeros(sum(self.widths), like.shape[1], dtype=like.dtype, device=device)
        for linear, rows in zip(self._linears, block.split(self.widths), strict=True):
            linear.weight = nn.Parameter(rows.data, like.requires_grad)

    def _bias(self) -> torch.Tensor | None:
        biases = [linear.bias for linear in self._linears]
        return None if biases[0] is None else torch.cat(biases)

    def _add_adapters(self, rows: torch.Tensor, output: torch.Tensor) -> None:
        """Adds all the adapters in one matmul, with their second factors on a diagonal."""
        narrow, factors = [], []
        for linear, width in zip(self._linears, self.widths, strict=True):
            if (adapter := getattr(linear, "weight_lora", None)) is None:
                factors.append(rows.new_empty(width, 0))
            else:
                narrow.append(adapter.narrowed(rows))
                factors.append(adapter.B)
        output.addmm_(torch.cat(narrow, 1), torch.block_diag(*factors).T)


def can_join(block: nn.Module, names: Iterable[str]) -> bool:
    """Returns whether they are alike, and no hook changes an output, as when tensor-parallel ranks share a KV head."""
    linears: list[Any] = [block.get_submodule(name) for name in names]
    plain = all(type(linear) is nn.Linear and not linear._forward_hooks for linear in linears)
    return plain and len({(linear.weight.requires_grad, linear.bias is None) for linear in linears}) == 1
