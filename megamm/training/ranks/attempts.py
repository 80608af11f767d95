"""Keeps a job's attempts apart in the store, which outlives the ranks when torchrun restarts them."""

import os
from collections.abc import Callable

import torch.distributed as dist

_LATEST = "megamm/attempt"


def join_attempt(store: dist.Store, rank: int, abandon: Callable[[str], None]) -> str:
    """Returns the prefix of the keys of this rank's attempt. `abandon` gets that of one which it has outlived.

    torchrun's count of restarts will not do as the prefix, since each node counts for itself.
    """
    node, restarts = os.environ.get("GROUP_RANK", "0"), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    number = store.compare_set(_LATEST, "", "0").decode()
    while True:
        prefix = f"{_LATEST}/{number}"
        is_same_start = store.compare_set(f"{prefix}/node/{node}", "", restarts).decode() == restarts
        if is_same_start and store.add(f"{prefix}/joined/{rank}", 1) == 1:
            return prefix
        abandon(prefix)
        number = store.compare_set(_LATEST, number, str(int(number) + 1)).decode()
