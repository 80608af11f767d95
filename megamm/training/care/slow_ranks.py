"""Names a rank that takes longer over its own work than its share of the step explains."""

import socket
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from megamm.compat.work_clock import WorkClock
from megamm.parallel.agreement import gather_objects
from megamm.training.saved_state import RunState
from megamm.training.watching.metrics import Metrics

from megatron.training.callbacks import Callback, CallbackContext

_SLOW = 1.25  # times as long as its peers
_NOTABLE_SECONDS = 0.05  # that a rank must also take longer
_IN_A_ROW, _REMEMBERED = 5, 100  # timed steps
_USUAL_GAP = 10  # Steps from one that is timed to the next, while no rank is under suspicion.


class Timing(NamedTuple):
    """Of one rank in one step."""

    seconds: float
    tokens: float
    attended: float
    tower_rows: float


class SlowRanks(Callback):
    """It must precede the feed among the callbacks, as a rank's own work includes getting its data."""

    def __init__(self, state: RunState, metrics: Metrics) -> None:
        self._state, self._steps = state, 0
        self._running: WorkClock | None = None
        self._stopped: tuple[WorkClock, tuple[float, ...]] | None = None
        self._timings: deque[list[Timing]] = deque(maxlen=_REMEMBERED)
        self._suspects_any, self._named = False, set[int]()
        metrics.additions.append(self._compare)

    def on_train_start(self, context: CallbackContext) -> None:
        own = socket.gethostname(), self._state.models.layout.pp.rank
        self._hosts, self._stages = zip(*gather_objects(own, self._state.group), strict=True)

    def on_train_step_start(self, context: CallbackContext) -> None:
        self._stop_clock(context)
        self._steps += 1
        is_due = self._steps <= _USUAL_GAP or self._steps % _USUAL_GAP == 0 or self._suspects_any
        runs = context.train_state.iteration + 1 not in self._state.config.care.listed_steps
        if is_due and runs and self._steps > 1:  # The first compiles.
            self._running = WorkClock(self._state.job.device)

    def _stop_clock(self, context: CallbackContext) -> None:
        if self._running is not None:
            self._running.stop()
            self._stopped, self._running = (self._running, self._share_of_step()), None

    on_log = on_eval_start = on_train_end = _stop_clock

    def _share_of_step(self) -> tuple[float, ...]:
        loader = self._state.loader
        parts: list[Any] = [*(batch.towers for batch in loader.batches if batch.towers), *loader.shares.values()]
        rows = sum(sum(call.rows) for part in parts for call in part.calls if not call.cached)
        return sum(x.work.tokens for x in loader.batches), sum(x.work.attended for x in loader.batches), rows

    def _compare(self, line: dict[str, Any]) -> dict[str, Any]:
        """Judges the step before this one, which the device has finished by now. Every rank must call it."""
        if self._stopped is None or line.get("seconds") is None:
            return {}
        (clock, share), self._stopped = self._stopped, None
        self._timings.append(gather_objects(Timing(clock.seconds(), *share), self._state.group))
        factors = slowness(np.array(self._timings), np.array(self._stages))[-_IN_A_ROW:]
        is_slow = factors > _SLOW
        self._named &= set(np.flatnonzero(is_slow.any(0)).tolist())
        suspects = set(np.flatnonzero(is_slow[-1]).tolist()) - self._named
        self._suspects_any = bool(suspects)
        slow = {rank: float(np.median(factors[:, rank])) for rank in suspects if is_slow[:, rank].sum() == _IN_A_ROW}
        for rank, factor in sorted(slow.items()):
            self._state.job.say(
                f"notice: rank {rank} on {self._hosts[rank]} is slow. In {_IN_A_ROW} timed steps its own work took "
                f"{factor:.1f} times as long as its share explains. Check its device, and what else runs on its host."
            )
        self._named |= slow.keys()
        slowest = max(slow, key=slow.__getitem__, default=None)
        return {} if slowest is None else {"slow_rank": slowest, "slow_rank_factor": slow[slowest]}


def slowness(timings: np.ndarray, stages: np.ndarray) -> np.ndarray:
    """Returns [steps, ranks] from [steps, ranks, the fields of `Timing`]: each rank's time over its peers'.

    Each pipeline stage's times are fitted to its ranks' shares, and a rank's peers are those of its stage. One that has
    none is thus compared with its own past, and with how the other stages compare with theirs.
    """
    seconds, shares = timings[..., 0], np.concatenate([np.ones_like(timings[..., :1]), timings[..., 1:]], -1)
    ratios, factors = np.ones_like(seconds), np.ones_like(seconds)
    members = [np.flatnonzero(stages == stage) for stage in np.unique(stages)]
    for ranks in members:
        # By relative errors, so that a step with a save in it counts for little.
        relative = shares[:, ranks] / seconds[:, ranks, None]
        ratios[:, ranks] = 1 / (relative @ _costs(relative.reshape(-1, relative.shape[-1]))).clip(min=0.01)
    for ranks in members:
        peers = ratios[:, ranks] if len(ranks) > 1 else ratios
        factors[:, ranks] = ratios[:, ranks] / np.quantile(peers, 0.5, axis=1, method="lower", keepdims=True)
    return np.where(seconds - seconds / factors > _NOTABLE_SECONDS, factors, 1)


def _costs(rows: np.ndarray) -> np.ndarray:
    """Fits `rows @ costs` to 1. No cost is negative, or a slow rank's small share would pass for the cause."""
    is_used = np.ones(rows.shape[1], bool)
    while True:
        costs = np.zeros(len(is_used))
        costs[is_used], *_ = np.linalg.lstsq(rows[:, is_used], np.ones(len(rows)))
        if costs.min() >= 0:
            return costs
        is_used[np.argmin(costs * rows.mean(0))] = False
