"""Sees every operator: checks its operands' places, counts it, and marks its results."""

import threading

import torch
from torch._ops import HigherOrderOperator
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.emulated_gpu import attention, collectives, matmuls, races, streams
from tests.support.emulated_gpu.patching import unpatched, unseen
from tests.support.emulated_gpu.places import (
    DEVICE,
    HOST,
    PINNED,
    UNDECIDED,
    mark,
    names_gpu,
    on_device,
    place_of,
    place_of_storage,
    put,
    storage_of,
    tensors_in,
)
from tests.support.emulated_gpu.tally import LAUNCH, PAGEABLE_COPY, caller, record

_KERNELS = attention.KERNELS | matmuls.KERNELS
# The host needs their result, or its size.
_READS = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"}
_READS |= {"_unique", "_unique2", "unique_dim", "unique_consecutive"}
_INDEXING = {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_"}
_ANY_PLACE = {"set_", "is_same_size", "is_set_to", "_has_compatible_shallow_copy_type"}
_NO_HOST_SCALAR = {"cat", "stack", "index_select", "gather", "scatter", "scatter_", "_scaled_mm"}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_", "_unsafe_view"}
_NO_KERNEL |= {"unsafe_split", "squeeze_", "unsqueeze_", "transpose_", "t_", "detach_", "as_strided_"}
_NO_KERNEL |= _ANY_PLACE | {"_local_scalar_dense"}
_WRAPPERS = (DTensor, AsyncCollectiveTensor)
_MADE_OF_OPERATORS = ("torch_attn", "fsdp", "_c10d_functional")  # Any other namespace's operator is one launch.
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def install():
    run = threading.Thread.run

    def run_on_gpu(thread):
        with _Gpu():
            run(thread)

    threading.Thread.run = run_on_gpu
    _Gpu().__enter__()


class _Gpu(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if isinstance(op, HigherOrderOperator):
            return _run(op, op.name(), args, kwargs)
        if any(kind in _WRAPPERS for kind in types):  # They come back with their plain tensors.
            return NotImplemented
        if op.is_view or op.namespace == "profiler":
            return op(*args, **kwargs)
        name = op.overloadpacket.__name__
        if op.namespace == "c10d":
            return collectives.run(op, name, args, kwargs)
        if op.namespace in _MADE_OF_OPERATORS and any(map(on_device, tensors_in(args))):
            with self, races.waiting_by_itself():
                return op.redispatch(_CPU, *args, **kwargs)
        if name == "copy_":
            return _copy(*args, **kwargs)
        if name == "_foreach_copy_" and any(on_device(a) != on_device(b) for a, b in zip(*args[:2], strict=True)):
            for pair in zip(*args[:2], strict=True):
                _copy(*pair, *args[2:], **kwargs)
            return None
        return _run(op, name if op.namespace == "aten" else f"{op.namespace}::{name}", args, kwargs)


def _run(op, name, args, kwargs):
    operands = tensors_in((*args, *kwargs.values()))
    storages = [storage_of(operand) for operand in operands]
    places = [place_of_storage(storage) for storage in storages]
    on_host = [operand for operand, place in zip(operands, places, strict=True) if place in (HOST, PINNED)]
    place = _place_of_result(places, on_host)
    if names_gpu(kwargs.get("device")):
        place, kwargs = DEVICE, kwargs | {"device": torch.device("cpu")}
    if place == DEVICE:
        _check_host_operands(op, name, args, on_host)
        _wait_if_read(op, name, args, kwargs)
        if name not in _NO_KERNEL:
            record(LAUNCH, name)
    if place == DEVICE and name in _KERNELS:
        with unpatched():
            result = _KERNELS[name](op, *args, **kwargs)
    elif isinstance(op, HigherOrderOperator) or op.namespace != "aten":  # Its Python code gets unmarked tensors.
        with unpatched():
            result = op(*args, **kwargs)
    else:
        result = op(*args, **kwargs)
    for storage, before in zip(storages, places, strict=True):
        if before == UNDECIDED:
            mark(storage, place)
    made = []
    for tensor in tensors_in([result]):
        if (storage := storage_of(tensor)) is not None and id(storage) not in map(id, storages):
            storage.place = place
            made.append(tensor)
    if name not in _ANY_PLACE:
        races.kernel(op, name, args, kwargs, made, on_gpu=place != HOST)
    return result


def _place_of_result(places, on_host):
    if DEVICE in places:
        return DEVICE
    if UNDECIDED in places:
        return HOST if any(operand.dim() for operand in on_host) else UNDECIDED
    return HOST if on_host else UNDECIDED


def _check_host_operands(op, name, args, strays):
    """CUDA takes a scalar from the host, and indices."""
    if name in _ANY_PLACE:
        return
    if name in _INDEXING and on_device(args[0]):
        strays = [stray for stray in strays if not any(stray is index for index in args[1])]
    for stray in strays:
        is_written = name.endswith("_") and stray is args[0]
        if stray.dim() or is_written or name in _NO_HOST_SCALAR:
            raise RuntimeError(f"Expected all tensors to be on the same device: {op} at {caller()}")


def _wait_if_read(op, name, args, kwargs):
    if name in _READS:
        streams.wait("item" if name == "_local_scalar_dense" else name)
    elif op is torch.ops.aten.repeat_interleave.Tensor and kwargs.get("output_size") is None:
        streams.wait(name)
    elif name in _INDEXING:
        indices = tensors_in(args[1])
        fills = len(args) > 2 and len(indices) == 1 and not on_device(args[2])  # which masked_fill_ does
        for index in indices:
            if not on_device(index):
                streams.wait("index from the host")
            elif index.dtype == torch.bool and not fills:
                streams.wait("boolean index")


def _copy(destination, source, non_blocking=False):
    if place_of(source) == PINNED and on_device(destination):
        streams.read_back(source)
    with unseen():
        destination.copy_(source)
    if place_of(destination) == UNDECIDED:
        put(destination, place_of(source) if on_device(source) else HOST)
    races.copy(destination, source)
    to, origin = place_of(destination), place_of(source)
    if DEVICE not in (to, origin) or None in (to, origin) or not destination.numel():
        return destination
    if to == DEVICE and on_device(source):
        record(LAUNCH, "copy_")
    elif not non_blocking or to == HOST:  # A copy to memory that is not pinned always blocks.
        streams.wait("blocking copy")
    elif to == PINNED:
        streams.hold_back(destination)
    elif origin == HOST:
        record(PAGEABLE_COPY, "copy_")
    else:
        streams.copy_to_device(destination, source)
    return destination
