"""Finds a weight or an optimizer moment that is NaN or infinite."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist

from megamm.parallel.agreement import gather_lists
from megamm.parallel.pieces import Piece


def name_not_finite(pieces: Mapping[str, Sequence[Piece]], group: dist.ProcessGroup) -> str | None:
    """Names the first such tensor of any rank, and counts the others. Every rank must call it."""
    own = [key for key, held in pieces.items() if not all(is_finite(piece.data) for piece in held)]
    keys = list(dict.fromkeys(gather_lists(own, group)))
    if not keys:
        return None
    if len(keys) == 1:
        return f"{keys[0]} is not finite"
    return f"{keys[0]} and {len(keys) - 1} more tensor(s) are not finite"


def is_finite(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    if tensor.itemsize == 1:  # torch has no reductions in fp8
        tensor = tensor.bfloat16()
    # The extremes carry any NaN, and need no temporary of the tensor's size.
    return all(map(math.isfinite, torch.stack(tensor.detach().aminmax()).tolist()))
