"""Says which card and which versions the figures come from."""

import importlib.metadata
import os
import platform

from benchmarks.gpu.jobs import Send

_PACKAGES = (
    *("torch", "triton", "transformers", "megatron-core", "accelerate", "peft", "trl", "liger-kernel", "fla-core"),
    *("tilelang", "flash-attn", "flash-attn-3", "transformer-engine"),
)


def describe(send: Send) -> None:
    """A job. It also proves that a job can use the GPU."""
    import torch

    card, memory = None, None
    if torch.cuda.is_available():
        torch.ones(1, device="cuda").sum().item()
        card, memory = torch.cuda.get_device_name(0), torch.cuda.get_device_properties(0).total_memory
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for package in _PACKAGES:
        versions[package] = next((one.version for one in importlib.metadata.distributions(name=package)), None)
    send({"card": card, "memory_bytes": memory, "cores": len(os.sched_getaffinity(0)), "versions": versions})
