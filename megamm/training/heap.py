"""Times the settings of the host's allocator, for a run on a CPU."""

from megamm.kernels.host_memory import keep_tensors_off_heap, reuse_freed_pages

from megatron.training.callbacks import Callback, CallbackContext


class Heap(Callback):
    """Make it before any model is built. A page fault costs more than the arithmetic on that page."""

    def __init__(self) -> None:
        keep_tensors_off_heap()

    def on_train_step_end(self, context: CallbackContext) -> None:
        reuse_freed_pages()  # Adam's state exists by now.

    def on_eval_start(self, context: CallbackContext) -> None:
        reuse_freed_pages()  # for a run that only validates
