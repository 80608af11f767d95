"""How many logits the losses hold at once, by the memory at hand."""

import torch

from megamm.kernels.choice import active
from megamm.kernels.device_memory import free_bytes

# In one slice. A CPU does best when they stay near its cache; a GPU needs larger matmuls.
LOGITS_AT_ONCE = {"cpu": 2**21, "cuda": 2**27}
_BYTES_A_LOGIT = 12  # with its fp32 temporaries
_MOST_KEPT_ON_CPU = 2**27  # Ranks share the host's memory, and each sees all of it as free.
_STEADY_BUDGET = 2**31  # bytes: a GPU's largest slice, and a little more


def logits_at_once(device: torch.device) -> int:
    """Returns a slice's size: a power of two, so that a small change in free memory does not change the rounding."""
    affordable = max(1, _budget(device) // _BYTES_A_LOGIT)
    return min(LOGITS_AT_ONCE.get(device.type, LOGITS_AT_ONCE["cuda"]), 1 << affordable.bit_length() - 1)


def bytes_to_keep(device: torch.device) -> int:
    """Returns the room for logits until the backward pass. Each that is kept spares a quarter of its matmuls."""
    room = max(0, _budget(device) - _BYTES_A_LOGIT * logits_at_once(device))
    return min(room, _MOST_KEPT_ON_CPU) if device.type == "cpu" and active().loss_memory is None else room


def loss_bytes(tokens: int, vocabulary_rows: int, hidden: int, device_type: str, budget: int | None = None) -> int:
    """Returns what cross-entropy adds to a rank's peak. With no `budget`, a GPU keeps logits only in spare memory."""
    whole = 4 * tokens * vocabulary_rows
    one_slice = min(whole, 4 * LOGITS_AT_ONCE[device_type])
    kept = min(whole, budget or (_MOST_KEPT_ON_CPU if device_type == "cpu" else 0))
    held = max(kept, one_slice) + one_slice  # The slice at hand is among those kept, and has one temporary.
    return min(held, budget or held) + 8 * tokens * hidden


def one_slice_bytes(copies: int, tokens: int, rows: int, hidden: int, device_type: str, budget: int | None) -> int:
    """Returns the same for a loss that keeps no logits, and holds so many copies of one slice."""
    rows = min(rows, LOGITS_AT_ONCE[device_type] // max(tokens, 1))
    return copies * loss_bytes(tokens, rows, hidden, device_type, budget)


def _budget(device: torch.device) -> int:
    if torch.are_deterministic_algorithms_enabled():  # The size of a slice changes the rounding.
        return active().loss_memory or _STEADY_BUDGET
    return active().loss_memory or free_bytes(device) // 4
