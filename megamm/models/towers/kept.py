"""Bounds what the towers keep on the device while the pipeline runs."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks


class Allowance:
    """The bytes that a rank may keep in one step."""

    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0

    def take(self, size: int) -> bool:
        """Takes that many bytes, if they are left."""
        if self.used + size > self.size:
            return False
        self.used += size
        return True


class SavedActivations:
    """Counts what one call of a tower saves for its backward pass against the allowance.

    Where that does not suffice, a call that `may_repeat` is left incomplete, and any other's rest waits on the host.
    """

    def __init__(self, allowance: Allowance, weights: Iterable[torch.Tensor], may_repeat: bool) -> None:
        self.is_complete = True
        self._allowance, self._may_repeat = allowance, may_repeat
        self._counted = {weight.untyped_storage().data_ptr() for weight in weights}

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        before = self._allowance.used
        with saved_tensors_hooks(self._pack, _unpack):
            yield
        if not self.is_complete:
            self._allowance.used = before

    def _pack(self, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.device] | None:
        if not self.is_complete:
            return None
        storage = tensor.untyped_storage()
        if storage.data_ptr() in self._counted or self._allowance.take(storage.nbytes()):
            self._counted.add(storage.data_ptr())
            return tensor.detach(), tensor.device
        if self._may_repeat:
            self.is_complete = False
            return None
        # A copy would close the gaps in a slice, and a compiled backward pass insists on its strides.
        return on_host(tensor.detach()) if tensor.is_contiguous() else tensor.detach(), tensor.device


def _unpack(saved: Any) -> torch.Tensor:
    tensor, device = saved
    return tensor.to(device, non_blocking=True)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Starts a copy to pinned memory. Only a copy back, on the same stream, may read it."""
    return tensor.to("cpu", non_blocking=True)


class RandomState:
    """The generators as they stand now, so that a repeated call has the same dropout masks."""

    def __init__(self, device: torch.device) -> None:
        self._of_host = torch.get_rng_state()
        self._of_gpus = {device: torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with torch.random.fork_rng(devices=list(self._of_gpus)):
            torch.set_rng_state(self._of_host)
            for device, state in self._of_gpus.items():
                torch.cuda.set_rng_state(state, device)
            yield
