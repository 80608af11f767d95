"""The processes of a job: how they find each other, and how an error on one ends them all."""

import contextlib
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from megamm.data.forked_pool import end_with_parent
from megamm.data.loader.workers import WORKER_DIED
from megamm.errors import UserError
from megamm.launcher.reports import Event, Report, has_launcher, kind_of_failure, report
from megamm.parallel.agreement import host_group
from megamm.parallel.before_groups import sharing_through
from megamm.storage import redact
from megamm.training.ranks.attempts import join_attempt
from megamm.training.ranks.node_settings import name_gloo_interface
from megamm.training.ranks.roll_call import SIGN_SECONDS, RollCall, Silence
from megamm.training.ranks.stop_signal import StoppedInStartUp, StopSignal

_BACKENDS = {"cuda": "nccl", "cpu": "gloo"}
_PATIENCE_SECONDS = 6.0  # with a rank that is slow to learn of a failure, or dead
_LOST_PEER = re.compile(r"gloo|nccl|timed out|timeout", re.IGNORECASE)  # gloo raises a plain RuntimeError
_NAMED_RANK = re.compile(r"^rank \d+ failed: ")
_STOPPED = Report(Event.STOPPED, "a signal came during the start-up, when there was nothing to save.")


class Job:
    def __init__(self) -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.size = int(os.environ.get("WORLD_SIZE", 1))
        self.before_failing: list[Callable[[], None]] = []
        self.meetings = 0  # that this rank's earlier processes have had, in a run in stages
        self.stop_signal = StopSignal()
        self._store: dist.Store = dist.HashStore()
        self._opened: dist.Store | None = None  # by this process, or by the one that it was forked from
        self._alarm: dist.Store | None = None
        self._roll_call: RollCall | None = None
        self._key = ""  # of this attempt's alarm, and the prefix of its other keys
        self._looks = 0  # at the store, that it has answered
        self._finished = threading.Event()
        self._failing = threading.Lock()
        if has_launcher():  # A rank that outlived it would keep the next job out of --save.
            end_with_parent(os.getppid())

    @property
    def device(self) -> torch.device:
        if not torch.cuda.is_available():
            return torch.device("cpu")
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def open_store(self, timeout: timedelta) -> dist.Store:
        """Returns a new connection to the store that all ranks share. Without a launcher's, rank 0 serves one."""
        report(Event.STARTING)
        if self.size == 1:
            return self._store
        if self._opened is None:
            self._opened = store = next(dist.rendezvous("env://", timeout=timeout))[0]
            restarted = Report(Event.OUTAGE, f"rank {self.rank} has been restarted. See its node's output.")
            self._key = join_attempt(store, self.rank, abandon=lambda key: _sound_alarm(store, key, restarted))
        return self._opened.clone()

    def meet(self, timeout: timedelta) -> None:
        """Finds the other ranks. From here on a failure reaches them all, even in a collective or on another node."""
        self._store = self.open_store(timeout)
        if self.size > 1:
            self._alarm = self._store.clone()
            roll = dist.PrefixStore(f"{self._key}/{self.meetings}/roll", self._alarm)
            self._roll_call = RollCall(roll, self.rank, self.size, timeout)
            threading.Thread(target=self._watch, daemon=True).start()
            threading.Thread(target=self._watch_store, args=(timeout,), daemon=True).start()
        self.stop_signal.interrupt_from_now_on()

    def sharing_work(self, topic: str = "data") -> contextlib.AbstractContextManager[None]:
        """Within the block, `from_rank_0` works. Enter it once for each topic, after `meet`."""
        if self.size == 1:
            return contextlib.nullcontext()
        return sharing_through(dist.PrefixStore(f"{self._key}/{self.meetings}/{topic}", self._store), self.rank)

    def take_device(self, backend: str | None) -> None:
        """Starts CUDA, where there is a GPU. `backend` is the one that the user has asked for."""
        check_backend(backend, device := self.device)
        if device.type == "cuda":
            if device.index >= (count := torch.cuda.device_count()):
                raise UserError(f"this node has {count} GPU(s). Start at most that many with --nproc-per-node.")
            torch.cuda.set_device(device)

    def wait_for_all(self) -> None:
        if self._roll_call is not None:
            self._roll_call.wait_for_all(self.say)

    def suspect_self(self, text: str) -> None:
        """Has a collective that times out on any rank blame this one, with that text. An empty one takes it back."""
        if self._roll_call is not None:
            with contextlib.suppress(dist.DistError):
                self._roll_call.suspect_self(text)

    def start_process_groups(self, timeout: timedelta) -> dist.ProcessGroup:
        """Returns a gloo group of all ranks. `timeout` starts to count once the slowest has come here."""
        if self._roll_call is not None:
            name_gloo_interface()
        self.wait_for_all()
        store = dist.PrefixStore(f"{self._key}/{self.meetings}/groups", self._store)
        backend = _BACKENDS[self.device.type]
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout)
        return host_group(timeout)

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            try:
                yield
            finally:
                self.stop_signal.interrupt_no_longer()
        except StoppedInStartUp:
            self._end(self._failure_elsewhere() or _STOPPED)
        except UserError as error:
            self._end(Report(kind_of_failure(str(error), Event.REFUSAL), str(error)))
        except BrokenProcessPool:
            self._end(Report(Event.OUTAGE, WORKER_DIED))
        except KeyboardInterrupt:
            self._end(Report(Event.REFUSAL, "interrupted."))
        except Exception as error:
            # A rank whose peer has gone sees only a broken connection. The peer has said why.
            if cause := self._failure_elsewhere() or self._absence_behind(error):
                self._end(cause)
            details = traceback.format_exc()
            self._end(Report(kind_of_failure(details, Event.CRASH), f"{type(error).__name__}: {error}"), details)

    def finish(self, group: dist.ProcessGroup) -> None:
        """Ranks keep watching for a failure until the last has done its work."""
        dist.barrier(group)
        self._finished.set()
        dist.barrier(group)
        dist.destroy_process_group()

    def _watch(self) -> None:
        while not self._finished.wait(SIGN_SECONDS):
            if cause := self._failure_elsewhere() or self._silence_elsewhere():
                self._end(cause)
            self._looks += 1

    def _watch_store(self, timeout: timedelta) -> None:
        """Ends the job if the store's process is stopped, for whose answer `_watch` would wait for ever."""
        silence = Silence(timeout)
        while not self._finished.wait(SIGN_SECONDS):
            if silence.is_too_long(self._looks):
                cause = (
                    "rank 0 has given no sign of life for --distributed-timeout-minutes, or the launcher that "
                    "coordinates the job has not. See its node's output."
                )
                self._end(Report(Event.OUTAGE, cause))

    def _absence_behind(self, error: Exception) -> Report | None:
        """Names the rank behind a collective that has timed out or broken, which its error does not."""
        if self._roll_call is None or not (isinstance(error, RuntimeError) and _LOST_PEER.search(str(error))):
            return None
        with contextlib.suppress(dist.DistError):
            if absent := self._roll_call.absent_ranks():
                cause = (
                    f"rank {absent[0]} has given no sign of life, and a collective has failed or has outlasted "
                    f"--distributed-timeout-minutes. See the output of {self._roll_call.node_of(absent[0])}.\n"
                    f"{str(error).splitlines()[0]}"
                )
                return Report(Event.OUTAGE, cause)
            if suspicion := self._roll_call.suspicion():
                cause = f"a collective has failed or has outlasted --distributed-timeout-minutes, and {suspicion}"
                return Report(Event.OUTAGE, cause)
        return None

    def _silence_elsewhere(self) -> Report | None:
        with contextlib.suppress(dist.DistError):  # The next look for a failure reports that.
            if self._roll_call is not None and (rank := self._roll_call.silent_rank()) is not None:
                cause = f"rank {rank} has given no sign of life for --distributed-timeout-minutes."
                return Report(Event.OUTAGE, f"{cause} See the output of {self._roll_call.node_of(rank)}.")
        return None

    def _failure_elsewhere(self) -> Report | None:
        try:
            if self._alarm is not None and self._alarm.check([self._key]):
                event, _, text = self._alarm.get(self._key).decode().partition(" ")
                return Report(Event(event), text)
        except dist.DistError:
            if not self._finished.is_set():
                return Report(Event.OUTAGE, "the process that coordinates the job is gone.")
        return None

    def _end(self, cause: Report, details: str | None = None) -> NoReturn:
        """Prints the cause and ends the job. This rank prints the `details` in its place, if there are any."""
        self._failing.acquire()  # The first of the main thread and the watcher speaks.
        cause, is_stop = Report(cause.event, redact(cause.text)), cause.event is Event.STOPPED
        if not is_stop:
            prefix = f"[rank {self.rank}] " if self.size > 1 else ""
            with contextlib.suppress(OSError):  # The console may be on the disk that is full.
                sys.stdout.flush()
                sys.stderr.write(f"{prefix}error: {redact(details or cause.text)}\n")
                sys.stderr.flush()
            report(cause.event, _NAMED_RANK.sub("", cause.text))  # Which rank speaks first is chance.
        if self._alarm is not None:
            named = cause if is_stop else cause._replace(text=f"rank {self.rank} failed: {cause.text}")
            _within_patience(_sound_alarm, self._alarm, self._key, named)
        for action in self.before_failing:
            action()
        all_know = self._alarm is None or _within_patience(self._wait_until_all_have_spoken, self._alarm)
        if is_stop and all_know:
            report(Event.STOPPED)
            self.say(f"stopped: {cause.text}")
        elif is_stop:  # torchrun also signals the ranks that are left after one has died. That calls for a restart.
            report(Event.OUTAGE)
        code = 0 if is_stop and all_know else 1
        if self._alarm is None:
            sys.exit(code)
        os._exit(code)  # A normal exit would wait for collectives that will never finish.

    def _wait_until_all_have_spoken(self, alarm: dist.Store) -> None:
        """Waits until all have printed. Once one rank exits, the launcher ends the others."""
        key = f"{self._key}/spoken"
        with contextlib.suppress(dist.DistError):
            alarm.add(key, 1)
            while alarm.add(key, 0) < self.size:
                time.sleep(SIGN_SECONDS / 4)


def check_backend(backend: str | None, device: torch.device) -> None:
    if backend not in (None, _BACKENDS[device.type]):
        raise UserError(f"--distributed-backend {backend} does not work on {device.type}. Remove the flag.")


def _sound_alarm(store: dist.Store, key: str, cause: Report) -> None:
    with contextlib.suppress(dist.DistError):
        store.compare_set(key, "", f"{cause.event} {cause.text}")


def _within_patience(action: Callable[..., None], *args: object) -> bool:
    """Returns whether `action` has ended. It is left behind if it takes too long, as a call to a stopped store does."""
    thread = threading.Thread(target=action, args=args, daemon=True)
    thread.start()
    thread.join(_PATIENCE_SECONDS)
    return not thread.is_alive()
