"""`torch.cuda`, answering as an H100 would."""

import contextlib
from types import SimpleNamespace

import torch
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group
from torch.nn.attention import bias

from tests.support.emulated_gpu import streams
from tests.support.emulated_gpu.patching import replace
from tests.support.emulated_gpu.places import this_gpu
from tests.support.emulated_gpu.tally import MEMORY_QUERY, record

import megatron.core.tensor_parallel.random as megatron_random

CARD = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3", major=9, minor=0, total_memory=80 * 2**30, multi_processor_count=132
)
_FREE_MEMORY = 60 * 2**30
_CUDNN = 92800


def install():
    _answer_for_the_card()
    _use_emulated_streams()
    _share_the_hosts_generator()
    replace(torch.backends.cudnn, version=lambda: _CUDNN)
    # These two ask C++, which sees CPU tensors.
    replace(bias, can_use_flash_attention=_always(False), can_use_efficient_attention=_always(False))
    for module in (_fsdp_collectives, _fsdp_param_group):
        if hasattr(module, "record_grad_output_stream"):  # not in torch 2.11
            replace(module, record_grad_output_stream=_always(None))


def _always(answer):
    return lambda *args, **kwargs: answer


def _answer_for_the_card():
    index = this_gpu().index
    memory = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")
    replace(
        torch.cuda,
        is_available=_always(True),
        is_bf16_supported=_always(True),
        is_current_stream_capturing=_always(False),
        device_count=_always(8),
        current_device=_always(index),
        get_device_properties=_always(CARD),
        get_device_capability=_always((CARD.major, CARD.minor)),
        get_device_name=_always(CARD.name),
        mem_get_info=_memory_info,
        _exchange_device=_always(index),
        _maybe_exchange_device=_always(index),
        **dict.fromkeys(memory, _always(0)),
        **dict.fromkeys(("_lazy_init", "set_device", "empty_cache", "reset_peak_memory_stats"), _always(None)),
        _sleep=_always(None),
    )


def _memory_info(device=None):
    record(MEMORY_QUERY, "cudaMemGetInfo")
    return _FREE_MEMORY, CARD.total_memory


def _use_emulated_streams():
    torch.cuda.Stream = torch.Stream = streams.Stream
    torch.cuda.Event = torch.Event = streams.Event
    for module in (torch.cuda, torch.accelerator):
        replace(
            module,
            current_stream=streams.current_stream,
            set_stream=streams.set_stream,
            synchronize=streams.synchronize,
        )
    replace(torch.cuda, default_stream=streams.default_stream, stream=lambda one: one or contextlib.nullcontext())


def _share_the_hosts_generator():
    """Random numbers on the device come from the host's generator, whose state therefore stands for both."""

    def get_state(*args, **kwargs):
        return torch.get_rng_state()

    def set_state(state, *args, **kwargs):
        torch.set_rng_state(state)

    class Generator(torch._C.Generator):
        def __new__(cls, device="cpu"):
            return torch._C.Generator()

    torch.Generator = Generator
    seed = torch.default_generator.manual_seed
    replace(torch.cuda, get_rng_state=get_state, set_rng_state=set_state, manual_seed=seed, manual_seed_all=seed)
    replace(megatron_random, _get_cuda_rng_state=get_state, _set_cuda_rng_state=set_state)
