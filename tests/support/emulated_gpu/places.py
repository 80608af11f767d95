"""Where a tensor would be. The mark is on its storage, so views share it."""

import os

import torch

DEVICE, PINNED, HOST = "device", "pinned", "host"
UNDECIDED = "undecided"  # made inside C++, which sees only the CPU: it belongs with the first tensor that it meets

real_device = torch._C.TensorBase.device.__get__


def storage_of(tensor):
    """None for a tensor without values, such as one on the meta device."""
    if type(tensor) is not torch.Tensor:
        for wrapped in ("_local_tensor", "elem"):  # of a DTensor, and of a collective's result
            tensor = getattr(tensor, wrapped, tensor)
    if not torch._C._has_storage(tensor):
        functorch = torch._C._functorch
        return storage_of(functorch.get_unwrapped(tensor)) if functorch.is_functorch_wrapped_tensor(tensor) else None
    storage = torch._C.TensorBase.untyped_storage(tensor)
    return storage if storage.device.type == "cpu" else None


def place_of(tensor):
    return place_of_storage(storage_of(tensor))


def place_of_storage(storage):
    return None if storage is None else getattr(storage, "place", HOST)


def put(tensor, place):
    if (storage := storage_of(tensor)) is not None:
        mark(storage, place)
    return tensor


def mark(storage, place):
    storage.place = place
    if place in (HOST, PINNED):  # So no kernel has made it, whatever races.py has noted while that was undecided.
        vars(storage).pop("log", None)


def on_device(tensor):
    return place_of(tensor) in (DEVICE, UNDECIDED)


def this_gpu():
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def names_gpu(device):
    return device is not None and (isinstance(device, int) or torch.device(device).type == "cuda")


def tensors_in(values):
    """Of an operator's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found
