"""Makes an error that some ranks meet an error on all of them, at the same point."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from megamm.errors import UserError


class AgreedError(UserError):
    """Every rank raises this together, so collectives such as a last checkpoint are still safe."""


def host_group(timeout: timedelta | None = None) -> dist.ProcessGroup:
    """A new gloo group of all ranks, for messages that should not wait for the device."""
    group = dist.new_group(backend="gloo", timeout=timeout)
    assert isinstance(group, dist.ProcessGroup)
    return group


@contextlib.contextmanager
def errors_shared(group: dist.ProcessGroup) -> Iterator[None]:
    """A collective on a gloo group. If the block raises a `UserError` anywhere, the lowest rank's is raised."""
    message = None
    try:
        yield
    except UserError as error:
        message = str(error)
    first = torch.tensor(group.size() if message is None else group.rank())
    dist.all_reduce(first, dist.ReduceOp.MIN, group=group)
    if first < group.size():
        shared = [message]
        dist.broadcast_object_list(shared, group=group, group_src=int(first))
        raise AgreedError(shared[0])


def gather_lists[T](items: list[T], group: dist.ProcessGroup) -> list[T]:
    """Every rank's items, in the order of ranks. Cheap when there are none, as is usual."""
    count = torch.tensor(len(items))
    dist.all_reduce(count, group=group)
    gathered: list[list[T]] = [[] for _ in range(group.size())]
    if count:
        dist.all_gather_object(gathered, items, group=group)
    return [item for held in gathered for item in held]
