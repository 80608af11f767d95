"""Without `--micro-batch-size`, a micro-batch takes as many of a step's packs as pay and as fit the memory at hand."""

import math
import os
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from megamm.compat.micro_batches import count_micro_batches_with
from megamm.config import Config
from megamm.data.loader.loader import Loader
from megamm.data.stream.joining import Load
from megamm.kernels.device_memory import total_bytes
from megamm.losses.normalization import MICRO_BATCH
from megamm.models.stage import Stage
from megamm.objectives.objective import Objective
from megamm.objectives.tasks import tasks
from megamm.parallel.agreement import gather_objects

from megatron.training.callbacks import Callback, CallbackContext

MOST_TOKENS = {"cpu": 1024, "cuda": 8192}  # More would take memory, and make no matmul faster.
_TOWER_WIDTH = 1024  # about the narrowest that a wide decoder comes with
_PROCESS_BYTES = 2**31  # of the interpreter and its libraries, or of CUDA and NCCL


def joins_packs(config: Config, objective: Objective, has_own_loss: bool) -> bool:
    kernels, towers = config.kernels, config.towers
    is_left_open = "--micro-batch-size" not in config.given and config.steps.micro_batch_size == 1
    has_several = not config.data.skip_train and max(size for _, size in config.batch_sizes.sizes) > config.dp
    counts_micro_batches = config.parallel.pp > 1 or towers.batch or towers.are_balanced or kernels.fixed_shapes
    is_users_loss = has_own_loss or tasks()[config.task].build is not None  # which may well look across a micro-batch
    changes_results = is_users_loss or config.loss.normalization == MICRO_BATCH or kernels.fp8 or kernels.deterministic
    lengths_may_grow = objective.rewriter is not None
    gains_nothing = objective.architecture.family.own_forward  # It runs a sample at a time.
    return (
        is_left_open
        and has_several
        and not (counts_micro_batches or changes_results or lengths_may_grow or gains_nothing)
    )


def most_tokens(config: Config, device: torch.device) -> int:
    """Returns no more than one full pack has, so that what `megamm plan` says of those holds."""
    return min(MOST_TOKENS[device.type], config.data.seq_length)


class Joining(Callback):
    """It must come before the `Feed`, which starts to plan the steps."""

    def __init__(
        self, config: Config, loader: Loader, stages: Sequence[Stage], device: torch.device, group: dist.ProcessGroup
    ) -> None:
        self._config, self._loader, self._stages, self._device, self._group = config, loader, stages, device, group
        count_micro_batches_with(lambda: len(loader.batches))

    def on_train_start(self, context: CallbackContext) -> None:
        """Counts the memory that is taken. What is free would differ in a resumed run, and so would its rounding."""
        (stage,), device = self._stages, self._device
        sharing = int(os.environ.get("LOCAL_WORLD_SIZE", self._group.size())) if device.type == "cpu" else 1
        spare = total_bytes(device) // sharing - _PROCESS_BYTES - _state_bytes(stage, self._config)
        least = min(gather_objects(spare, self._group))
        cost = _affordable_cost(least, stage.architecture.sizes.hidden, stage.config.params_dtype.itemsize)
        self._loader.joins_up_to = Load(most_tokens(self._config, device), cost)


def _state_bytes(stage: Stage, config: Config) -> int:
    """Returns about what the weights take, with fp32 gradients, master weights and Adam's moments."""
    shards = config.dp if config.sharding.distributed_optimizer else 1
    for_training, total = 4 + (12 if config.bf16 else 8) / shards, 0
    for parameter in {*stage.parameters(), *(stage.reference.parameters() if stage.reference else ())}:
        values = (parameter.to_local() if isinstance(parameter, DTensor) else parameter).numel()
        total += math.ceil(values * (parameter.itemsize + for_training * parameter.requires_grad))
    return total


def _affordable_cost(spare_bytes: int, hidden: int, value_bytes: int) -> float:
    """Returns the operations of a micro-batch whose activations take at most half of those bytes.

    A layer of width h does 48 h^2 operations a token or more, for which it keeps about 16 h values. The result is a
    power of two, since machines of one kind differ a little in their memory.
    """
    values = max(spare_bytes, 1) / 2 / value_bytes
    return 2.0 ** math.floor(math.log2(values * 3 * min(hidden, _TOWER_WIDTH)))
