"""How evenly four ranks' towers work on skewed image sizes: `python -m benchmarks.tower_balance`.

The model has Qwen3-VL-2B's proportions. Its widths, the images' areas and the packs are all a sixteenth.
"""

import argparse
import functools
import json
import multiprocessing
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

import pretrain_vlm
from benchmarks import photo_set
from megamm.commands.check.local_ranks import run_ranks
from megamm.commands.check.recorder import GradientRecorder
from megamm.data.batch import Work
from megamm.models.flops import FlopCounter

from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback, CallbackContext

RANKS, SCALE = 4, 16
SETTINGS = ("--no-balance-towers", "--balance-towers --tower-batch 1", "--balance-towers")


class TowerMeter(Callback):
    """Writes the operations of each step, from the rows and sequences that the tower's first layer was really given."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._steps: list[float] = []

    def on_train_start(self, context: CallbackContext) -> None:
        stage = unwrap_model(context.model[0])
        flops, tower = FlopCounter(stage.architecture, frozen=()), stage.hf.model.visual

        def count(layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
            rows, pairs = len(args[0]), int(kwargs["cu_seqlens"].diff().long().square().sum())
            self._steps[-1] += flops(Work(media_tokens=rows / 4, patches=rows, patches_attended=pairs))

        tower.blocks[0].register_forward_pre_hook(count, with_kwargs=True)

    def on_train_step_start(self, context: CallbackContext) -> None:
        self._steps.append(0)

    def on_train_end(self, context: CallbackContext) -> None:
        (self._folder / f"work{torch.distributed.get_rank()}.json").write_text(json.dumps(self._steps))


def measure(flags: list[str], folder: Path) -> tuple[np.ndarray, torch.Tensor]:
    """The towers' work, [ranks, steps], and all gradients of the first step."""
    train = functools.partial(pretrain_vlm.main, flags, callbacks=[TowerMeter(folder), GradientRecorder(folder, [1])])
    if set(run_ranks(train, RANKS, folder, multiprocessing.get_context("fork"))) != {0}:
        raise SystemExit((folder / "rank0.log").read_text())
    work = np.array([json.loads((folder / f"work{rank}.json").read_text()) for rank in range(RANKS)])
    gradients = load_file(folder / "gradients1.safetensors")
    return work, torch.cat([gradients[name].flatten() for name in sorted(gradients)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--micro-batches", type=int, default=2, help="Of each rank in a step.")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)  # The ranks are forked, and OpenMP's threads do not survive that.
    print(
        f"{'Busiest tower over the mean':<36}{'average step':>14}{'worst step':>12}{'work':>7}{'gradients differ':>18}"
    )
    with tempfile.TemporaryDirectory() as name:
        folder, first = Path(name), None
        model, data = photo_set.write_model(folder / "model", SCALE, 4), photo_set.write_set(folder, 2048, SCALE)
        flags = f"--seq-length {photo_set.SEQ_LENGTH // SCALE} --global-batch-size {RANKS * args.micro_batches} "
        flags += f"--train-iters {args.steps} --random-init --lr 1e-5 --num-workers 0"
        for setting in SETTINGS:
            inputs = ["--hf-model", str(model), "--train-data-path", str(data)]
            work, gradients = measure([*inputs, *flags.split(), *setting.split()], folder)
            first = first or (work.sum(), gradients)
            excess, differ = work.max(0) / work.mean(0) - 1, (gradients - first[1]).norm() / first[1].norm()
            balance = f"{excess.mean():>+14.1%}{excess.max():>+12.1%}"
            print(f"{setting:<36}{balance}{work.sum() / first[0]:>7.2f}{differ:>18.0e}", flush=True)


if __name__ == "__main__":
    main()
