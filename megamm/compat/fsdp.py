"""Replaces the wrapper behind `--use-torch-fsdp2`.

Megatron's shards a model that is already whole in memory, on a CUDA mesh, parents before children, and never
divides gradients by the token count. It has one mesh, so Megatron refuses expert parallelism with it. megamm shards
on the meta device (models/sharding.py), so this one only tells FSDP where a step ends, and hands the gradients to
Megatron's optimizer.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, Self
from unittest import mock

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

import megatron.core.optimizer.clip_grads as clip_grads
import megatron.training.training as megatron_training
from megatron.core.distributed.data_parallel_base import _BaseDataParallel
from megatron.core.distributed.torch_fully_sharded_data_parallel import TorchFullyShardedDataParallel
from megatron.training.config.container import PretrainConfigContainer

_VALIDATE_WRAPPER = PretrainConfigContainer._validate_ddp_config


class ShardedModel(TorchFullyShardedDataParallel):
    def __init__(self, config: Any, ddp_config: Any, module: torch.nn.Module, **_: Any) -> None:
        _BaseDataParallel.__init__(self, config=config, module=module)
        ddp_config.finalize()
        self.ddp_config = ddp_config
        self.trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._units = [unit for unit in module.modules() if isinstance(unit, FSDPModule)]  # the root first
        config.no_sync_func = self.no_sync

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Surrounds all of a step's micro-batches but the last. Their gradients stay within each replica."""
        root = self._units[0]
        root.set_requires_all_reduce(False)
        if torch.__version__ < "2.16":  # It needs the same gradients each time, and the projector's may come later.
            root.set_requires_all_reduce(True, recurse=False)
        root.set_reshard_after_backward(self.ddp_config.reshard_after_forward)
        try:
            yield
        finally:
            root.set_requires_all_reduce(True)
            root.set_reshard_after_backward(True)  # So no gathered copy outlives the optimizer's step.

    def train(self, mode: bool = True) -> Self:
        """Also drops what validation has left gathered, having had no backward pass."""
        for unit in self._units:
            unit.reshard()
        return super().train(mode)

    def zero_grad_buffer(self) -> None:
        for parameter in self.trained:
            parameter.grad = None
            vars(parameter).pop("main_grad", None)

    def finish_grad_sync(self, force_all_reduce: bool = False) -> None:
        for parameter in self.trained:
            if parameter.grad is None:  # As under Megatron's DDP, an unused parameter gets a zero gradient.
                parameter.grad = torch.zeros_like(parameter)
            vars(parameter)["main_grad"] = parameter.grad

    def scale_gradients(self, scaling_factor: torch.Tensor) -> None:
        for parameter in self.trained:
            vars(parameter)["main_grad"].to_local().mul_(scaling_factor)

    def load_state_dict(self, state_dict: dict[str, Any], strict: bool = True) -> None:
        self.module.load_state_dict(state_dict, strict=strict)


def use_presharded_fsdp() -> None:
    megatron_training.torch_FSDP = ShardedModel
    clip_grads.get_data_parallel_group_if_dtensor = _group_of_shards


@contextlib.contextmanager
def experts_allowed(args: Any) -> Iterator[None]:
    """Hides expert parallelism under FSDP from `validate_args`, and from then on from the run config's own check."""
    PretrainConfigContainer._validate_ddp_config = _validate_wrapper
    if not args.use_torch_fsdp2 or args.expert_model_parallel_size == 1:
        yield
        return
    with mock.patch.object(args, "expert_model_parallel_size", 1):
        yield
    args.high_priority_stream_groups = [*args.high_priority_stream_groups, "ep_dp"]  # as it would have added


def _validate_wrapper(run: Any) -> None:
    with mock.patch.object(run.model.transformer, "expert_model_parallel_size", 1):  # It reads this only to refuse.
        _VALIDATE_WRAPPER(run)


def _group_of_shards(tensor: torch.Tensor, group: Any = None) -> Any:
    """Returns the group over which a tensor is sharded. Megatron's version fails on hybrid sharding's 2-D mesh."""
    return tensor.device_mesh.get_group("shard") if isinstance(tensor, DTensor) else None
