"""Has Megatron score held-out sets where its own flags have no way to ask for that."""

from collections.abc import Callable, Collection
from typing import Any

import megatron.training.training as megatron_training
from megatron.training.global_vars import get_train_state

_TRAIN = megatron_training.train


def share_validation_with(keep: Callable[[Callable[[int], None]], None]) -> None:
    """Before the loop starts, hands `keep` the function with which the loop validates after a step."""

    def train(*args: Any, run_eval: Callable[..., None], **kwargs: Any) -> Any:
        keep(
            lambda step: run_eval(prefix=f"iteration {step}", iteration=step, verbose=False, write_to_tensorboard=True)
        )
        return _TRAIN(*args, run_eval=run_eval, **kwargs)

    megatron_training.train = train


def score_only(sets: Collection[str]) -> None:
    """Megatron would validate whenever there is a test set, and under `--skip-train` no callback comes in between."""

    def set_flags(**_: bool) -> None:
        state = get_train_state()
        state.do_valid, state.do_test = "valid" in sets, "test" in sets

    megatron_training.broadcast_data_flags = set_flags
