"""Times the settings of the host's allocator, for a run with compiled kernels on a CPU."""

from argparse import Namespace

import torch

from megamm.kernels.host_memory import keep_tensors_off_heap, reuse_freed_pages

from megatron.training.callbacks import Callback, CallbackContext


def start_heap(args: Namespace, device: torch.device) -> list[Callback]:
    """Call it before any model is built. Returns the callbacks that the run needs for it."""
    if device.type != "cpu" or args.fused_kernels != "on":
        return []
    keep_tensors_off_heap()
    return [_ReuseAfterFirstStep()]


class _ReuseAfterFirstStep(Callback):
    def on_train_step_end(self, context: CallbackContext) -> None:
        reuse_freed_pages()  # Adam's state exists by now, and compiled kernels leave few holes.
