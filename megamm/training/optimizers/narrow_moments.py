"""AdamW that stores its moments in bf16. As in Megatron, a step widens them, computes in fp32, and rounds them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from megamm.compat.own_update import Groups

WIDENED_VALUES = 2**26  # of each moment at a time, unless one tensor has more


def step_with_narrow_moments(dtypes: Mapping[str, torch.dtype], adam: Any, step: Callable[[Groups], None]) -> None:
    """`adam` is torch's, and `dtypes` are by moment."""
    for group in adam.param_groups:
        for masters in _batches(group["params"]):
            _cast(adam, masters, dict.fromkeys(dtypes, torch.float32))
            step([group | {"params": masters}])
            _cast(adam, masters, dtypes)


def _cast(adam: Any, masters: list[torch.Tensor], dtypes: Mapping[str, torch.dtype]) -> None:
    for state in (adam.state[master] for master in masters):
        state.update({moment: state[moment].to(dtype) for moment, dtype in dtypes.items() if moment in state})


def _batches(masters: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    batch, values = list[torch.Tensor](), 0
    for master in masters:
        if batch and values + master.numel() > WIDENED_VALUES:
            yield batch
            batch, values = [], 0
        batch.append(master)
        values += master.numel()
    if batch:
        yield batch
