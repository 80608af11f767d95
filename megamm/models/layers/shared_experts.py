"""Runs a block's shared experts while its tokens travel to the routed ones, wherever its stock code calls them."""

from typing import Any

import torch
from torch import nn

from megamm.errors import UserError
from megamm.models.layers.reshaped import is_reshaped


class SharedExperts:
    """A call after the routed experts gets the finished result. One before them gets a tensor that `run` fills."""

    def __init__(self, block: nn.Module, shared: nn.Module) -> None:
        self._name, self._block, self._shared = type(block).__name__, block.forward, shared.forward
        self._input: Any = None
        self._output: torch.Tensor | None = None
        block.forward, shared.forward = self._run_block, self._result

    def run(self) -> None:
        if self._input is None:  # The routed experts are called from outside the block, to keep ranks in step.
            return
        output = self._shared(self._input)
        self._output = output if self._output is None else self._output.copy_(output)

    def _run_block(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self._input = hidden_states.contiguous()
        try:
            return self._block(self._input, *args, **kwargs)
        finally:
            self._input = self._output = None

    def _result(self, rows: torch.Tensor) -> torch.Tensor:
        if self._input is None or not is_reshaped(rows, self._input):
            raise UserError(
                f"--moe-shared-expert-overlap: the shared experts of {self._name} do not take its input. Remove it."
            )
        if self._output is None:  # Code that read it too early would make the loss NaN.
            self._input, self._output = rows, torch.full_like(rows, torch.nan)
            return self._output
        return self._output.view(rows.shape)
