"""Keeps the later pipeline stages' copies of the towers in step with the first stage's.

Megatron knows only the first stage's. So the optimizer's state, the gradient norm and checkpoints have each tensor
once, and the copies cannot drift.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._utils import _flatten_dense_tensors, _take_tensors, _unflatten_dense_tensors

from megamm.parallel.layout import Layout

BUCKET_BYTES = 2**27  # of the flat copy that one collective carries


def give_gradient_buffers(parameters: Sequence[nn.Parameter], dtype: torch.dtype) -> None:
    """Has a copy add its gradients up in a `main_grad`, as Megatron has the first stage do."""
    for parameter in parameters:
        vars(parameter)["main_grad"] = torch.zeros_like(parameter, dtype=dtype)
        parameter.register_post_accumulate_grad_hook(_accumulate)


def _accumulate(parameter: Any) -> None:
    parameter.main_grad.add_(parameter.grad)
    parameter.grad = None


def broadcast_weights(weights: Sequence[torch.Tensor], pipeline: dist.ProcessGroup) -> None:
    """Gives each stage the first one's values."""
    first = dist.get_global_rank(pipeline, 0)
    _in_buckets(weights, lambda flat: dist.broadcast(flat, first, pipeline), receives=pipeline.rank() > 0)


def reduce_gradients(parameters: Sequence[nn.Parameter], pipeline: dist.ProcessGroup) -> None:
    """Adds each stage's gradients to the first one's, and leaves the copies with zeros."""
    first, gradients = dist.get_global_rank(pipeline, 0), [vars(x)["main_grad"] for x in parameters]
    _in_buckets(gradients, lambda flat: dist.reduce(flat, first, group=pipeline), receives=pipeline.rank() == 0)
    if pipeline.rank() > 0:
        torch._foreach_zero_(gradients)


@torch.no_grad()
def _in_buckets(tensors: Sequence[torch.Tensor], collective: Callable[[torch.Tensor], object], receives: bool) -> None:
    for bucket in _take_tensors(tensors, BUCKET_BYTES):
        collective(flat := _flatten_dense_tensors(bucket))
        if receives:
            torch._foreach_copy_(bucket, _unflatten_dense_tensors(flat, bucket))


def across_stages_and_replicas(layout: Layout, timeout: timedelta) -> dist.ProcessGroup:
    """Returns a new group of the ranks that have this one's local rank. Every rank must call it."""
    local_ranks, ranks = layout.tp.size * layout.cp.size, dist.get_world_size()
    members = [list(range(first, ranks, local_ranks)) for first in range(local_ranks)]
    group, _ = dist.new_subgroups_by_enumeration(members, timeout)
    assert isinstance(group, dist.ProcessGroup)
    assert group.rank() == layout.pp.rank * layout.dp.size + layout.dp.rank, "Megatron numbers ranks by PP last"
    return group
