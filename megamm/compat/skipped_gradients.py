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
