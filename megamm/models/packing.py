"""What the layers must know of a micro-batch, and how it reaches them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from megamm.models.layers.cache import Cache
from megamm.models.layers.residual import summed
from megamm.parallel.token_split import Span, TokenSplit


@dataclass(frozen=True)
class Packing:
    """Travels through the stock decoder's `**kwargs`, so a recomputed layer gets its own micro-batch's again."""

    split: TokenSplit
    cp_group: dist.ProcessGroup | None = None
    cp_comm_type: str = "all_gather"
    recompute: bool = False
    two_way: Sequence[Span] = ()  # tokens that also see each other ahead
    additions: Mapping[int, torch.Tensor] = field(default_factory=dict)  # to the output of these layers (deepstack)
    predicting: torch.Tensor | None = None  # the only rows that are read after the last layer
    masks: dict[Any, Any] = field(default_factory=dict)  # and what kernels take in their place; shared by layers
    cache: Cache | None = None  # while generating. `split` then has only the new prompts, which other rows follow.

    @property
    def across_ranks(self) -> bool:
        return self.cp_group is not None and self.cp_group.size() > 1

    @property
    def lengths_with_padding(self) -> list[int]:
        """Returns the samples' lengths. Without context parallelism, the padding is one more sample."""
        return [*self.split.lengths, self.split.padding] if self.split.padding else list(self.split.lengths)


def follow_packing(layer: nn.Module, index: int, blocks: Sequence[nn.Module]) -> None:
    """Hands the packing on to `blocks`, which the stock layer would not, and makes the layer's addition.

    Both happen inside `forward`, which is what recomputation repeats.
    """
    current: list[Packing] = []

    def forward(stock: Callable[..., torch.Tensor], *args: Any, packing: Packing, **kwargs: Any) -> torch.Tensor:
        current.append(packing)
        try:
            hidden = stock(*args, packing=packing, **kwargs)
        finally:
            current.pop()
        return summed(hidden) + packing.additions[index] if index in packing.additions else hidden

    def hand_on(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, {**kwargs, "packing": current[-1]}

    layer.forward = functools.partial(forward, layer.forward)
    for block in blocks:
        block.register_forward_pre_hook(hand_on, with_kwargs=True)


def skip_unscored_rows(mlp: nn.Module) -> None:
    """Runs the last layer's MLP on scored rows alone. No later token sees its output, so the others need none."""

    def forward(stock: Callable[..., torch.Tensor], hidden: torch.Tensor, *, packing: Packing) -> torch.Tensor:
        if (rows := packing.predicting) is None:
            return stock(hidden)
        return torch.zeros_like(hidden).index_copy(1, rows, stock(hidden.index_select(1, rows)))

    mlp.forward = functools.partial(forward, mlp.forward)
