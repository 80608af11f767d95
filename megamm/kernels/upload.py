"""Copies a kernel's small tables to the device. From pageable memory, such a copy may wait for all that is queued."""

import torch


def upload(on_host: torch.Tensor, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Returns a contiguous copy on `device`, made through pinned memory."""
    staged = torch.empty(on_host.shape, dtype=dtype or on_host.dtype, pin_memory=device.type == "cuda")
    return staged.copy_(on_host).to(device, non_blocking=True)
