"""The functions and methods that make a tensor somewhere, move it, or say where it is."""

import functools

import torch
from torch.nn.attention.bias import CausalBias
from torch.utils import checkpoint
from torch.utils._device import DeviceContext, _device_constructors

from tests.support.emulated_gpu import races, streams
from tests.support.emulated_gpu.patching import replace, replace_properties, unpatched, unseen
from tests.support.emulated_gpu.places import (
    DEVICE,
    HOST,
    PINNED,
    names_gpu,
    on_device,
    place_of,
    put,
    real_device,
    this_gpu,
)
from tests.support.emulated_gpu.tally import caller

_Base = torch._C.TensorBase
_FROM_DATA = ("tensor", "as_tensor", "asarray")
_real_deepcopy = torch.Tensor.__deepcopy__


def install():
    factories = {make.__name__ for make in _device_constructors() if getattr(torch, make.__name__, None) is make}
    for name in factories - set(_FROM_DATA):
        replace(torch, **{name: functools.partial(_create, getattr(torch, name))})
    for name in _FROM_DATA:
        replace(torch, **{name: functools.partial(_from_data, getattr(torch, name))})
    for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint"):
        replace(torch, **{f"{name}_like": functools.partial(_create_like, getattr(torch, f"{name}_like"))})
    for name in ("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"):
        replace(torch.Tensor, **{name: functools.partial(_create_like, getattr(_Base, name))})
    replace_properties(torch.Tensor, device=_device, is_cuda=on_device, is_cpu=lambda x: _device(x).type == "cpu")
    replace(
        torch.Tensor,
        to=_to,
        cuda=lambda x, device=None, non_blocking=False: _to(x, "cuda", non_blocking=non_blocking),
        cpu=lambda x: _to(x, "cpu"),
        type=_type,
        type_as=lambda x, other: _to(x, other),
        new_tensor=_new_tensor,
        get_device=lambda x: _device(x).index if on_device(x) else -1,
        pin_memory=_pin,
        is_pinned=lambda x, device=None: place_of(x) == PINNED,
        record_stream=_record_stream,
        numpy=_numpy,
        tolist=_tolist,
        __deepcopy__=lambda x, memo: put(_real_deepcopy(x, memo), place_of(x)),
    )
    CausalBias.__new__ = _new_causal_bias
    # Recomputation compares what was saved, also in a compiled region, where `device` is the real one.
    checks = checkpoint._allowed_determinism_checks_to_fns
    checks["default"] = lambda x, describe=checks["default"]: describe(x) | {"device": _device(x)}


def _device(tensor):
    return this_gpu() if on_device(tensor) else real_device(tensor)


def _or_default(device):
    """Inside `with torch.device(...)`, that one."""
    if device is None:
        for mode in reversed(torch.overrides._get_current_function_mode_stack()):
            if isinstance(mode, DeviceContext):
                return mode.device
    return device


def _create(make, *args, pin_memory=False, **kwargs):
    if names_gpu(_or_default(kwargs.get("device"))):
        return put(make(*args, **kwargs | {"device": "cpu"}), DEVICE)
    return put(make(*args, **kwargs), PINNED if pin_memory else HOST)


def _create_like(make, like, *args, device=None, pin_memory=False, **kwargs):
    if device is None:
        device = _device(like)
    if names_gpu(device):
        return put(make(like, *args, device="cpu", **kwargs), DEVICE)
    return put(make(like, *args, device=device, **kwargs), PINNED if pin_memory else HOST)


def _from_data(make, data, *args, device=None, pin_memory=False, **kwargs):
    if isinstance(data, torch.Tensor):
        return make(data if device is None else _to(data, device), *args, **kwargs)
    if isinstance(data, list | tuple):
        for item in data:
            if isinstance(item, torch.Tensor) and on_device(item):
                streams.wait("item")
    if not names_gpu(device := _or_default(device)):
        made = make(data, *args, device=device, **kwargs)
        return put(made, PINNED) if pin_memory else made
    requires_grad = kwargs.pop("requires_grad", False)
    return _to(make(data, *args, device="cpu", **kwargs), device).requires_grad_(requires_grad)


def _new_tensor(like, data, dtype=None, device=None, **kwargs):
    return torch.tensor(data, dtype=dtype or like.dtype, device=_device(like) if device is None else device, **kwargs)


class _Crossing(torch.autograd.Function):
    """A copy between host and device, whose gradient crosses back."""

    @staticmethod
    def forward(ctx, source, place, dtype, non_blocking):
        ctx.origin = _device(source), source.dtype
        with unpatched():
            return put(torch.empty_like(source, dtype=dtype), place).copy_(source, non_blocking)

    @staticmethod
    def backward(ctx, gradient):
        return _to(gradient, *ctx.origin), None, None, None


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], torch.Tensor):
        device = _device(args[0])
    if device is None or device.type == "meta" or place_of(tensor) is None:
        return _Base.to(tensor, *args, **kwargs, copy=copy)
    if names_gpu(device) == on_device(tensor):
        return _Base.to(tensor, dtype or tensor.dtype, copy=copy, memory_format=memory_format or torch.preserve_format)
    if names_gpu(device):
        place = DEVICE
    else:
        place = PINNED if non_blocking else HOST
        put(tensor, DEVICE)
    return _Crossing.apply(tensor, place, dtype or tensor.dtype, non_blocking)


def _type(tensor, *args, **kwargs):
    result = _Base.type(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) and on_device(tensor) else result


def _pin(tensor, device=None):
    if place_of(tensor) == DEVICE:
        raise RuntimeError(f"cannot pin '{tensor.type()}', only dense CPU tensors can be pinned: {caller()}")
    return tensor if place_of(tensor) == PINNED else put(tensor.clone(), PINNED)


def _record_stream(tensor, stream):
    if not on_device(tensor):
        raise NotImplementedError(f"Could not run 'aten::record_stream' with arguments from the CPU: {caller()}")
    races.spare(tensor, stream)


def _numpy(tensor, *, force=False):
    if place_of(tensor) == DEVICE:
        if not force:
            raise TypeError(f"can't convert a cuda tensor to numpy: {caller()}")
        streams.wait("numpy")
    with torch._C._DisableTorchDispatch():
        return _Base.numpy(tensor, force=force)


def _tolist(tensor):
    if place_of(tensor) == DEVICE:
        streams.wait("tolist")
    with unseen():
        return _Base.tolist(tensor)


def _new_causal_bias(cls, *_):
    with unseen():  # torch cannot make this subclass under a dispatch mode
        return _Base.__new__(cls)
