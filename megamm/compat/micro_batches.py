"""Lets the number of micro-batches change from one training step to the next. Megatron would fix it by the flags."""

from collections.abc import Callable
from typing import Any

import megatron.training.training as megatron_training

_SCHEDULE_FOR = megatron_training.get_forward_backward_func


def count_micro_batches_with(count: Callable[[], int]) -> None:
    """Only the schedule is told. Megatron's other counts, of the packs taken and for the learning rate, stay."""

    def schedule_for(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        schedule = _SCHEDULE_FOR(*args, **kwargs)

        def run(*, num_microbatches: int, forward_only: bool, **options: Any) -> Any:
            number = num_microbatches if forward_only else count()
            return schedule(num_microbatches=number, forward_only=forward_only, **options)

        return run

    megatron_training.get_forward_backward_func = schedule_for
