"""How long a rank takes from its last backward pass to the step's end."""

from typing import NamedTuple

from megamm.commands.plan.layouts import Candidate
from megamm.commands.plan.simulator.machine import Machine
from megamm.commands.plan.simulator.schedule import BACKWARD, FORWARD
from megamm.commands.plan.simulator.traffic import step_traffic
from megamm.commands.plan.state import State


class Closing(NamedTuple):
    reduction: float
    tied_sum: float
    update: float
    gather: float


def closing_seconds(layout: Candidate, machine: Machine, state: State, covers: tuple[float, float]) -> Closing:
    """`covers` are the seconds of the first forward and the last backward pass, which can hide half a transfer."""
    config, sharding, sent = layout.config, layout.config.sharding, step_traffic(layout, state)
    reduction, gather = (part / machine.speed(layout.ranks_a_stage) for part in (sent.reduction, sent.gather))
    if sharding.overlap_grad_reduce or sharding.fsdp:
        reduction -= min(reduction, covers[BACKWARD]) / 2
    if sharding.overlap_param_gather:
        gather -= min(gather, covers[FORWARD]) / 2
    reduction += sent.tensor_sum / machine.speed(layout.tp)

    values = state.gradients / (4 if sharding.fsdp else layout.gradient_bytes)
    if sharding.distributed_optimizer:
        of_experts = state.expert_gradients / layout.gradient_bytes
        values = (values - of_experts) / layout.optimizer_shards(False) + of_experts / layout.optimizer_shards(True)
    on_host = values * config.kernels.offload_fraction if config.kernels.offload else 0
    parts = on_host / machine.updates_on_host, on_host * (4 + layout.value_bytes) / machine.to_host
    update = (values - on_host) / machine.updates + (max(parts) if config.kernels.overlap_offload else sum(parts))
    update += state.muon.flops / machine.layers.forward + state.muon.sent / machine.speed(layout.ranks_a_stage)
    return Closing(reduction, sent.tied_sum / machine.speed(config.world_size), update, gather)
