"""One data worker's samples a second, beside another version's: `python -m benchmarks.data_worker --against 1f0bd2e`.

Each side runs the loader as its own `benchmarks/data_wait.py` does, on the same files. They run at once and wait for
each other after every step, so that a busy machine slows them alike. What counts is CPU time.
"""

import argparse
import dataclasses
import importlib
import io
import json
import multiprocessing
import multiprocessing.connection
import os
import subprocess
import sys
import tarfile
import tempfile
import time
import types
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import photo_set
from megamm.data.forked_pool import end_with_parent

_ROOT = Path(__file__).resolve().parents[1]


class Side(NamedTuple):
    name: str
    tree: Path
    reduces: bool = False


def tree_of(version: str, folder: Path) -> Path:
    """Returns the folder of that name, or else unpacks the git revision into `folder`."""
    if Path(version, "benchmarks/data_wait.py").is_file():
        return Path(version).resolve()
    archive = subprocess.run(["git", "-C", _ROOT, "archive", version], stdout=subprocess.PIPE, check=False)
    if archive.returncode:
        raise SystemExit(f"--against {version} is neither a checkout of megamm nor a git revision.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def _benchmark_of(tree: Path) -> Any:
    """Imports that tree's benchmark, and its megamm in place of this one."""
    for name in [name for name in sys.modules if name.partition(".")[0] in ("megamm", "pretrain_vlm")]:
        del sys.modules[name]
    sys.path[:0] = [str(tree), str(tree / "benchmarks")]
    benchmark = importlib.import_module("data_wait")
    assert all(Path(str(sys.modules[name].__file__)).is_relative_to(tree) for name in ("megamm", "data_wait"))
    return benchmark


def _measure(side: Side, folder: Path, steps: int, step_end: Barrier, result: Path) -> None:
    end_with_parent(os.getppid())
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", RANK="0", WORLD_SIZE="1")
    benchmark, clock = _benchmark_of(side.tree), []

    def end_step(seconds: float) -> None:
        step_end.wait()
        clock.append((benchmark._workers_seconds(), time.process_time()))

    benchmark.time = types.SimpleNamespace(sleep=end_step)
    if side.reduces:
        exact = benchmark.setup_for
        benchmark.setup_for = lambda *paths: dataclasses.replace(exact(*paths), reduced_decoding=True)
    rate, *_ = benchmark.at_an_h100s_pace(folder / "model", folder / "train.jsonl", 1, steps, 1).values()
    worker, trainer = (end - start for start, end in zip(clock[-steps - 1], clock[-1], strict=True))
    result.write_text(json.dumps([rate, rate * worker / (worker + trainer)]))


def race(sides: list[Side], folder: Path, steps: int) -> list[list[float]]:
    """Returns each side's samples a second: of its worker's CPU time, and of that with the trainer's."""
    context = multiprocessing.get_context("fork")
    step_end, results = (
        context.Barrier(len(sides)),
        [folder / f"side{number}.json" for number in range(len(sides))],
    )
    running = [
        context.Process(target=_measure, args=(side, folder, steps, step_end, result))
        for side, result in zip(sides, results, strict=True)
    ]
    for process in running:
        process.start()
    while running:
        multiprocessing.connection.wait([process.sentinel for process in running])
        if any(process.exitcode for process in running):
            for process in running:
                process.kill()
            raise SystemExit("A side failed.")
        running = [process for process in running if process.is_alive()]
    return [json.loads(result.read_text()) for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", required=True, help="A git revision, or the folder of a checkout.")
    parser.add_argument("--large", action="store_true", help="Photographs of 4032 x 3024, and --reduced-decoding too.")
    parser.add_argument("--steps", type=int, help="Default: 80, or a window of rows. With --large, 6.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        sides = [Side(args.against, tree_of(args.against, folder / "other")), Side("This tree", _ROOT)]
        if args.large:
            sides.append(Side("With --reduced-decoding", _ROOT, reduces=True))
            photo_set.write_set(folder, rows=256, photos=3, size=(4032, 3024))
        else:
            photo_set.write_set(folder, rows=8192, photos=199)
        photo_set.write_model(folder / "model")
        rates = race(sides, folder, args.steps or (6 if args.large else 80))
    print(f"{'Samples a second of CPU time':<32}{'Worker':>8}{'Ratio':>8}{'With the trainer':>18}{'Ratio':>8}")
    for side, (worker, both) in zip(sides, rates, strict=True):
        print(f"{side.name:<32}{worker:>8.1f}{worker / rates[0][0]:>8.2f}{both:>18.1f}{both / rates[0][1]:>8.2f}")


if __name__ == "__main__":
    main()
