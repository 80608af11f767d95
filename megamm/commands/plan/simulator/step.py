"""Plays whole steps: the towers, the pipeline's passes, the reductions and the update, on every replica."""

import math
from typing import Literal, NamedTuple

import numpy as np

from megamm.commands.plan.layouts import Candidate
from megamm.commands.plan.memory import MemoryModel
from megamm.commands.plan.simulator.closing import closing_seconds
from megamm.commands.plan.simulator.flops import MEDIA_TOKENS, TOKENS, flops_of
from megamm.commands.plan.simulator.machine import Machine
from megamm.commands.plan.simulator.passes import Decoder, Passes
from megamm.commands.plan.simulator.schedule import BACKWARD, FORWARD, Played, schedule_for
from megamm.commands.plan.simulator.shares import Shares
from megamm.commands.plan.simulator.towers import TowerTimes, slowest_of
from megamm.commands.plan.simulator.traffic import Traffic, step_traffic
from megamm.commands.plan.workload import Workload
from megamm.training.setup.towers import on_all_stages

type Kind = Literal["towers", "forward", "backward", "head", "transfer", "update"]


class Phase(NamedTuple):
    """What ranks do before or after the pipeline. The arrays are [pipeline ranks, columns]."""

    kind: Kind
    name: str
    starts: np.ndarray
    seconds: np.ndarray


class Simulated(NamedTuple):
    """A few steps. Arrays end with a column for each replica of each step."""

    layout: Candidate
    work: np.ndarray  # [fields of `Work`, micro-batches, columns]
    passes: Passes
    towers: np.ndarray  # [directions, micro-batches, columns]: seconds in the first chunk's passes
    played: Played
    phases: list[Phase]
    seconds: np.ndarray  # [steps]
    around_bytes: np.ndarray  # [pipeline ranks]: sent for the towers on all stages


class Timing(NamedTuple):
    seconds: float  # of an average step
    bubble: float  # the share of the schedule in which a stage waits, if all take equally long
    idle: float  # the share of a simulated step in which an average rank waits for others
    traffic: Traffic  # the most of any rank
    flops_a_second: float  # the useful ones of an average rank


class Simulator:
    def __init__(self, workload: Workload, memory: MemoryModel, machine: Machine) -> None:
        self._workload, self._memory, self._machine = workload, memory, machine
        self._models, self._shares = flops_of(workload), Shares(workload)
        self._towers = TowerTimes(workload, machine, self._models, self._shares)
        self._has_media = self._shares.average[MEDIA_TOKENS] > 0
        model, sizes = workload.model, workload.model.sizes
        in_ends = sizes.vocabulary * sizes.hidden * (1 if model.is_tied else 2)
        # FSDP has nothing to hide the embedding's, the head's and one layer's transfers behind.
        self._prefetched = max(0, 1 - in_ends / sum(x.numel() for x in model.skeleton.parameters()) - 1 / sizes.layers)

    @property
    def towers_in_layers(self) -> float:
        """Returns how many of the decoder's layers cost as much as the towers."""
        own, work = self._models[0], self._shares.average
        return float((own.towers @ work).sum() / max(1, own.of_a_layer(work)))

    def least_seconds(self, layout: Candidate, bare: bool = False) -> float:
        """Returns the time if no rank waited but to fill and drain the pipeline. It is quick to find.

        `bare` leaves out what depends on the towers' placement and on the type of context parallelism.
        """
        found = self._passes(layout, np.stack([self._shares.average, self._shares.least], 1), bare)
        is_overlapped = layout.chunks_a_rank > 1 and layout.config.overlap.pipeline
        average, least = (found.seconds if is_overlapped else found.seconds + found.sending).sum(0).T
        busy = layout.micro_batches * average.reshape(-1, layout.pp).sum(0)
        if self._has_media and not bare:
            towers = layout.micro_batches * self._towers.evenly_shared(layout)
            if on_all_stages(layout.config, self._workload.model):
                busy += towers / layout.pp
            else:
                busy[0] += towers
        filling = np.cumsum(least[: layout.pp]) - least[: layout.pp]
        state = self._memory.states(layout, exact=False)[0]
        return float((busy + filling).max() + sum(closing_seconds(layout, self._machine, state, (np.inf, np.inf))))

    def simulate(self, layout: Candidate) -> Simulated:
        work, overlap, together = self._shares.work(layout), layout.config.overlap, _replicas_in_step(layout)
        found, clock = self._passes(layout, work), _Clock(layout, work.shape[-1])
        towers, around = np.zeros((2, *work.shape[1:])), None
        sharing = layout.dp if layout.config.towers.are_balanced else 1
        if self._has_media and on_all_stages(layout.config, self._workload.model):
            around = self._towers.on_all_stages(layout)
            clock.run("transfer", "The towers' weights go to the later stages", around.weights)
            clock.run("towers", "Towers, forward", around.encoding[FORWARD])
            clock.wait_for(sharing, all_stages=True)
            clock.run("transfer", "Features go to the first stage", around.features)
            clock.wait_for(together)
        elif self._has_media:
            towers = self._towers.on_first_stage(layout)

        seconds = slowest_of(found.seconds, together)
        seconds[:, 0] += slowest_of(towers, together)
        shape = layout.pp, layout.chunks_a_rank, layout.micro_batches
        played = schedule_for(*shape, overlap.pipeline, overlap.warmup_flush).play(seconds, found.sending)
        played = played._replace(starts=played.starts + clock.now[0])
        clock.now = (played.starts + seconds)[BACKWARD, : layout.pp, -1]

        if around and self._towers.trained_values:
            clock.wait_for(sharing, all_stages=True)
            clock.run("transfer", "The features' gradients return", around.features)
            clock.run("towers", "Towers, backward", around.encoding[BACKWARD])
            clock.wait_for(1, all_stages=True)
            clock.run("transfer", "The towers' gradients go to the first stage", around.gradients)
        self._close(layout, clock, covers=(seconds[FORWARD, 0, 0].mean(), seconds[BACKWARD, 0, -1].mean()))
        steps, sent = clock.now.max(0)[:: layout.dp], around.sent if around else np.zeros(layout.pp)
        return Simulated(layout, work, found, towers, played, clock.phases, steps, sent)

    def timing(self, simulated: Simulated) -> Timing:
        layout, seconds = simulated.layout, float(simulated.seconds.mean())
        count, waits = layout.micro_batches, (layout.pp - 1) / layout.chunks_a_rank
        sent = count * self._shares.average[TOKENS] * sum(one.sent_a_token() for one in self._decoders(layout))
        for rank, state in enumerate(self._memory.states(layout, exact=False)):
            once = step_traffic(layout, state)
            data = count * state.sent_a_micro_batch + once.reduction + once.gather + state.muon.sent
            sent[rank] += Traffic(once.tensor_sum, pipeline=once.tied_sum + simulated.around_bytes[rank], data=data)
        in_pipeline = simulated.passes.seconds.sum() + simulated.towers.sum() + simulated.played.blocked.sum()
        busy = in_pipeline + sum(phase.seconds.sum() for phase in simulated.phases)
        idle = max(0, 1 - float(busy / (layout.pp * layout.dp * simulated.seconds.sum())))
        speed = self._shares.useful_flops / (seconds * layout.config.world_size)
        return Timing(seconds, waits / (count + waits), idle, Traffic(*np.max(sent, 0).tolist()), speed)

    def _decoders(self, layout: Candidate, bare: bool = False) -> list[Decoder]:
        return [Decoder(layout, self._machine, flops, self._memory.cut(layout), bare) for flops in self._models]

    def _passes(self, layout: Candidate, work: np.ndarray, bare: bool = False) -> Passes:
        """A reference model's pass is part of the model's forward pass."""
        first, *others = (decoder.passes(work) for decoder in self._decoders(layout, bare))
        found = Passes(*(np.sum(parts, 0) for parts in zip(first, *others, strict=True)))
        sharding = layout.config.sharding
        if sharding.fsdp:  # Both passes gather the weights, unless those stay, and the second reduces fp32 gradients.
            forward = layout.value_bytes / (2 * layout.value_bytes + 4) if sharding.reshard_after_forward else 0
            sent = self._memory.states(layout, exact=False)[0].sent_a_micro_batch
            both = np.full_like(found.layers[FORWARD], sent / self._machine.speed(layout.ranks_a_stage))
            sending = np.stack([forward * both, (1 - forward) * both])
            found = found.with_transfer(sending, np.minimum(found.layers, sending * self._prefetched))
        if layout.config.offload.layers:  # A layer's copy runs behind one other layer, out and back.
            a_token = [self._memory.offloaded(layout, chunk) for chunk in range(len(layout.stages))]
            copying = np.multiply.outer(a_token, work[TOKENS]) / self._machine.to_host
            shares = np.minimum(1, layout.config.offload.layers / np.maximum(layout.stages, 1))
            found = found.with_transfer(copying, np.einsum("dc...,c->dc...", found.seconds - found.head, shares))
        return found

    def _close(self, layout: Candidate, clock: "_Clock", covers: tuple[float, float]) -> None:
        """Only the first stage's buckets are small enough to hide behind a pass."""
        states = enumerate(self._memory.states(layout, exact=False))
        closings = [closing_seconds(layout, self._machine, state, (0, 0) if rank else covers) for rank, state in states]
        reduction, tied_sum, update, gather = np.array(closings).T[..., None]
        clock.wait_for(layout.dp)
        clock.run("transfer", "Gradients are reduced", reduction)
        clock.wait_for(layout.dp, all_stages=True)  # for the norm
        clock.run("transfer", "The tied embedding's gradients are summed", tied_sum)
        clock.run("update", "The optimizer's update", update)
        clock.run("transfer", "The new weights are gathered", gather)


class _Clock:
    """The time on each pipeline rank of each column, outside the pipeline's passes."""

    def __init__(self, layout: Candidate, columns: int) -> None:
        self.now, self.phases = np.zeros((layout.pp, columns)), list[Phase]()

    def run(self, kind: Kind, name: str, seconds: np.ndarray | float) -> None:
        self.phases.append(Phase(kind, name, self.now, np.broadcast_to(seconds, self.now.shape)))
        self.now = self.now + seconds

    def wait_for(self, replicas: int, all_stages: bool = False) -> None:
        self.now = slowest_of(self.now, replicas)
        if all_stages:
            self.now = np.broadcast_to(self.now.max(0), self.now.shape)


def _replicas_in_step(layout: Candidate) -> int:
    """Returns how many neighbouring replicas share experts or FSDP's shards, and so meet in every layer."""
    local_ranks, shards = layout.tp * layout.cp, [layout.ep]
    if layout.config.sharding.fsdp:
        shards += [layout.tp * layout.fsdp_shards, layout.ep * layout.expert_shards if layout.ep > 1 else 1]
    return math.lcm(local_ranks, *shards) // local_ranks
