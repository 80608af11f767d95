"""What a run would refuse only once it has data, a device and Megatron's verdict, for a refusal that is due anyway.

A run that starts does not come here: asking about kernels would start CUDA before the data workers are forked.
"""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from megamm.compat import cpu_device
from megamm.config import Config
from megamm.errors import UserError
from megamm.families.skeleton import DecoderSizes
from megamm.flags.review import Review
from megamm.objectives.objective import Objective
from megamm.training.kernels.choices import kernel_choices
from megamm.training.ranks.job import check_backend
from megamm.training.setup.datasets import split_shares
from megamm.training.setup.layout_rules import plan_stages
from megamm.training.setup.megatron_config import set_connection_limit, validated_by_megatron
from megamm.training.setup.towers import tower_options
from megamm.training.watching.profiling import check_window_is_reached

_NEED_VALIDATION = ("--eval-interval", "--start-eval-at-iter", "--keep-best-checkpoint")


class Model(NamedTuple):
    objective: Objective
    sizes: DecoderSizes


def look_ahead(review: Review, device: torch.device, model: Model | None = None) -> None:
    """`model` is None if it could not be opened."""
    objective = model.objective if model else None
    review.attempt(lambda config: check_backend(config.sharding.backend, device))
    review.attempt_as_given(_kernels_check(device, objective))
    review.attempt_once(lambda config: review.refuse(*_without_validation(config)))
    if last_step := review.config.steps.iters:
        review.attempt_once(lambda config: check_window_is_reached(config, last_step))
    if model is not None:
        review.attempt(lambda config: tower_options(config, model.objective))
        review.attempt(lambda config: _ask_megatron(config, device, model.sizes))


def _kernels_check(device: torch.device, objective: Objective | None) -> Callable[[Config], object]:
    def check(config: Config) -> object:
        if any(config.kernels.problems(config)):
            config = config.with_values(flash_attention_version=None)
        if objective is None:
            config = config.with_values(linear_attention_impl=None, experts_impl=None, moe_grouped_gemm=False)
        # A flag that needs --bf16 has been named, and may still need more once that is added.
        return kernel_choices(config.with_values(bf16=True), device, [objective.architecture] if objective else [])

    return check


def _without_validation(config: Config) -> Iterator[str]:
    """Looks only at the data flags. Without any, or with a whole set that has splits of its own, they cannot tell."""
    data = config.data
    if data.split and (data.to_split or data.mock):
        has_none = not any(split_shares(data.split)[1:2])
    else:
        has_none = bool(data.train and not data.valid)
    for flag in _NEED_VALIDATION:
        if has_none and flag in config.given:
            yield f"{flag} needs validation data, and the data flags give none. Remove it, or add --valid-data-path."


def _ask_megatron(config: Config, device: torch.device, sizes: DecoderSizes) -> None:
    if not (config.steps.iters or config.steps.samples):  # Only the data says how many steps an epoch has.
        return
    try:
        config, stages = plan_stages(config, sizes)
    except UserError:  # That has been said.
        return
    if device.type == "cpu":
        cpu_device.run_megatron_on_cpu()
    set_connection_limit(config)
    config = config.with_values(global_batch_size=config.global_batch_size)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        validated_by_megatron(config, sizes, stages, train_iters=config.steps.iters or 1, eval_iters=0)
