"""Says what state each parameter has, and puts the run's own updates into Megatron's optimizer."""

from typing import Any

import torch
import torch.distributed as dist

from megamm.checkpoint.optimizer_state import ADAM_MOMENTS, MOMENTUM, OptimizerState
from megamm.compat.own_update import update_groups_with
from megamm.config import Config
from megamm.models.architecture import Architecture
from megamm.models.stage import Stage
from megamm.training.optimizers.muon.matrices import Matrix, muon_matrices
from megamm.training.optimizers.muon.update import Muon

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

    def moments_of(name: str) -> dict[str, torch.dtype]:
        has_momentum = name in matrices or config.optimizer.name == "sgd"
        return dict.fromkeys((MOMENTUM,) if has_momentum else ADAM_MOMENTS, torch.float32)

    state = OptimizerState(optimizer, stages, moments_of)
    if matrices:
        muon = Muon(state.slots, matrices, config.muon, config.bf16, stages[0].pg_collection.tp_dp_cp, host, device)
        update_groups_with(optimizer, MUON_GROUP, muon.step)
    return state
