"""Streams and events. Kernels run at once, but a copy to the host arrives only when the host has waited for it."""

import collections
import threading
import time as host_time
import weakref

import torch

from tests.support.emulated_gpu.patching import unseen
from tests.support.emulated_gpu.places import storage_of, this_gpu
from tests.support.emulated_gpu.tally import WAIT, record

_POISON = 111  # for the types that have no NaN
_in_flight = {}  # each copy's destination and values, by its token, oldest first
_delivering = threading.Lock()
_streams = weakref.WeakSet()
_done = collections.Counter()  # the clock of the host


class Stream:
    cuda_stream = 0

    def __init__(self, device=None, priority=0, **_):
        self.device = this_gpu()
        self.copies = frozenset()  # that are done once this stream is
        self.clock = collections.Counter()  # for each stream, how many of its operators are done by then
        _streams.add(self)

    def follows(self, other, time):
        """Whether what this stream is given now runs after that operator of another."""
        return self.clock[other] >= time or is_done(other, time)

    @staticmethod
    def priority_range():
        return 0, -3

    def wait_stream(self, other):
        self.copies = frozenset(copy for copy in self.copies | other.copies if copy in _in_flight)
        self.clock |= other.clock

    wait_event = wait_stream

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        wait("stream.synchronize", self)

    def query(self):
        _catch_up(self)
        return True

    def is_capturing(self):
        return False

    def __enter__(self):
        _thread.outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *_):
        set_stream(_thread.outer.pop())


class Event:
    def __init__(self, *_, **__):
        self.copies, self.clock = frozenset(), collections.Counter()

    def record(self, stream=None):
        stream = stream or current_stream()
        self.copies, self.clock = stream.copies, stream.clock.copy()
        self.recorded_at = host_time.perf_counter()

    def elapsed_time(self, later):
        """In milliseconds. On a GPU it may be asked only once both have happened."""
        if not all(is_done(stream, time) for event in (self, later) for stream, time in event.clock.items()):
            raise RuntimeError("the host has not waited for these events")
        return 1000 * (later.recorded_at - self.recorded_at)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        wait("event.synchronize", self)

    def query(self):
        _catch_up(self)
        return True


class _Thread(threading.local):
    def __init__(self):
        self.stream = None
        self.outer = []


_thread = _Thread()
_default = []


def default_stream(device=None):
    if not _default:
        _default.append(Stream())
    return _default[0]


def current_stream(device=None):
    return _thread.stream or default_stream()


def set_stream(stream):
    _thread.stream = stream


def wait(why, awaited=None):
    """The host waits: for the current stream, unless it is given another, or an event."""
    record(WAIT, why)
    _catch_up(awaited or current_stream())


def synchronize(device=None):
    record(WAIT, "synchronize")
    for stream in list(_streams):
        _catch_up(stream)
    _deliver(set(_in_flight))


def is_done(stream, time):
    """Whether the host has waited for that operator of the stream."""
    return _done[stream] >= time


def _catch_up(awaited):
    for stream, time in list(awaited.clock.items()):
        _done[stream] = max(_done[stream], time)
    _deliver(awaited.copies)


def read_back(source):
    """A copy to the device finds what the copies before it on its stream have written to that pinned memory."""
    storage, copies = storage_of(source), current_stream().copies
    _deliver({token for token, (to, _) in list(_in_flight.items()) if token in copies and storage_of(to) is storage})


def hold_back(destination):
    """Swaps what was just copied to the host for poison, until the host waits for the current stream."""
    token, stream = object(), current_stream()
    with unseen(), _delivering:
        _in_flight[token] = destination.data, destination.clone()
        destination.data.fill_(torch.nan if destination.is_floating_point() else _POISON)
        stream.copies = frozenset(copy for copy in (*stream.copies, token) if copy in _in_flight)


def copy_to_device(destination, source):
    """The device reads what this stream has copied to the host before, though the host could not yet."""
    with unseen(), _delivering:
        earlier = (_in_flight[token] for token in current_stream().copies if token in _in_flight)
        for held, values in earlier:
            if held.untyped_storage().data_ptr() == source.untyped_storage().data_ptr():
                poison = held.clone()
                held.copy_(values)
                destination.copy_(source)
                held.copy_(poison)


def _deliver(copies):
    with unseen(), _delivering:
        for token in [token for token in _in_flight if token in copies]:
            destination, values = _in_flight.pop(token)
            destination.copy_(values)
