"""Puts the callbacks that the flags ask for around a run's others."""

from typing import Any, TextIO

from megamm.training.care.caretaker import Caretaker
from megamm.training.care.replicas import ReplicaCheck
from megamm.training.care.slow_ranks import SlowRanks
from megamm.training.care.stuck_rank import StuckRank
from megamm.training.saved_state import RunState
from megamm.training.saving import Saver
from megamm.training.tower_phases import TowerPhases
from megamm.training.watching.metrics import Metrics

from megatron.training.callbacks import Callback


def with_care(
    others: list[Callback],
    state: RunState,
    metrics: Metrics,
    saver: Saver,
    towers: TowerPhases | None,
    fields: dict[str, Any],
    log: TextIO,
) -> list[Callback]:
    """`fields` are those of the run's manifests. Every rank must call it."""
    flags, before, after = state.config.care, list[Callback](), list[Callback]()
    if flags.guards_updates or flags.listed_steps:
        caretaker = Caretaker(state, metrics, saver, fields, log)
        before.append(caretaker.guard)
        after.append(caretaker)
    if flags.names_ranks and state.job.size > 1:
        before.append(SlowRanks(state, metrics))
    if flags.names_ranks:
        after.append(StuckRank(state.job, state.config.sharding.timeout_minutes))
    if flags.replica_interval:
        after.append(ReplicaCheck(state, towers, flags.replica_interval))
    return [*before, *others, *after]
