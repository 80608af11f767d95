"""Has Megatron's loop call megamm's writer when it decides to save.

Megatron's own rewrites the file that names the latest checkpoint in place, so a kill can leave it empty, and
it has no place for the position in the data. checkpoint/optimizer_state.py gives the other reasons.
"""

from collections.abc import Callable
from typing import Any

import megatron.training.training as megatron_training
from megatron.training.global_vars import get_signal_handler

_SAVE_AND_DECIDE_EXIT = megatron_training.checkpoint_and_decide_exit


def save_with(save: Callable[..., None]) -> None:
    megatron_training.save_checkpoint = save


def has_own_signal() -> bool:
    """Says whether this rank has had the exit signal. Megatron's own answer is a collective."""
    return bool(get_signal_handler()._signal_received)


def exit_after_save_if(should_exit: Callable[[], bool]) -> None:
    """Has the loop ask once more. It looks for a signal only before a save, and would take another step and save."""

    def save_and_decide_exit(*args: Any, **kwargs: Any) -> bool:
        return _SAVE_AND_DECIDE_EXIT(*args, **kwargs) or should_exit()

    megatron_training.checkpoint_and_decide_exit = save_and_decide_exit
