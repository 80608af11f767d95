"""Runs a function where the compiler believes in an H100, with nothing compiled yet."""

import atexit
import functools
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
from torch._inductor.utils import fresh_cache

from megamm.kernels.choice import Kernels, use_kernels
from tests.support.sm90 import h100
from tests.support.sm90.tracing import NotingFakeMode


def run(function, *args, **kwargs):
    """Returns the function's result from another process, which serves all calls. Both must pickle."""
    return _worker().submit(run_here, function, *args, **kwargs).result()


def run_here(function, *args, **kwargs):
    """Like `run`, but in this process, which can compile for nothing else afterwards."""
    h100.install()
    torch._dynamo.reset()
    use_kernels(Kernels(compiled=True))
    with fresh_cache(), warnings.catch_warnings(), NotingFakeMode(allow_non_fake_inputs=True):
        warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor|TRITON_DEFAULT_FP_FUSION")
        return function(*args, **kwargs)


@functools.cache
def _worker():
    from tests.support.launch import CONTEXT  # imports Megatron, which `run_here` does not need

    # A fork leaves torch's thread pool to be made again, which autograd's threads would race to do.
    worker = ProcessPoolExecutor(1, CONTEXT, torch.set_num_threads, (1,))
    atexit.register(worker.shutdown)
    return worker
