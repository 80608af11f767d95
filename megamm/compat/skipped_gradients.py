"""Lets Megatron's overlapped gradient reduction cope with parameters that a micro-batch does not use."""

from collections.abc import Iterable

import torch

from megatron.core.distributed import DistributedDataParallel


def reduce_after_backward(model: torch.nn.Module, parameters: Iterable[torch.nn.Parameter]) -> None:
    """Takes the buckets of `parameters` out of the overlap.

    Megatron starts a bucket's reduction when all its gradients have arrived. On a rank with only text the
    tower's never do, and the job would hang. A bucket that hears of no gradient stays in its first-batch
    mode, in which Megatron reduces it after the backward pass, in the same order on every rank.
    """
    if not isinstance(model, DistributedDataParallel):
        return
    for parameter in parameters:
        if parameter.requires_grad:
            model.param_to_bucket_group[parameter].register_grad_ready = lambda *args, **kwargs: None


def reduce_when_finalized(model: DistributedDataParallel, parameters: Iterable[torch.nn.Parameter]) -> None:
    """Keeps the schedule from reducing the buckets of `parameters`, whose gradients come only after it has ended.

    The interleaved schedule starts the reduction of all of a chunk's buckets itself. It is handed this method when
    training starts, so call this before that, and `reduce_after_backward` too.
    """
    late = {model.param_to_bucket_group[parameter] for parameter in parameters}

    def start_grad_sync(*_: object) -> None:
        for buckets in model.bucket_groups + model.expert_parallel_bucket_groups:
            if buckets not in late:
                buckets.start_grad_sync()

    model.start_grad_sync = start_grad_sync
