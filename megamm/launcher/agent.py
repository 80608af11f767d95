"""torchrun's agent, with other rules in two places.

The stock agent gives its ranks 30 s after a SIGTERM, and then fails. This one waits for them, and succeeds.
The stock agent restarts at once after any failure, a fixed number of times. This one asks the `History`.
"""

import contextlib
import logging
import os
import signal
from typing import Any

from torch.distributed import DistError
from torch.distributed.elastic.agent.server import RunResult, WorkerGroup, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent

from megamm.launcher import slurm
from megamm.launcher.history import History
from megamm.launcher.reports import Event, Inbox
from megamm.launcher.stop_requests import StopRequests

_LOG = logging.getLogger(__name__)
_LEFT = "megamm/launcher_left"  # a key in the store that the nodes' agents share


class Agent(LocalElasticAgent):
    """It leaves by `SystemExit` wherever it has something else to say than torchrun."""

    def __init__(self, history: History, inbox: Inbox, stop: StopRequests, **stock: Any) -> None:
        super().__init__(**stock)
        self._history, self._inbox, self._stop = history, inbox, stop
        self._requests_passed_on = 0

    def run(self, *args: Any, **kwargs: Any) -> RunResult:
        try:
            return super().run(*args, **kwargs)
        except BaseException:
            if self._store is not None:
                with contextlib.suppress(DistError):
                    self._store.set(_LEFT, "")
            raise

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self._history.begin_attempt()
        with self._stop.starting_ranks():
            return super()._start_workers(worker_group)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        result = super()._monitor_workers(worker_group)
        self._history.note(self._inbox.take())
        if result.state is WorkerState.HEALTHY:
            if self._stop.count:
                self._pass_stop_on(worker_group)
        elif result.state is WorkerState.SUCCEEDED:
            if self._stop.count or self._history.phase is Event.STOPPED:
                raise SystemExit(0)  # Other nodes may have left without the barrier at which torchrun would wait.
        elif result.state is WorkerState.FAILED:
            self._history.note_failure([failure.exitcode for failure in result.failures.values()])
            self._prepare_restart(worker_group)
        return result

    def _pass_stop_on(self, worker_group: WorkerGroup) -> None:
        if self._history.phase is Event.STARTING:  # Nothing is lost if torchrun has to kill them.
            self._stop_workers(worker_group)
            raise SystemExit(0)
        if self._requests_passed_on == (count := self._stop.count):
            return
        if not self._requests_passed_on:
            _LOG.info("asked to stop: waiting for the ranks")
            for worker in worker_group.workers:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(worker.id, signal.SIGTERM)
        self._requests_passed_on = count
        if worker_group.group_rank == 0 and self._history.phase is Event.TRAINING:
            slurm.requeue(self._history.has_saved, is_saving=True)

    def _prepare_restart(self, worker_group: WorkerGroup) -> None:
        """Returns once torchrun may restart the ranks, which have failed."""
        history = self._history
        if self._stop.count:  # SIGTERM kills a rank that is still importing, or that has ended already.
            has_lost_steps = history.phase is Event.TRAINING
            raise SystemExit(1 if has_lost_steps or history.was_refused else 0)
        if reason := history.reason_to_give_up() or self._node_has_left():
            _LOG.info("not restarting: %s.", reason)
            raise SystemExit(1)
        _LOG.info("restarting from the last checkpoint in %d s", history.pause())
        if self._stop.comes_within(history.pause()):
            raise SystemExit(0)
        if not self._remaining_restarts:  # torchrun counts the restarts of the whole job.
            self._remaining_restarts += 1
            worker_group.spec.max_restarts += 1

    def _node_has_left(self) -> str | None:
        assert self._store is not None
        with contextlib.suppress(DistError):  # Node 0's agent serves the store.
            if not self._store.check([_LEFT]):
                return None
        return "another node's launcher has ended"
