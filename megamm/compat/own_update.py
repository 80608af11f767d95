"""Changes how Megatron's optimizer updates the master weights. It still clips, schedules and copies them.

Its own Muon needs a package that it cannot import, knows only its own layers' cuts, and refuses FSDP. Its bf16 moments
need Transformer Engine and the distributed optimizer.
"""

import functools
from collections.abc import Callable
from typing import Any

type Groups = list[dict[str, Any]]
type Stepping = Callable[[Any, Callable[[Groups], None]], None]


def update_first(optimizer: Any, update: Callable[[], None]) -> None:
    """Calls `update` on every rank in each step that is taken, once the gradients are clipped."""
    take_step = optimizer.step_with_ready_grads

    def step_with_ready_grads() -> bool:
        update()
        return take_step()

    optimizer.step_with_ready_grads = step_with_ready_grads


def step_adam_with(optimizer: Any, stepping: Stepping) -> None:
    """Replaces each Adam's step. `stepping` gets the Adam, and a function that takes its step for some groups."""
    for member in optimizer.chained_optimizers:
        if not member.is_stub_optimizer:
            adam = member.optimizer
            adam.step = functools.partial(stepping, adam, functools.partial(_step_groups, adam, adam.step))


def _step_groups(adam: Any, step: Callable[[], object], groups: Groups) -> None:
    all_groups, adam.param_groups = adam.param_groups, groups
    try:
        step()
    finally:
        adam.param_groups = all_groups
