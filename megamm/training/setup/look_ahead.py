"""What a run would refuse only once it has data, a device and Megatron's verdict, for a refusal that is due anyway.

A run that starts does not come here: asking about kernels would start CUDA before the data workers are forked.
"""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from megamm.compat import cpu_device
from megamm.config import Config
from megamm.config.data import DataFlags
from megamm.config.evaluation import BEST_FLAGS
from megamm.data.sources.paths import weighted_paths
from megamm.data.sources.shards import has_split
from megamm.errors import UserError
from megamm.families.skeleton import DecoderSizes
from megamm.flags.review import Review
from megamm.objectives.objective import Objective
from megamm.storage import is_url
from megamm.training.kernels.choices import kernel_choices
from megamm.training.ranks.job import check_backend
from megamm.training.setup.datasets import datasets_from_flags, split_shares
from megamm.training.setup.layout_rules import plan_stages
from megamm.training.setup.megatron_config import set_connection_limit, validated_by_megatron
from megamm.training.setup.towers import tower_options
from megamm.training.watching.profiling import check_window_is_reached

_SMALL_BYTES = 2**26
_NEED_VALIDATION = ("--eval-interval", "--start-eval-at-iter", *BEST_FLAGS)


class Model(NamedTuple):
    objective: Objective
    sizes: DecoderSizes


def look_ahead(review: Review, device: torch.device, model: Model | None = None) -> None:
    """`model` is None if it could not be opened."""
    objective = model.objective if model else None
    review.attempt(lambda config: check_backend(config.sharding.backend, device))
    review.attempt_as_given(_kernels_check(device, objective))
    review.attempt(_check_split)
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


def _small_local_files(data: DataFlags) -> list[str]:
    """Returns the files of --data-path, if it has nothing else and they take no time to index."""
    paths = [path for _, path in weighted_paths("--data-path", data.to_split)] if data.to_split else []
    are_files = not data.streaming and all(not is_url(path) and Path(path).is_file() for path in paths)
    return paths if are_files and sum(Path(path).stat().st_size for path in paths) <= _SMALL_BYTES else []


def _check_split(config: Config) -> None:
    """Shares that are meant for a large set leave a trial's set no row to hold out."""
    if config.data.split is None:
        return
    split_shares(config.data.split, config.data.skip_train)
    try:
        if _small_local_files(config.data):
            datasets_from_flags(config.data.with_values(num_workers=0))
    except UserError as error:
        if str(error).startswith("--split"):  # A user's dataset provider may be able to read what megamm cannot.
            raise


def _without_validation(config: Config) -> Iterator[str]:
    """Yields nothing where the flags alone cannot tell, as for a folder that may have splits of its own."""
    data = config.data
    if data.split and (data.to_split or data.mock):
        has_none = not any(split_shares(data.split, data.skip_train)[1:2])
    elif files := _small_local_files(data):
        has_none = not any(has_split(path, "valid") for path in files)
    else:
        has_none = bool(data.train and not data.valid)
    remedy = "hold some out with --split" if data.to_split or data.mock else "add --valid-data-path"
    for flag in _NEED_VALIDATION:
        if has_none and flag in config.given:
            yield f"{flag} needs validation data, and the data flags give none. Remove it, or {remedy}."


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
