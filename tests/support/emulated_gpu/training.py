"""Real training runs on the emulated GPU."""

import functools
import os
from pathlib import Path

import pretrain_vlm
from tests.support import emulated_gpu, launch
from tests.support.emulated_gpu import tally

from megatron.training.callbacks import Callback


def train(parent, *flags, main=pretrain_vlm.main, trace=False, count_kernels=None, **options):
    """`launch.train`, with an emulated GPU for each rank."""
    return launch.train(parent, *flags, main=on_emulator(main, trace, count_kernels), **options)


def on_emulator(main=pretrain_vlm.main, trace=False, count_kernels=None):
    """A `main` for `launch.train`."""
    return functools.partial(_main, main, trace, count_kernels)


def tally_of(run, rank=0):
    return tally.Tally.load(run.folder / f"tally{rank}.json")


class Labels(Callback):
    """Labels each step "step <number>", up to the start of the next, and each decoder layer "layer <index>"."""

    def __init__(self):
        self._step = None

    def on_train_start(self, context):
        for model in context.model:
            for path, module in model.named_modules():
                if type(module).__name__.endswith("DecoderLayer"):
                    tally.label_module(module, f"layer {path.rpartition('.')[2]}")

    def on_train_step_start(self, context):
        self.on_train_end(context)
        self._step = f"step {context.train_state.iteration + 1}"
        tally.start_label(self._step)

    def on_train_end(self, context):
        if self._step:
            tally.end_label(self._step)
        self._step = None


def _main(main, trace, count_kernels, flags, callbacks=(), **hooks):
    folder = Path(flags[flags.index("--metrics-file") + 1]).parent
    emulated_gpu.install(trace, count_kernels)
    try:
        main(flags, callbacks=[Labels(), *callbacks], **hooks)
    finally:
        tally.TALLY.save(folder / f"tally{os.environ['RANK']}.json")
