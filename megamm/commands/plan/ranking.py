"""Estimates the layouts, and orders those that fit."""

import functools
import itertools
from typing import NamedTuple

from megamm.commands.plan.layouts import Candidate, candidates
from megamm.commands.plan.memory import Memory, MemoryModel
from megamm.commands.plan.own_forward import takes
from megamm.commands.plan.timing import TimeModel, Timing
from megamm.commands.plan.workload import Workload
from megamm.errors import UserError
from megamm.training.setup.layout_rules import plan_stages

GIB = 2**30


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
    def __init__(self, workload: Workload) -> None:
        self._workload, self._usable_bytes = workload, workload.flags.usable_bytes
        self._memory, self._time = MemoryModel(workload), TimeModel(workload)

    def as_given(self) -> Candidate:
        return Candidate(*plan_stages(self._workload.config, self._workload.sizes))

    def estimate(self, layout: Candidate) -> Estimate:
        memories = self._memory(layout, exact=True)
        return Estimate(layout, self._timing(layout), memories, max(memories).total <= self._usable_bytes)

    def plan(self) -> Plan:
        layouts = list(candidates(self._workload.config, self._workload.sizes, self._workload.flags.gpus_per_node))
        layouts = [layout for layout in layouts if takes(self._workload.model, layout)]
        one_for = {layout.tp: layout for layout in layouts}
        shardable = {tp for tp, layout in one_for.items() if tp == 1 or self._builds(layout)}
        layouts = [layout for layout in layouts if layout.tp in shardable]
        try:
            given = self.estimate(self.as_given())
        except UserError:
            if not layouts:
                raise
            given = None
        layouts.sort(key=lambda layout: (round(self._timing(layout).seconds, 9), len(layout.flags)))
        at_least = functools.cache(lambda layout: max(self._memory(layout, exact=False)).total)
        hopeful = (self.estimate(layout) for layout in layouts if at_least(layout) <= self._usable_bytes)
        fitting = list(itertools.islice((one for one in hopeful if one.fits), self._workload.flags.top))
        return Plan(len(layouts), fitting, None if fitting else self.estimate(min(layouts, key=at_least)), given)

    def _builds(self, layout: Candidate) -> bool:
        """Returns whether the model can be cut so. One with unusual projections takes no tensor parallelism."""
        try:
            self._memory.states(layout, exact=False)
        except UserError:
            return False
        return True

    def _timing(self, layout: Candidate) -> Timing:
        return self._time(layout, self._memory.states(layout, exact=False), self._memory.cut(layout))
