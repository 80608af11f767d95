"""What `--tower-cache-gib` saves in later epochs, and costs in the first: `python -m benchmarks.tower_cache`.

The model has Qwen3-VL-2B's proportions. Its widths, the images' areas and the packs are all an eighth.
"""

import argparse
import functools
import json
import multiprocessing
import tempfile
from pathlib import Path

import numpy as np
import torch

import pretrain_vlm
from benchmarks import photo_set
from megamm.commands.check.local_ranks import run_ranks

SCALE, EPOCHS = 8, 3


def measure(flags: str, folder: Path) -> np.ndarray:
    """[2, epochs, steps]: seconds and losses."""
    (metrics := folder / "metrics.jsonl").unlink(missing_ok=True)
    paths = "--hf-model", folder / "model", "--train-data-path", folder / "train.jsonl", "--metrics-file", metrics
    flags += f" --seq-length {photo_set.SEQ_LENGTH // SCALE} --global-batch-size 1 --train-epochs {EPOCHS} --no-shuffle"
    words = [*map(str, paths), *f"{flags} --random-init --lr 1e-5 --num-workers 0".split()]
    if run_ranks(functools.partial(pretrain_vlm.main, words), 1, folder, multiprocessing.get_context("fork")) != [0]:
        raise SystemExit((folder / "rank0.log").read_text())
    lines = list(map(json.loads, metrics.read_text().splitlines()))
    return np.array([[line[key] for line in lines] for key in ("seconds", "loss")]).reshape(2, EPOCHS, -1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--freeze", nargs="+", default=["vision"])
    args = parser.parse_args()
    torch.set_num_threads(1)  # The runs are forked, and OpenMP's threads do not survive that.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        photo_set.write_set(folder, args.rows, SCALE)
        photo_set.write_model(folder / "model", SCALE, 4)
        frozen = " ".join(["--freeze", *args.freeze])
        plain, cached = (measure(frozen + cache, folder) for cache in ("", " --tower-cache-gib 1"))
    first, later = (plain[0, epochs].sum() / cached[0, epochs].sum() for epochs in (0, slice(1, None)))
    print(f"{'Speed with the cache over without':<36}{'first epoch':>13}{'later epochs':>14}{'losses differ':>15}")
    print(f"{frozen:<36}{first:>13.2f}{later:>14.2f}{abs(cached[1] / plain[1] - 1).max():>15.0e}")


if __name__ == "__main__":
    main()
