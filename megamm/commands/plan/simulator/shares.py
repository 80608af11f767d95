"""Gives each step's packs to replicas and their media to ranks, by the functions that training uses."""

import functools
import itertools
from typing import Any, cast

import numpy as np

from megamm.commands.plan.layouts import Candidate
from megamm.commands.plan.simulator.flops import TOKENS, per_unit
from megamm.commands.plan.workload import Workload
from megamm.data.batch import Work
from megamm.data.setup import DataSetup
from megamm.data.stream.packing import assign_by_cost
from megamm.data.towers.media_assignment import TowerOptions
from megamm.parallel.media_spread import assign_largest_first


class Shares:
    """Arrays have one column for each replica of each step, step after step."""

    def __init__(self, workload: Workload) -> None:
        config, unused = workload.config, cast(Any, None)
        self._config, self._packs = config, list(itertools.chain(*workload.steps.timed))
        self._splits_media = not workload.model.family.own_forward
        count = workload.objective.flops(workload.model, config.optimizer.freeze)
        towers = TowerOptions(config.towers.are_balanced)
        setup = DataSetup({}, unused, config.data.seq_length, "", unused, cost=count, towers=towers)
        self._work = np.array([pack.work for pack in self._packs], dtype=float)
        self._costs, self._item_cost = self._work @ per_unit(setup.replica_cost), per_unit(count)
        self.useful_flops = float((self._work @ self._item_cost).sum()) / len(workload.steps.timed)  # of a step
        self.average = self._padded(self._work.mean(0) * config.steps.micro_batch_size)  # of a micro-batch
        self.least = self._padded(self._work.min(0) * config.steps.micro_batch_size)
        self._micro_batches = functools.cache(self._assign_packs)
        self._pieces = functools.cache(self._cut_media)
        self._tower_work = functools.cache(self._assign_media)

    def work(self, layout: Candidate) -> np.ndarray:
        """Returns [fields of `Work`, micro-batches, columns]."""
        return self._padded(self._work[self._micro_batches(layout.dp)].sum(2).T)

    def tower_work(self, layout: Candidate, stages: int, round_size: int) -> np.ndarray:
        """Returns [fields, rounds, columns, local ranks, `stages`]: what each rank encodes of so many micro-batches."""
        return self._tower_work(layout.dp, self.local_ranks(layout), stages, round_size)

    def local_ranks(self, layout: Candidate) -> int:
        """Returns how many ranks of a stage share a micro-batch's media."""
        return layout.tp * layout.cp if self._splits_media else 1

    def _padded(self, work: np.ndarray) -> np.ndarray:
        if self._config.kernels.fixed_shapes:
            work[TOKENS] = self._config.data.seq_length * self._config.steps.micro_batch_size
        return work

    def _assign_packs(self, dp: int) -> np.ndarray:
        """Returns the packs' numbers: [columns, micro-batches, packs]."""
        a_step, size = self._config.global_batch_size, self._config.steps.micro_batch_size
        starts = range(0, len(self._packs), a_step)
        steps = [start + np.array(assign_by_cost(self._costs[start:][:a_step].tolist(), dp)) for start in starts]
        return np.concatenate(steps).reshape(len(steps) * dp, -1, size)

    def _cut_media(self, local_ranks: int, groups: int) -> tuple[np.ndarray, list[range]]:
        """Returns the work of all that is assigned whole, and each pack's rows of that."""
        pieces = [[x for item in pack.media for x in item.pieces(local_ranks, groups)] for pack in self._packs]
        work = np.array(list(itertools.chain(*pieces)), dtype=float).reshape(-1, len(Work._fields))
        edges = itertools.accumulate(map(len, pieces), initial=0)
        return work, list(itertools.starmap(range, itertools.pairwise(edges)))

    def _assign_media(self, dp: int, local_ranks: int, stages: int, round_size: int) -> np.ndarray:
        packs, replicas = self._micro_batches(dp), dp if self._config.towers.are_balanced else 1
        work, rows_of = self._pieces(local_ranks, replicas * stages)
        costs = (work @ self._item_cost).tolist()
        ranks, owners = replicas * local_ranks * stages, np.zeros(len(work), dtype=int)
        rounds = range(0, packs.shape[1], round_size)
        for group, (first, column) in enumerate(itertools.product(rounds, range(0, len(packs), replicas))):
            held = packs[column : column + replicas, first : first + round_size].flatten().tolist()
            rows = [row for pack in held for row in rows_of[pack]]
            chosen = assign_largest_first([costs[row] for row in rows], ranks, [None] * len(rows))
            owners[rows] = [group * ranks + rank for rank in chosen]
        shape = len(rounds), len(packs), local_ranks, stages
        return np.stack([np.bincount(owners, field, minlength=np.prod(shape)).reshape(shape) for field in work.T])
