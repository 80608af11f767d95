"""Says what state each parameter has, and puts the run's own updates into Megatron's optimizer."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from megamm.checkpoint.optimizer_state import ADAM_MOMENTS, MOMENTUM, OptimizerState
from megamm.compat.own_update import Groups, step_adam_with, update_first
from megamm.config import Config
from megamm.models.architecture import Architecture
from megamm.models.stage import Stage
from megamm.training.optimizers.muon.matrices import Matrix, muon_matrices
from megamm.training.optimizers.muon.update import Muon
from megamm.training.optimizers.narrow_moments import step_with_narrow_moments

MUON_GROUP = "muon"  # a key of the optimizer's groups


def matrices_of(config: Config, architecture: Architecture) -> dict[str, list[Matrix]]:
    """Returns those that Muon updates in this run, by their parameter's name."""
    if config.optimizer.name != "muon":
        return {}
    matrices = muon_matrices(architecture.skeleton, architecture.head, config.muon.skips_routers)
    return {name: matrices[name] for name in architecture.trained(config.optimizer.freeze) if name in matrices}


def set_up_optimizer(
    config: Config, optimizer: Any, stages: list[Stage], device: torch.device, host: dist.ProcessGroup
) -> OptimizerState:
    """`optimizer` is Megatron's, and `host` a gloo group of all ranks. Every rank must call it."""
    matrices = matrices_of(config, stages[0].architecture)
    stored = (torch.bfloat16 if dtype == "bf16" else torch.float32 for dtype in config.moments.dtypes)
    of_adam = dict(zip(ADAM_MOMENTS, stored, strict=True))

    def moments_of(name: str) -> dict[str, torch.dtype]:
        return {MOMENTUM: torch.float32} if name in matrices or not config.optimizer.has_adam else of_adam

    state = OptimizerState(optimizer, stages, moments_of)
    if matrices:
        muon = Muon(state.slots, matrices, config.muon, config.bf16, stages[0].pg_collection.tp_dp_cp, host, device)
        update_first(optimizer, muon.step)
        step_adam_with(optimizer, _step_without_matrices)
    elif config.moments.are_narrow:
        step_adam_with(optimizer, functools.partial(step_with_narrow_moments, of_adam))
    return state


def _step_without_matrices(adam: Any, step: Callable[[Groups], None]) -> None:
    step([group for group in adam.param_groups if not group.get(MUON_GROUP)])
