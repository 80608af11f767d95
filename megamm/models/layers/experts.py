"""Prepares the mixtures of experts anywhere in a stock model. Their routers keep their own code."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from megamm.config.overlap import OverlapFlags
from megamm.families.family import Family
from megamm.families.mixtures import find_mixtures, weights_inputs
from megamm.models.layers.routing import watch_router
from megamm.models.layers.shared_experts import SharedExperts
from megamm.parallel.experts import dispatch_tokens, shard_experts
from megamm.parallel.layout import Layout
from megamm.parallel.pieces import Cut
from megamm.parallel.shared_rows import share_rows

_DTYPES = {"fp32": torch.float32, "fp64": torch.float64}
_NO_OVERLAP = OverlapFlags()


def prepare_experts(
    model: nn.Module,
    family: Family,
    group: dist.ProcessGroup,
    layout: Layout,
    router_dtype: str | None = None,
    sharing: dist.ProcessGroup | None = None,
    overlap: OverlapFlags = _NO_OVERLAP,
) -> dict[nn.Parameter, Cut]:
    """Deals the experts of `model`, which has no weights yet, to the expert-parallel `group`. Returns the cuts.

    The ranks of `group` must call each block equally often. Within `Routing.watching`, the routers add their losses
    and count their tokens. A tower's experts stay as they are, because ranks differ in whether they run it.
    The ranks of `sharing` route the same tokens.
    """
    cuts: dict[nn.Parameter, Cut] = {}
    for mixture in find_mixtures(model):
        if family.component_of(mixture.path) != "language":
            continue
        if weights_inputs(mixture.experts):
            mixture.block.forward = functools.partial(_with_chosen_rows, mixture.block)
        meanwhile = None
        if overlap.shared_experts and group.size() > 1 and (shared := mixture.shared) is not None:
            meanwhile = SharedExperts(mixture.block, shared).run
        dispatch_tokens(mixture.experts, group, not layout.fsdp, overlap.experts, meanwhile)
        if sharing is not None:
            share_rows(mixture.experts, sharing)
        if (router := mixture.router) is not None:
            if router_dtype:
                router.forward = functools.partial(_route_in, _DTYPES[router_dtype], router.forward)
            watch_router(mixture)
        if layout.ep.size * layout.tp.size > 1:
            cuts |= shard_experts(mixture.experts, group)
    return cuts


def _with_chosen_rows(block: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Runs a block that would give each expert all rows, with those that have not chosen it set to zero."""
    rows = hidden_states.flatten(0, -2)
    scores, logits = block.router(rows)
    chosen = logits.topk(block.top_k).indices
    return block.shared_expert(rows) + block.experts(rows, chosen, scores.gather(1, chosen)), logits


def _route_in(dtype: torch.dtype, stock: Callable[..., Any], rows: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    with _LinearIn(dtype):
        return stock(rows.to(dtype), *args, **kwargs)


class _LinearIn(TorchFunctionMode):
    """Widens the operands of a router's matmul, whatever its own code has cast them to."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear:
            args = [x if x is None else x.to(self.dtype) for x in args]
        return function(*args, **(kwargs or {}))
