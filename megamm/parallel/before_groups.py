"""Lets one rank work something out for all, before the process groups exist."""

import contextlib
import itertools
import pickle
import time
import zlib
from collections.abc import Callable, Iterator

import torch.distributed as dist

_PART = 2**22  # A store takes at most 8 MB under one key.
_PAUSE = 0.05  # seconds

_sharing: list[tuple[dist.Store, int, Iterator[int]]] = []


@contextlib.contextmanager
def sharing_through(store: dist.Store, rank: int) -> Iterator[None]:
    """Within the block, all ranks must make the same calls of `from_rank_0`."""
    _sharing.append((store, rank, itertools.count()))
    try:
        yield
    finally:
        _sharing.pop()


def from_rank_0[T](work: Callable[[], T]) -> T:
    """Returns rank 0's result, however long that takes. If it fails there, the job must end the other ranks."""
    if not _sharing:
        return work()
    store, rank, calls = _sharing[-1]
    key = str(next(calls))
    if rank == 0:
        packed = zlib.compress(pickle.dumps(result := work()), level=1)
        starts = range(0, len(packed), _PART)
        for number, start in enumerate(starts):
            store.set(f"{key}/{number}", packed[start : start + _PART])  # type: ignore[arg-type]
        store.set(key, str(len(starts)))
        return result
    while not store.check([key]):
        time.sleep(_PAUSE)
    return pickle.loads(zlib.decompress(b"".join(store.get(f"{key}/{n}") for n in range(int(store.get(key))))))
