"""The emulator catches a missing wait between streams and memory that is reused too early, and passes each remedy."""

import pytest
import torch
import torch.distributed as dist

from tests.support.emulated_gpu import races
from tests.support.emulated_gpu.tally import HIDDEN, TALLY, TRANSFER

MISSING, FREED = "A wait between streams is missing", "Memory is freed while"


def result_of_another_stream(side, remedy):
    with torch.cuda.stream(side):
        x = torch.ones(4, device="cuda")
    if remedy:
        torch.cuda.current_stream().wait_event(side.record_event())
    x.record_stream(torch.cuda.current_stream())
    x.exp()


def source_that_is_overwritten(side, remedy):
    x = torch.ones(8, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.empty(4, pin_memory=True).copy_(x[:4], non_blocking=True)
    x.record_stream(side)
    x[4 if remedy else 3 :].zero_()


def pinned_memory_that_the_host_refills(side, remedy):
    host = torch.empty(4, pin_memory=True).fill_(1)
    host.cuda(non_blocking=True)
    if remedy:
        torch.cuda.current_stream().synchronize()
    host.zero_()


def memory_that_is_freed(side, remedy):
    x = torch.ones(4, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.exp()
    if remedy:
        x.record_stream(side)
    del x
    torch.ones(4, device="cuda")


def result_of_a_collective(side, remedy):
    work = dist.all_reduce(x := torch.ones(4, device="cuda"), async_op=True)
    if remedy:
        work.wait()
    x.exp()


def only_a_transfer_with_a_matmul_before_its_wait_is_hidden():
    x, y = torch.ones(4, device="cuda"), torch.ones(4, 4, device="cuda")
    TALLY.clear()
    dist.all_reduce(x)
    dist.all_reduce(x, async_op=True).wait()
    y @ y
    assert TALLY.count(TRANSFER) == {"allreduce_": 2} and not TALLY.count(HIDDEN)
    work = dist.all_reduce(x, async_op=True)
    y @ y
    work.wait()
    assert TALLY.count(HIDDEN) == {"allreduce_": 1}


def plant_races():
    dist.init_process_group("nccl")
    races.watch()
    for race, message in [
        (result_of_another_stream, MISSING),
        (source_that_is_overwritten, MISSING),
        (pinned_memory_that_the_host_refills, MISSING),
        (memory_that_is_freed, FREED),
        (result_of_a_collective, MISSING),
    ]:
        race(torch.cuda.Stream(), remedy=True)
        with pytest.raises(RuntimeError, match=f"{message}.*tests/gpu/test_races.py"):
            race(torch.cuda.Stream(), remedy=False)
        torch.cuda.synchronize()
    only_a_transfer_with_a_matmul_before_its_wait_is_hidden()


def test_the_emulator_catches_each_race_and_passes_its_remedy(emulator):
    emulator.call(plant_races)
