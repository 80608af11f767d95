"""Has some of the optimizer's groups updated by other code. Megatron still clips, schedules and copies their weights.

Its own Muon needs a package that it cannot import, knows only its own layers' cuts, and refuses FSDP.
"""

import functools
from collections.abc import Callable
from typing import Any


def update_groups_with(optimizer: Any, mark: str, update: Callable[[], None]) -> None:
    """Calls `update` on every rank in each step that is taken, and hides the groups that have `mark` from Adam."""
    take_step = optimizer.step_with_ready_grads

    def step_with_ready_grads() -> bool:
        update()
        return take_step()

    optimizer.step_with_ready_grads = step_with_ready_grads
    for member in optimizer.chained_optimizers:
        if not member.is_stub_optimizer:
            member.optimizer.step = functools.partial(_step_without, mark, member.optimizer, member.optimizer.step)


def _step_without(mark: str, adam: Any, step: Callable[[], object]) -> None:
    groups = adam.param_groups
    adam.param_groups = [group for group in groups if not group.get(mark)]
    try:
        step()
    finally:
        adam.param_groups = groups
