"""Divides the work of a layer's experts among tensor-parallel ranks that all hold, and have routed, every token."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from megatron.core.tensor_parallel import mappings


def share_rows(experts: Any, group: dist.ProcessGroup) -> None:
    """Has each rank give the experts one run of the rows. Their gradients are then a sum over the ranks."""
    experts.forward = functools.partial(_forward, experts.forward, group)


def _forward(
    run: Callable[..., torch.Tensor],
    group: dist.ProcessGroup,
    hidden_states: torch.Tensor,  # [S, H]
    top_k_index: torch.Tensor,  # [S, k]
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    length = len(hidden_states)
    width = -(-length // group.size())
    # The last ranks repeat the last row, and what comes of that is dropped.
    places = (torch.arange(width, device=hidden_states.device) + group.rank() * width).clamp(max=length - 1)
    rows, weights = (
        mappings.copy_to_tensor_model_parallel_region(x, group=group).index_select(0, places)
        for x in (hidden_states, top_k_weights)
    )
    own = run(rows, top_k_index[places], weights)
    whole = mappings.gather_from_sequence_parallel_region(own, tensor_parallel_output_grad=False, group=group)
    return whole[:length].clone()  # The layer may write to it, which autograd forbids for the original.
