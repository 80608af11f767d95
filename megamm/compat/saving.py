"""Has Megatron's loop call megamm's writer when it decides to save.

Megatron's own rewrites the file that names the latest checkpoint in place, so a kill can leave it empty, and
it has no place for the position in the data. checkpoint/optimizer_state.py gives the other reasons.
"""

from collections.abc import Callable

import megatron.training.training as megatron_training


def save_with(save: Callable[..., None]) -> None:
    megatron_training.save_checkpoint = save
