"""Streams and events. Kernels run at once, but a copy to the host arrives only when the host has waited for it."""

import threading

import torch

from tests.support.emulated_gpu.patching import unseen
from tests.support.emulated_gpu.places import this_gpu
from tests.support.emulated_gpu.tally import WAIT, record

_POISON = 111  # for the types that have no NaN
_in_flight = {}  # each copy's destination and values, by its token, oldest first
_delivering = threading.Lock()


class Stream:
    cuda_stream = 0

    def __init__(self, device=None, priority=0, **_):
        self.device = this_gpu()
        self.copies = frozenset()  # that are done once this stream is

    @staticmethod
    def priority_range():
        return 0, -3

    def wait_stream(self, other):
        self.copies = frozenset(copy for copy in self.copies | other.copies if copy in _in_flight)

    wait_event = wait_stream

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        wait("stream.synchronize", self.copies)

    def query(self):
        _deliver(self.copies)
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
        self.copies = frozenset()

    def record(self, stream=None):
        self.copies = (stream or current_stream()).copies

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        wait("event.synchronize", self.copies)

    def query(self):
        _deliver(self.copies)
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


def wait(why, copies=None):
    """The host waits: for the current stream, unless it is told for which copies."""
    record(WAIT, why)
    _deliver(current_stream().copies if copies is None else copies)


def synchronize(device=None):
    wait("synchronize", set(_in_flight))


def hold_back(destination):
    """Swaps what was just copied to the host for poison, until the host waits for the current stream."""
    token, stream = object(), current_stream()
    with unseen(), _delivering:
        _in_flight[token] = destination.data, destination.clone()
        destination.data.fill_(torch.nan if destination.is_floating_point() else _POISON)
        stream.copies = frozenset(copy for copy in (*stream.copies, token) if copy in _in_flight)


def _deliver(copies):
    with unseen(), _delivering:
        for token in [token for token in _in_flight if token in copies]:
            destination, values = _in_flight.pop(token)
            destination.copy_(values)
