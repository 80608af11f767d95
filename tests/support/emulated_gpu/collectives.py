"""NCCL's groups, which gloo carries, and NCCL's rules."""

import sys

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d

from tests.support.emulated_gpu import races, streams
from tests.support.emulated_gpu.patching import unseen
from tests.support.emulated_gpu.places import DEVICE, HOST, PINNED, place_of, tensors_in
from tests.support.emulated_gpu.tally import GLOO, LAUNCH, caller, record

_host_groups = set()  # the names of those that were asked for as gloo's
_started = set()  # the names of NCCL's groups that have held a collective


def install():
    start, new_group, real_backend = dist.init_process_group, dist.new_group, dist.get_backend

    def init_process_group(backend=None, *args, device_id=None, pg_options=None, **kwargs):
        start("fake" if backend == "fake" else "gloo", *args, **kwargs)
        _host_groups.clear()
        _started.clear()
        if backend == "gloo":
            _host_groups.add(dist.group.WORLD.group_name)

    def new_emulated_group(*args, backend=None, device_id=None, pg_options=None, **kwargs):
        if real_backend() == "fake":  # as in the dry run of `megamm plan`
            return new_group(*args, backend=backend, **kwargs)
        group = new_group(*args, backend="gloo", **kwargs)
        if isinstance(group, dist.ProcessGroup) and (backend or _backend_of()) == "gloo":
            _host_groups.add(group.group_name)
        return group

    def wait(work, *args, finish=dist.Work.wait, **kwargs):
        races.finish(work)
        with unseen():  # gloo ends a reduce-scatter with a copy from a buffer of its own
            return finish(work, *args, **kwargs)

    dist.Work.wait = wait
    dist.init_process_group, dist.get_backend = init_process_group, _backend_of
    dist.new_group = device_mesh.new_group = new_emulated_group


def _backend_of(group=None):
    return "gloo" if (group or dist.group.WORLD).group_name in _host_groups else "nccl"


def run(op, name, args, kwargs):
    group = dist.ProcessGroup.unbox(next(x for x in args if isinstance(x, torch.ScriptObject)))
    _check(name, group, tensors_in(args))
    result = op(*args, **kwargs)
    if _backend_of(group) == "nccl" and name != "barrier":
        races.collective(op, name, args, result, group.group_name)
    return result


def _check(name, group, tensors):
    """Counts a c10d operator, and raises where NCCL would."""
    places = {place_of(tensor) for tensor in tensors}
    if _backend_of(group) == "gloo":
        record(GLOO, name)
        if DEVICE in places:
            streams.wait(f"gloo {name}")
        return
    if name == "barrier" or _called_by("object"):  # torch places these tensors itself, and reads them at once
        streams.wait(f"nccl {name}")
    elif places & {HOST, PINNED}:
        raise RuntimeError(f"No backend type associated with device type cpu: {name} at {caller()}")
    elif name != "allgather_" and not all(tensor.is_contiguous() for tensor in tensors):
        raise ValueError(f"Tensors must be contiguous: {name} at {caller()}")
    if name not in ("send", "recv_"):
        _started.add(group.group_name)
    elif group.size() > 2 and group.group_name not in _started and _called_by("batch_isend_irecv"):
        raise RuntimeError(f"NCCL would wait for all ranks of the group to start it: {name} at {caller()}")
    if group.size() > 1:
        record(LAUNCH, f"nccl {name}")


def _called_by(word):
    """Whether a function of torch.distributed is running that has `word` in its name."""
    frame = sys._getframe()
    while frame:
        if frame.f_globals is vars(distributed_c10d) and word in frame.f_code.co_name:
            return True
        frame = frame.f_back
    return False
