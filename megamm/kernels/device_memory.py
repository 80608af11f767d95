"""How much memory a device has, found without waiting for it."""

import contextlib
import functools
import os
from pathlib import Path

import torch

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def total_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *map(int, filter(str.isdecimal, limits))])


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return max(0, _allocatable_bytes(device) - torch.cuda.memory_allocated(device))
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
    return 2**40


def forget_device_memory() -> None:
    """Has the driver asked again, since NCCL and other processes take memory too. Once a step is often enough."""
    _allocatable_bytes.cache_clear()


@functools.cache
def _allocatable_bytes(device: torch.device) -> int:
    """Returns what torch's allocator holds or could get. Its allocations do not change that, and asking is slow."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
