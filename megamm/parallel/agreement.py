"""How ranks share small values on the host, and make an error that some meet an error on all, at the same point."""

import contextlib
import pickle
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from megamm.errors import UserError

_HEADER, _USUAL_ROOM = 8, 1016  # bytes: a pickle's length, and as much of it as a first collective carries


class AgreedError(UserError):
    """Every rank raises this together, so collectives such as a last checkpoint are still safe."""


def host_group(timeout: timedelta | None = None) -> dist.ProcessGroup:
    """Returns a new gloo group of all ranks, for messages that should not wait for the device."""
    group = dist.new_group(backend="gloo", timeout=timeout)
    assert isinstance(group, dist.ProcessGroup)
    return group


@contextlib.contextmanager
def errors_shared(group: dist.ProcessGroup) -> Iterator[None]:
    """Raises on all ranks of the gloo group the lowest rank's `UserError` from the block. Every rank must enter it."""
    message = None
    try:
        yield
    except UserError as error:
        message = str(error)
    if messages := [one for one in gather_objects(message, group) if one is not None]:
        raise AgreedError(messages[0])


@contextlib.contextmanager
def errors_end_the_run(group: dist.ProcessGroup) -> Iterator[None]:
    """Does the same for an error after which nothing may be saved, as the run's state is half changed."""
    try:
        with errors_shared(group):
            yield
    except AgreedError as error:
        raise UserError(str(error)) from None


def gather_lists[T](items: list[T], group: dist.ProcessGroup) -> list[T]:
    """Returns every rank's items, in the order of ranks. Every rank must call it."""
    return [item for held in gather_objects(items, group) for item in held]


def gather_objects[T](own: T, group: dist.ProcessGroup) -> list[T]:
    """Returns every rank's value, in the order of ranks. Every rank must call it. Small values take one collective."""
    if group.size() == 1:
        return [own]
    data = pickle.dumps(own)
    lengths, rows = _gather_bytes(data, _USUAL_ROOM, group)
    if max(lengths) > _USUAL_ROOM:
        lengths, rows = _gather_bytes(data, max(lengths), group)
    return [pickle.loads(row[:length]) for length, row in zip(lengths, rows, strict=True)]


def exchange_objects[T](outgoing: list[T], group: dist.ProcessGroup) -> list[T]:
    """Sends each rank its entry of `outgoing`, and returns what each has sent here. Every rank must call it."""
    parts = list(map(pickle.dumps, outgoing))
    sizes = torch.tensor(list(map(len, parts)))
    dist.all_to_all_single(arriving := torch.empty_like(sizes), sizes, group=group)
    sent = torch.frombuffer(bytearray().join(parts), dtype=torch.uint8)
    received = sent.new_empty(int(arriving.sum()))
    dist.all_to_all_single(received, sent, arriving.tolist(), sizes.tolist(), group)
    return [pickle.loads(part.numpy().data) for part in received.split(arriving.tolist())]


def _gather_bytes(data: bytes, room: int, group: dist.ProcessGroup) -> tuple[list[int], list[memoryview]]:
    """Returns the length of each rank's `data`, and its first `room` bytes."""
    sent = bytearray(len(data).to_bytes(_HEADER) + data[:room].ljust(room))
    received = torch.empty(group.size(), len(sent), dtype=torch.uint8)
    dist.all_gather(list(received), torch.frombuffer(sent, dtype=torch.uint8), group=group)
    rows = [row.data for row in received.numpy()]
    return [int.from_bytes(row[:_HEADER]) for row in rows], [row[_HEADER:] for row in rows]
