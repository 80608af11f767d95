"""Counts what this process asks of the GPU, by source line and under labels."""

import collections
import contextlib
import json
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import torch

LAUNCH = "launch"  # an operator that computes on the device, a kernel of a compiled region, or an NCCL collective
WAIT = "wait"  # the host stands still until the device has caught up
GLOO = "gloo"  # a collective between hosts
MEMORY_QUERY = "memory query"  # cudaMemGetInfo
PAGEABLE_COPY = "pageable copy"  # to the device, not blocking, from memory that is not pinned
TRANSFER = "transfer"  # an NCCL collective, or a copy to or from pinned memory. Only `races.py` counts these two.
HIDDEN = "hidden"  # a transfer and a matmul of which neither waits for the other
REGION = "region"  # a call of a compiled function
COMPILATION = "compilation"  # a graph that Dynamo made
GRAPH_BREAK = "graph break"

_CALLERS = ("megamm", "megatron", "transformers", "pretrain_", "tests.gpu", "benchmarks")


class Event(NamedTuple):
    kind: str
    what: str  # the operator, or the reason for a wait
    line: str
    labels: tuple


class Tally(collections.Counter):
    """How often each `Event` happened."""

    def count(self, kind, *labels, by="what"):
        """The events of this kind that have all of `labels`, by "what" or by "line"."""
        counts = collections.Counter()
        for event, times in self.items():
            if event.kind == kind and set(labels) <= set(event.labels):
                counts[getattr(event, by)] += times
        return counts

    def save(self, path):
        Path(path).write_text(json.dumps([[*event, times] for event, times in list(self.items())]))

    @classmethod
    def load(cls, path):
        rows = json.loads(Path(path).read_text())
        return cls({Event(kind, what, line, tuple(labels)): times for kind, what, line, labels, times in rows})


class _Thread(threading.local):
    def __init__(self):
        self.labels = []
        self.in_region = False


TALLY = Tally()
_thread = _Thread()
_forward_passes = []  # the label of its backward pass, and the numbers of the autograd nodes that it made
_parameters = collections.defaultdict(list)  # the labels of their backward passes, by id


def record(kind, what, times=1):
    if kind == LAUNCH and _thread.in_region:
        return
    TALLY[event(kind, what)] += times


def event(kind, what):
    return Event(kind, what, caller(), (*_thread.labels, *_backward_labels()))


def caller():
    """The innermost line that is neither torch's nor the emulator's."""
    frame = sys._getframe(1)
    while frame:
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(_CALLERS):
            return f"{module.replace('.', '/')}.py:{frame.f_lineno}"
        frame = frame.f_back
    return "?"


def start_label(name):
    _thread.labels.append(name)


def end_label(name):
    _thread.labels.remove(name)


@contextlib.contextmanager
def label(name):
    """Labels what this thread does meanwhile."""
    start_label(name)
    try:
        yield
    finally:
        end_label(name)


def label_module(module, name):
    """Labels its calls "<name> forward", and their backward passes "<name> backward". A recomputation has both."""
    first_nodes = []

    def before(*_):
        start_label(f"{name} forward")
        first_nodes.append(torch.autograd._get_sequence_nr())

    def after(*_):
        end_label(f"{name} forward")
        _forward_passes.append((f"{name} backward", range(first_nodes.pop(), torch.autograd._get_sequence_nr())))

    module.register_forward_pre_hook(before, prepend=True)
    module.register_forward_hook(after, always_call=True)
    for parameter in module.parameters():
        _parameters[id(parameter)].append(f"{name} backward")


@contextlib.contextmanager
def launches_of_region(name, kernels):
    """Counts these kernels in place of the operators that run meanwhile."""
    record(LAUNCH, name, kernels)
    before, _thread.in_region = _thread.in_region, True
    try:
        yield
    finally:
        _thread.in_region = before


def _backward_labels():
    node = torch._C._current_autograd_node() if _forward_passes else None
    if node is None:
        return []
    if isinstance(node, torch._C._functions.AccumulateGrad):
        return _parameters.get(id(node.variable), [])
    number = node._sequence_nr()
    return [name for name, nodes in _forward_passes if number in nodes]
