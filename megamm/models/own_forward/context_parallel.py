"""Context parallelism for a layer that keeps its own code.

Inside a layer, a rank holds one run of a sample's tokens. A mixer gets all tokens, so its masks and positions stay as
they are. Where it is a sum over heads, each rank computes only its share of those. Any other runs whole on every rank.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from megamm.models.own_forward.recompute import recomputed
from megamm.models.own_forward.rung import TokenCuts, kind_of
from megamm.models.own_forward.trace import Call, first_of, hidden_of, stock_name, with_first, with_hidden

from megatron.core.tensor_parallel import mappings


def cut_call(layer: nn.Module, call: Call, cuts: TokenCuts, places: torch.Tensor) -> Call:
    """Returns a layer's arguments for the tokens at those places."""
    axes, length = cuts.side_inputs.get(stock_name(layer), {}), hidden_of(call).shape[cuts.axis]

    def cut(key: int | str, value: Any) -> Any:
        has_tokens = key in axes and value is not None and value.shape[axes[key]] == length
        return value.index_select(axes[key], places) if has_tokens else value

    args, kwargs = with_hidden(call, hidden_of(call).index_select(cuts.axis, places))
    return tuple(cut(*pair) for pair in enumerate(args)), {name: cut(name, value) for name, value in kwargs.items()}


class TokenSharing:
    """Takes the place of one layer's `forward`. With `recomputes`, the layer keeps only this rank's tokens."""

    def __init__(
        self,
        layer: nn.Module,
        cuts: TokenCuts,
        shared: Collection[nn.Module],  # the mixers that compute only this rank's heads
        group: dist.ProcessGroup,
        recomputes: bool,
    ) -> None:
        self._stock, self._cuts, self._group, self._recomputes = layer.forward, cuts, group, recomputes
        self._layer = layer
        self._length = 0  # of the sample that is in the layer
        for name, child in layer.named_children():
            if kind_of(name, child) in cuts.mixers:
                child.forward = functools.partial(self._mix, child.forward, child in shared)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden, axis = hidden_of((args, kwargs)), self._cuts.axis
        length = hidden.shape[axis]
        args, kwargs = cut_call(self._layer, (args, kwargs), self._cuts, self._places(length, hidden.device))
        run = functools.partial(self._run, length, **kwargs)
        output = recomputed(run, *args) if self._recomputes else run(*args)
        return with_first(output, self._gathered(first_of(output), axis, length))

    def _run(self, length: int, /, *args: Any, **kwargs: Any) -> Any:
        self._length = length
        return self._stock(*args, **kwargs)

    def _mix(self, stock: Callable[..., Any], is_shared: bool, /, *args: Any, **kwargs: Any) -> Any:
        own = hidden_of((args, kwargs))
        args, kwargs = with_hidden((args, kwargs), self._gathered(own, 1, self._length))
        whole = first_of(output := stock(*args, **kwargs))
        if not is_shared:
            return with_first(output, whole.index_select(1, self._places(self._length, whole.device)))
        padded = torch.arange(own.shape[1] * self._group.size(), device=own.device).clamp(max=self._length - 1)
        rows = whole.index_select(1, padded).movedim(1, 0).contiguous()
        total = mappings.reduce_scatter_to_sequence_parallel_region(rows, group=self._group)
        return with_first(output, total.movedim(0, 1).clone(memory_format=torch.contiguous_format))

    def _places(self, length: int, device: torch.device) -> torch.Tensor:
        """The last ranks repeat the last token as padding, since a row of zeros may give a NaN."""
        width = -(-length // self._group.size())
        return (torch.arange(width, device=device) + self._group.rank() * width).clamp(max=length - 1)

    def _gathered(self, own: torch.Tensor, axis: int, length: int) -> torch.Tensor:
        rows = mappings.gather_from_sequence_parallel_region(own.movedim(axis, 0).contiguous(), group=self._group)
        return rows[:length].movedim(0, axis).clone(memory_format=torch.contiguous_format)
