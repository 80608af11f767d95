"""Estimates the layouts, and orders those that fit."""

import functools
import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from megamm.commands.plan.layouts import Candidate, candidates, variants
from megamm.commands.plan.memory import Memory, MemoryModel
from megamm.commands.plan.own_forward import takes
from megamm.commands.plan.simulator.machine import Machine, h100_cluster
from megamm.commands.plan.simulator.step import Simulator, Timing
from megamm.commands.plan.workload import Workload
from megamm.errors import UserError
from megamm.training.setup.dropout_rules import check_dropout_fits
from megamm.training.setup.layout_rules import check_batch_sizes, plan_stages
from megamm.training.setup.overlap_rules import check_shared_experts

GIB = 2**30
# Very uneven packs leave every layout far above its least time. The search then ends after so many simulations.
_MOST_SIMULATED = 200
_LEANEST_TRIED = 16  # for the smallest, if none fits


class Estimate(NamedTuple):
    layout: Candidate
    timing: Timing
    memories: list[Memory]  # by pipeline rank
    fits: bool

    @property
    def fullest(self) -> Memory:
        return max(self.memories)


class Plan(NamedTuple):
    considered: int
    fitting: list[Estimate]  # the fastest, in order
    smallest: Estimate | None  # if none fits
    given: Estimate | None  # the layout flags as they are, if they are a layout by themselves


class Planner:
    def __init__(self, workload: Workload, machine: Machine | None = None) -> None:
        self._workload, self._usable_bytes = workload, workload.flags.usable_bytes
        self.machine = machine or h100_cluster(workload.config.bf16, workload.flags.gpus_per_node)
        self._memory = MemoryModel(workload)
        self.simulator = Simulator(workload, self._memory, self.machine)
        self._least_bytes = functools.cache(lambda layout: max(self._memory(layout, exact=False)).total)

    def as_given(self) -> Candidate:
        layout = Candidate(*plan_stages(self._workload.config, self._workload.sizes))
        self._check(layout)
        return layout

    def estimate(self, layout: Candidate, timing: Timing | None = None) -> Estimate:
        memories = self._memory(layout, exact=True)
        return Estimate(layout, timing or self._timing(layout), memories, max(memories).total <= self._usable_bytes)

    def plan(self) -> Plan:
        workload = self._workload
        layouts = list(filter(self._runs, candidates(workload.config, workload.sizes, workload.flags.gpus_per_node)))
        one_for = {layout.tp: layout for layout in layouts}
        shardable = {tp for tp, layout in one_for.items() if tp == 1 or self._builds(layout)}
        layouts = [layout for layout in layouts if layout.tp in shardable]
        try:
            given = self.estimate(self.as_given())
        except UserError:
            if not layouts:
                raise
            given = None
        if fitting := self._fastest(layouts):
            return Plan(len(layouts), fitting, None, given)
        leanest = heapq.nsmallest(_LEANEST_TRIED, layouts, self._least_bytes)
        smallest = min(itertools.chain(*map(self._variants, leanest)), key=self._least_bytes)
        return Plan(len(layouts), [], self.estimate(smallest), given)

    def _fastest(self, layouts: list[Candidate]) -> list[Estimate]:
        """Returns the fastest that fit, each in its best variant. It simulates only those that could be among them."""
        top, best, simulated = self._workload.flags.top, dict[Candidate, Estimate](), 0
        to_be_listed = float("inf")
        for least, layout, variant in self._by_least_seconds(layouts):
            if least >= to_be_listed or (len(best) >= top and simulated >= _MOST_SIMULATED + top):
                break
            to_beat = min(to_be_listed, best[layout].timing.seconds) if layout in best else to_be_listed
            if least >= to_beat or self._least_bytes(variant) > self._usable_bytes:
                continue
            timing, simulated = self._timing(variant), simulated + 1
            if timing.seconds < to_beat and (estimate := self.estimate(variant, timing)).fits:
                best[layout] = estimate
                if len(best) >= top:
                    to_be_listed = sorted(one.timing.seconds for one in best.values())[top - 1]
        return sorted(best.values(), key=lambda one: (round(one.timing.seconds, 9), len(one.layout.flags)))[:top]

    def _by_least_seconds(self, layouts: list[Candidate]) -> Iterator[tuple[float, Candidate, Candidate]]:
        """Yields each variant with its least time and its layout, in that time's order, and makes none before need."""
        waiting, numbers = list[tuple[float, int, Candidate, Candidate]](), itertools.count()
        bare = {one: self.simulator.least_seconds(one, bare=True) for one in layouts if self._state_fits(one)}
        for layout in (*sorted(bare, key=lambda one: (round(bare[one], 9), len(one.flags))), None):
            while waiting and (layout is None or waiting[0][0] <= bare[layout]):
                least, _, of, variant = heapq.heappop(waiting)
                yield least, of, variant
            if layout is None:
                return
            for variant in self._variants(layout):
                heapq.heappush(waiting, (self.simulator.least_seconds(variant), next(numbers), layout, variant))

    def _variants(self, layout: Candidate) -> Iterator[Candidate]:
        workload = self._workload
        return filter(self._runs, variants(layout, workload.model, workload.sizes, self.simulator.towers_in_layers))

    def _state_fits(self, layout: Candidate) -> bool:
        """Says whether an average stage has room for its weights, gradients and optimizer, which no variant changes."""
        states = self._memory.states(layout, exact=False)
        return sum(one.weights + one.gradients + one.optimizer for one in states) <= self._usable_bytes * layout.pp

    def _check(self, layout: Candidate) -> None:
        """Refuses what training refuses for the sake of this model, or of the run's other batch sizes."""
        check_batch_sizes(layout.config, layout.stages, packs_done=0)
        check_dropout_fits(layout.config, self._workload.objective)
        check_shared_experts(layout.config, self._workload.model)

    def _runs(self, layout: Candidate) -> bool:
        try:
            self._check(layout)
        except UserError:
            return False
        return takes(self._workload.model, layout)

    def _builds(self, layout: Candidate) -> bool:
        """Returns whether the model can be cut so. One with unusual projections takes no tensor parallelism."""
        try:
            self._memory.states(layout, exact=False)
        except UserError:
            return False
        return True

    def _timing(self, layout: Candidate) -> Timing:
        return self.simulator.timing(self.simulator.simulate(layout))
