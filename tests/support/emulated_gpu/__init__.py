"""An emulated H100 with real values: every tensor is on the CPU, and carries a mark of where it would be.

After `install()`, megamm and Megatron take their CUDA branches. The emulator raises where CUDA and NCCL would, spoils a
copy to the host until something waits for it, and counts launches and waits (`tally.py`). After `races.watch()` it
also raises on a race between streams, and counts the device's bytes. It patches only torch and Megatron. It cannot show
generated kernels, NCCL's deadlocks or speed.
"""

from tests.support.emulated_gpu import collectives, compiling, dispatch, runtime, tensors


def install(trace=False, count_kernels=None):
    """Turns this process into one with a GPU, for good. `compiling.py` explains the arguments."""
    compiling.install(trace, count_kernels)
    tensors.install()
    runtime.install()
    collectives.install()
    dispatch.install()
