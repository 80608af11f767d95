"""Finds accesses to memory that no wait puts in order, and counts the transfers that run beside a matmul.

Kernels still run at once. Each stream has a clock, which says how far it has waited for each other stream, and each
storage has a log of who has read and written which of its bytes. All of this is off until `watch()`.
"""

import contextlib
import threading
import weakref

import torch.distributed as dist

from tests.support.emulated_gpu import streams, tally
from tests.support.emulated_gpu.places import DEVICE, PINNED, UNDECIDED, place_of_storage, storage_of, tensors_in
from tests.support.emulated_gpu.tally import HIDDEN, TALLY, TRANSFER, caller

_MATMULS = {"mm", "addmm", "addmm_", "bmm", "_grouped_mm", "_scaled_mm"}
_ALWAYS_ASYNCHRONOUS = ("send", "recv_")


class _Thread(threading.local):
    waits_by_itself = False


_thread = _Thread()
_watching = []
_logs = weakref.WeakSet()
_early_frees = []  # found in a destructor, which cannot raise
_of_group = {}  # NCCL's stream for each group
_unfinished = {}  # the asynchronous collectives that nothing has waited for: (work, event) by the work's id
_last_matmul = []  # its stream and time
_exposed = []  # the transfers that no matmul has run beside yet: (stream, time, the tally's event)


def watch():
    _watching.append(True)


def device_bytes():
    """Of the storages that are alive, and that an operator has touched since `watch()`."""
    return sum(log.size for log in list(_logs) if log.on_device)


class _Log:
    """Lives as long as its storage. torch gives freed memory at once to the stream that it was taken on."""

    def __init__(self):
        self.owner, self.spared = streams.current_stream(), set()
        self.size, self.on_device = 0, False
        self.accesses = {}  # by stream: (time, where) by (first byte, end, whether it wrote)

    def __del__(self):
        for stream, accesses in self.accesses.items():
            time, where = max(accesses.values())
            if self.on_device and stream not in self.spared and not self.owner.follows(stream, time):
                _early_frees.append(f"Memory is freed while another stream may still use it, in {where}")


def spare(tensor, stream):
    """`record_stream`: the memory is not reused before that stream is done with it."""
    if _watching:
        _log_of(storage_of(tensor)).spared.add(stream)


def kernel(op, name, args, kwargs, made, on_gpu):
    """Notes an operator. `made` are its results that have new memory, which earlier kernels may have had."""
    if not _watching:
        return
    stream = streams.current_stream() if on_gpu else None
    schema = getattr(op, "_schema", None)
    given = dict(zip((one.name for one in schema.arguments), args, strict=False)) | kwargs if schema else {}
    changed = [one.name for one in schema.arguments if one.alias_info and one.alias_info.is_write] if schema else []
    written = tensors_in(given.get(name) for name in changed) + made
    read = [] if name.endswith("_like") or name.startswith("new_") else tensors_in((*args, *kwargs.values()))
    _access(stream, name, read, written)
    if name in _MATMULS and on_gpu:
        for other, time, event in _exposed:
            if not stream.follows(other, time):
                TALLY[event._replace(kind=HIDDEN)] += 1
        _exposed.clear()
        _last_matmul[:] = stream, stream.clock[stream]


def copy(destination, source):
    if not _watching:
        return
    places = [place_of_storage(storage_of(x)) for x in (destination, source)]
    stream = streams.current_stream() if {DEVICE, UNDECIDED} & set(places) else None
    _access(stream, "copy_", [source], [destination])
    if stream and PINNED in places:
        _count_transfer(stream, "copy to the host" if places[0] == PINNED else "copy to the device")


def collective(op, name, args, result, group):
    """NCCL runs an asynchronous one on a stream of its own, which starts where the current one is."""
    if not _watching:
        return
    given = dict(zip((one.name for one in op._schema.arguments), args, strict=False))
    stream = current = streams.current_stream()
    is_asynchronous = name in _ALWAYS_ASYNCHRONOUS or (given.get("async_op", True) and not _thread.waits_by_itself)
    if is_asynchronous:
        stream = streams.Stream() if name in _ALWAYS_ASYNCHRONOUS else _of_group.setdefault(group, streams.Stream())
        stream.wait_stream(current)
    _access(stream, name, tensors_in(args), [] if name == "send" else tensors_in(args[:1]))
    _count_transfer(stream, name)
    if is_asynchronous:
        for tensor in tensors_in(args):  # torch holds them until the wait.
            spare(tensor, stream)
        work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
        _unfinished[id(work)] = work, stream.record_event()


def finish(work):
    if id(work) in _unfinished:
        streams.current_stream().wait_event(_unfinished.pop(id(work))[1])


@contextlib.contextmanager
def waiting_by_itself():
    """For torch's functional collectives, which wait in C++."""
    before, _thread.waits_by_itself = _thread.waits_by_itself, True
    try:
        yield
    finally:
        _thread.waits_by_itself = before


def _count_transfer(stream, what):
    event = tally.event(TRANSFER, what)
    TALLY[event] += 1
    if _last_matmul and not stream.follows(*_last_matmul):
        TALLY[event._replace(kind=HIDDEN)] += 1
    else:
        _exposed.append((stream, stream.clock[stream], event))


def _access(stream, name, read, written):
    """`stream` is None for the host, whose accesses are over at once."""
    if _early_frees:
        raise RuntimeError(_early_frees.pop())
    where, touched = f"{name} at {caller()}", []
    for tensor, writes in [*((x, False) for x in read), *((x, True) for x in written)]:
        storage = storage_of(tensor)
        if place_of_storage(storage) in (DEVICE, UNDECIDED, PINNED) and tensor.numel():
            touched.append((_log_of(storage), (*_bytes_of(tensor), writes)))
    for log, access in touched:
        _check(log, stream, access, where)
    if stream is not None:
        stream.clock[stream] += 1
        for log, access in touched:
            log.accesses.setdefault(stream, {})[access] = stream.clock[stream], where


def _check(log, stream, access, where):
    start, stop, writes = access
    for other, accesses in list(log.accesses.items()):
        if other is stream:
            continue
        for (its_start, its_stop, it_wrote), (time, its_place) in list(accesses.items()):
            follows = stream.follows(other, time) if stream else streams.is_done(other, time)
            if (writes or it_wrote) and start < its_stop and its_start < stop and not follows:
                verbs = ["writes" if one else "reads" for one in (writes, it_wrote)]
                raise RuntimeError(f"A wait between streams is missing: {where} {verbs[0]} what {its_place} {verbs[1]}")


def _log_of(storage):
    if not hasattr(storage, "log"):
        storage.log = _Log()
        _logs.add(storage.log)
    storage.log.size, storage.log.on_device = storage.nbytes(), place_of_storage(storage) != PINNED
    return storage.log


def _bytes_of(tensor):
    """From its first byte to its last, gaps included."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.storage_offset() * tensor.element_size()
    return start, start + (last + 1) * tensor.element_size()
