"""Makes Megatron's `pretrain()` run on a CPU by answering its CUDA calls with CPU equivalents.

`torch.cuda.is_available()` stays false, so other libraries still see the machine as it is.
"""

import contextlib
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.utils._device import _device_constructors

import megatron.core.tensor_parallel.random as megatron_random
import megatron.training.training as megatron_training
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer

_FACTORIES = ("tensor", "as_tensor", "empty", "zeros", "ones", "full", "arange")


class _Stream:
    """Work on a CPU is done when the call returns, so there is never anything to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.wait_stream = self.synchronize = self.wait = _do_nothing
        self.record_event = lambda: self


@functools.cache  # once in a process, as these wrap what they replace
def run_megatron_on_cpu() -> None:
    _redirect_tensors()
    _answer_cuda_calls()
    _skip_gpu_startup()
    _offload_to_copies()


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return create


def _redirect_tensors() -> None:
    _device_constructors()  # `with torch.device(...)` caches the factories; it must see the originals.
    for name in _FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))

    plain_type = torch.Tensor.type

    def cuda_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # Megatron's optimizers tell dtypes apart by names such as "torch.cuda.FloatTensor".
        result = plain_type(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    _replace(torch.Tensor, type=cuda_type, cuda=lambda self, *args, **kwargs: self)
    _replace(torch.nn.Module, cuda=lambda self, *args, **kwargs: self)


def _answer_cuda_calls() -> None:
    stream = _Stream()
    _replace(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),
        synchronize=_do_nothing,
        Stream=_Stream,
        current_stream=lambda *args: stream,
        stream=lambda *args: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: False,
        get_device_properties=lambda *args: SimpleNamespace(major=0, minor=0, name="cpu"),
        get_rng_state=lambda *args, **kwargs: torch.get_rng_state(),
        set_rng_state=lambda state, *args, **kwargs: torch.set_rng_state(state),
        manual_seed=torch.default_generator.manual_seed,
    )
    _replace(
        megatron_random,
        _get_cuda_rng_state=torch.cuda.get_rng_state,
        _set_cuda_rng_state=torch.cuda.set_rng_state,
    )


def _skip_gpu_startup() -> None:
    initialize = megatron_training.initialize_megatron

    def initialize_on_cpu(**kwargs: Any) -> Any:
        # Megatron builds its process groups only where it counts a device.
        with mock.patch.object(torch.cuda, "device_count", lambda: 1):
            return initialize(allow_no_cuda=True, **kwargs)

    _replace(megatron_training, initialize_megatron=initialize_on_cpu, report_memory=_do_nothing)


def _offload_to_copies() -> None:
    """The offloading optimizer sorts tensors by `is_cuda`. Here those that it pins stand for the host's."""
    sort = HybridDeviceOptimizer._get_sub_optimizer_param_groups

    def pin(tensor: torch.Tensor) -> torch.Tensor:
        vars(tensor)["pinned"] = True
        return tensor

    def sort_as_on_gpu(optimizer: Any, fraction: float) -> Any:
        is_cuda = property(lambda tensor: "pinned" not in vars(tensor))
        with mock.patch.multiple(torch.Tensor, is_cuda=is_cuda, pin_memory=pin):
            return sort(optimizer, fraction)

    _replace(HybridDeviceOptimizer, _get_sub_optimizer_param_groups=sort_as_on_gpu)


def _replace(owner: object, **attributes: Any) -> None:
    for name, value in attributes.items():
        getattr(owner, name)  # Fails loudly if a release renames it.
        setattr(owner, name, value)
