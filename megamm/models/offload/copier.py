"""Copies storages to the host and back on a stream of its own. On a CPU the copies are made at once.

Device memory is taken and freed only on the training stream, and is held until that stream has waited for its copy.
So it is free at a known point, however far the host runs ahead.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from megamm.models.offload.pages import HostPiece, PagePool


class Movable:
    """The bytes of one storage, which all views of it share. It is in both places only on its way to the host."""

    def __init__(self, view: torch.Tensor) -> None:
        values = view.untyped_storage().nbytes() // view.element_size()
        self.on_device: Any = view.as_strided((values,), (1,), 0).view(torch.uint8)
        self.on_host: list[HostPiece] = []

    def pairs(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields each piece on the host with its place on the device."""
        pieces = [piece.data for piece in self.on_host]
        return zip(pieces, self.on_device.split([len(piece) for piece in pieces]), strict=True)


class Copier:
    def __init__(self, device: torch.device) -> None:
        self.device, self._runtime = device, torch.get_device_module(device.type)
        self._stream, self._pages = self._runtime.Stream(), PagePool(pinned=device.type == "cuda")
        self._under_way: list[Movable] = []

    def send(self, storages: list[Movable]) -> None:
        """Starts copying them to the host. `wait` frees their device memory."""
        self._follow_training()
        with self._runtime.stream(self._stream):
            for one in storages:
                one.on_host = self._pages.take(len(one.on_device))
                for host, device in one.pairs():
                    host.copy_(device, non_blocking=True)
        self._under_way += storages

    def fetch(self, storages: Iterable[Movable]) -> None:
        """Starts copying them back, for use after `wait`. One that has not left yet stays."""
        gone = []
        for one in storages:
            if one.on_device is None:
                size = sum(len(piece.data) for piece in one.on_host)
                one.on_device = torch.empty(size, dtype=torch.uint8, device=self.device)
                gone.append(one)
            else:
                one.on_host = []
        self._follow_training()
        with self._runtime.stream(self._stream):
            for one in gone:
                for host, device in one.pairs():
                    device.copy_(host, non_blocking=True)
                one.on_host = []
        self._under_way += gone

    def wait(self) -> None:
        """Makes the training stream wait for the copies so far. The host goes on."""
        self._runtime.current_stream().wait_stream(self._stream)
        for one in self._under_way:
            if one.on_host:
                one.on_device = None
        self._under_way = []

    def _follow_training(self) -> None:
        """Kernels that are still queued may write what is sent, or use the memory that a fetch was given."""
        self._stream.wait_stream(self._runtime.current_stream())


@functools.cache
def copier_of(device: torch.device) -> Copier:
    """Returns the one that all chunks of a pipeline rank share."""
    return Copier(device)
