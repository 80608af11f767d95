"""How long the towers take under each placement, and what their features and weights cost to send."""

from typing import NamedTuple

import numpy as np

from megamm.commands.plan.layouts import Candidate
from megamm.commands.plan.simulator.flops import MEDIA_TOKENS, ModelFlops
from megamm.commands.plan.simulator.machine import Machine
from megamm.commands.plan.simulator.schedule import BACKWARD, FORWARD
from megamm.commands.plan.simulator.shares import Shares
from megamm.commands.plan.simulator.traffic import away
from megamm.commands.plan.towers import tower_bytes
from megamm.commands.plan.workload import Workload
from megamm.training.setup.towers import rows_a_call


class AroundPipeline(NamedTuple):
    """The seconds of the towers on all stages."""

    weights: float  # to send the trained weights to the later stages
    encoding: np.ndarray  # [directions, pipeline ranks, columns]
    features: np.ndarray  # [columns]: to send them to the first stage, and as long for their gradients to return
    gradients: float  # to add the weights' gradients up on the first stage
    sent: np.ndarray  # [pipeline ranks]: the bytes of all those transfers, on average


class TowerTimes:
    def __init__(self, workload: Workload, machine: Machine, models: list[ModelFlops], shares: Shares) -> None:
        config, model = workload.config, workload.model
        self._machine, self._models, self._shares = machine, models, shares
        component_of, width = model.family.component_of, 2 if config.bf16 else 4
        trained = [name for name in model.trained(config.optimizer.freeze) if component_of(name) != "language"]
        self.trained_values = sum(model.skeleton.get_parameter(name).numel() for name in trained)
        self._tower_trains = any(component_of(name) != "projector" for name in trained)
        self._kept = {x: tower_bytes(model, config.optimizer.freeze, x, width).kept for x in (False, True)}
        running = (one.model.sizes for one in models if one.towers.any())
        self._feature_bytes = [(1 + sizes.deepstack) * sizes.hidden * width for sizes in running]

    def evenly_shared(self, layout: Candidate) -> float:
        """Returns the seconds of an average micro-batch, if the ranks of a stage had equal shares."""
        work = self._shares.average[:, None] / self._shares.local_ranks(layout)
        return float(self._seconds(layout, work, repeated=0).sum())

    def on_first_stage(self, layout: Candidate) -> np.ndarray:
        """Returns what they add to the first chunk's passes: [directions, micro-batches, columns]."""
        count = layout.micro_batches
        size = min(layout.config.towers.micro_batches or count, count)
        work = self._shares.tower_work(layout, 1, size)[..., 0]
        seconds = self._seconds(layout, work, repeated=0)
        if layout.config.towers.are_balanced:  # Every rank waits for the busiest, and then for its features.
            crossing = work[MEDIA_TOKENS] * away(layout.dp) / self._machine.speed(layout.ranks_a_stage)
            seconds[FORWARD] += crossing * sum(self._feature_bytes)
            seconds[BACKWARD] += crossing * sum(self._feature_bytes[:1]) * bool(self.trained_values)
            rounds = slowest_of(seconds.max(-1), layout.dp)
        else:
            rounds = seconds.max(-1)
        firsts, found = np.arange(0, count, size), np.zeros((2, count, rounds.shape[-1]))
        found[FORWARD, firsts], found[BACKWARD, np.minimum(firsts + size, count) - 1] = rounds
        return found

    def on_all_stages(self, layout: Candidate) -> AroundPipeline:
        work = self._shares.tower_work(layout, layout.pp, layout.micro_batches)[:, 0]
        tokens, speed = work[MEDIA_TOKENS], self._machine.speed(layout.config.world_size)
        encoding = self._seconds(layout, work, self._repeated(layout, tokens)).max(2).swapaxes(1, 2)
        # A first stage receives what the ranks with its local rank have made.
        arriving = tokens.sum(2) - (0 if layout.config.towers.are_balanced else tokens[..., 0])
        features = arriving.max(1) * sum(self._feature_bytes) / speed
        weights, gradients = (self.trained_values * width for width in (layout.value_bytes, layout.gradient_bytes))
        sent = tokens.mean((0, 1)) * sum(self._feature_bytes) + gradients
        sent[0] = weights + arriving.mean() * self._feature_bytes[0] * bool(self.trained_values)
        return AroundPipeline(weights / speed, encoding, features, gradients / speed, sent)

    def _seconds(self, layout: Candidate, work: np.ndarray, repeated: np.ndarray | float) -> np.ndarray:
        """Returns [directions, ...]. `repeated` is the share of the forward pass whose activations were not kept."""
        rates, own = self._machine.towers, np.tensordot(self._models[0].towers, work, 1)
        forward = own[FORWARD] / rates.forward
        again = forward * (repeated + layout.recomputes) * self._tower_trains
        seconds = np.stack([forward, own[BACKWARD] / rates.backward + again])
        if layout.config.offload.layers and self._tower_trains:
            seconds = np.maximum(seconds, work[MEDIA_TOKENS] * self._kept[layout.recomputes] / self._machine.to_host)
        for reference in self._models[1:]:
            seconds[FORWARD] += np.tensordot(reference.towers[FORWARD], work, 1) / rates.forward
        return seconds

    def _repeated(self, layout: Candidate, tokens: np.ndarray) -> np.ndarray:
        """Returns the share of each rank's calls whose activations do not fit --tower-memory beside the features."""
        if layout.config.offload.layers:  # They wait on the host.
            return np.zeros_like(tokens)
        moved, budget = tokens.copy(), layout.config.towers.memory_bytes
        moved[..., 0] += tokens.sum(-1)
        features = moved * sum(self._feature_bytes)
        fitting = (budget - np.where(features <= budget, features, 0)) / max(self._kept[layout.recomputes], 1)
        call = np.maximum(1, np.minimum(tokens, rows_a_call(layout.config) or np.inf))
        return np.where(fitting >= tokens, 0, 1 - fitting // call * call / np.maximum(tokens, 1))


def slowest_of(seconds: np.ndarray, neighbours: int) -> np.ndarray:
    """Gives each column the time of the slowest in its run of so many, as where those wait for each other."""
    return seconds.reshape(*seconds.shape[:-1], -1, neighbours).max(-1).repeat(neighbours, -1)
