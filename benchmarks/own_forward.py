"""A step through a model's own `forward` against one through its family: `python -m benchmarks.own_forward`.

The two take turns, on one thread. A figure is the median CPU time of a step, with its data, after the first.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers as tf

import pretrain_vlm
from benchmarks.plan_models import MODELS, Model, row_for, write_model
from megamm.commands.check.local_ranks import run_ranks

from megatron.training.callbacks import Callback, CallbackContext

_DENSE = MODELS["dense"]
CASES = {
    "dense, 4 samples of 256 tokens": _DENSE,
    "dense, 16 samples of 64 tokens": _DENSE._replace(samples=16, length=64, media=32, image=(128, 256)),
}
_PATHS = {"family": [], "own forward": ["--own-forward"]}
_STEPS = 4


class _Clock(Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_step_end(self, context: CallbackContext) -> None:
        self.ends.append(time.process_time())


def _train(model: Model, flags: list[str], folder: Path) -> None:
    recipe = f"--seq-length {model.samples * model.length} --global-batch-size 1 --train-iters {_STEPS} --lr 1e-5"
    outputs = ["--num-workers", "0", "--megatron-log", str(folder / "megatron.log")]
    rows, clock = [row_for(model)] * _STEPS * model.samples, _Clock()
    pretrain_vlm.main([*flags, *recipe.split(), *outputs], dataset_provider=lambda _: [rows], callbacks=[clock])
    (folder / "seconds.json").write_text(json.dumps([end - start for start, end in itertools.pairwise(clock.ends)]))


def _seconds(model: Model, flags: list[str], folder: Path) -> list[float]:
    job = functools.partial(_train, model, flags, folder)
    if set(run_ranks(job, 1, folder, multiprocessing.get_context("fork"))) != {0}:
        raise SystemExit((folder / "rank0.log").read_text())
    return json.loads((folder / "seconds.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    rounds = parser.parse_args().rounds
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)  # The ranks are forked, and OpenMP's threads do not survive that.
    tf.logging.disable_progress_bar()
    print(f"{'CPU seconds a step':<36}{'family':>8}{'own forward':>13}{'ratio':>7}")
    for name, model in CASES.items():
        with tempfile.TemporaryDirectory() as root:
            source = ["--hf-model", str(write_model(model, Path(root) / "model"))]
            seconds: dict[str, list[float]] = {path: [] for path in _PATHS}
            for path, flags in [*_PATHS.items()] * rounds:
                seconds[path] += _seconds(model, [*source, *flags], Path(tempfile.mkdtemp(dir=root)))
        family, own = map(statistics.median, seconds.values())
        print(f"{name:<36}{family:>8.2f}{own:>13.2f}{own / family:>7.2f}", flush=True)


if __name__ == "__main__":
    main()
