"""Recognises a tensor that stock code has handed on in another shape."""

import torch


def is_reshaped(tensor: torch.Tensor, original: torch.Tensor) -> bool:
    """Says whether the two are views of the same values, in the same order."""
    first, second = (x if x._base is None else x._base for x in (tensor, original))
    same_part = tensor.numel() == original.numel() and tensor.storage_offset() == original.storage_offset()
    return first is second and bool(same_part) and tensor.is_contiguous() and original.is_contiguous()
