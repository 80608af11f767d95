"""The way from the workers to the device: a thread that finishes and pins batches, and a stream that copies them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from megamm.data.batch import Batch, map_tensors
from megamm.data.loader.workers import run_now


class Stager:
    """Runs jobs one after the other. Without `threaded`, each runs at once."""

    def __init__(self, device: torch.device, threaded: bool) -> None:
        self.device = device
        self._thread = ThreadPoolExecutor(1, "megamm-staging") if threaded else None
        if self._thread:
            # A thread starts with the count that was set last, in any thread. A GPU's backward pass has a thread of
            # its own, and with another count than this one's it would compile all that it recomputes again.
            own = torch.get_num_threads()
            self._thread.submit(self._start).result()
            torch.set_num_threads(own)

    def submit(self, job: Callable[..., Any], *args: Any) -> Future:
        return self._thread.submit(job, *args) if self._thread else run_now(job, *args)

    def pinned[B](self, batch: B) -> B:
        return map_tensors(torch.Tensor.pin_memory, batch) if self.device.type == "cuda" else batch

    def _start(self) -> None:
        torch.get_num_threads()  # The first use takes the count that was set last, and would undo the next line.
        torch.set_num_threads(1)
        if self.device.type == "cuda":  # or pinning would open a context on the first GPU
            torch.cuda.set_device(self.device)


def copied_ahead[B](batches: Iterable[B], device: torch.device, stream: torch.cuda.Stream) -> Iterator[B]:
    """Copies each batch to the GPU on `stream`, while the one before it trains."""
    copies = (_copy(batch, device, stream) for batch in batches)
    coming = next(copies, None)
    while coming is not None:
        # Before the next copy is queued, which this micro-batch must not wait for.
        (training := torch.cuda.current_stream(device)).wait_stream(stream)
        (batch, tensors), coming = coming, next(copies, None)
        for tensor in tensors:  # or a later copy could be given its memory while kernels still read it
            tensor.record_stream(training)
        yield batch


def _copy[B](batch: B, device: torch.device, stream: torch.cuda.Stream) -> tuple[B, list[torch.Tensor]]:
    copies: list[torch.Tensor] = []

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        copies.append(tensor.to(device, non_blocking=True))
        return copies[-1]

    with torch.cuda.stream(stream):
        return map_tensors(copy, batch), copies


def without_media(batch: Batch) -> Batch:
    reference = without_media(batch.reference) if batch.reference else None
    return dataclasses.replace(batch, media=(), towers=None, reference=reference)
