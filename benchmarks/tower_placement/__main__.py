"""What towers cost a pipeline of two CPU ranks, under each placement: `python -m benchmarks.tower_placement`.

The model is Qwen3-VL-2B at an eighth of its widths. Every setting is a real run, and the runs take their steps in turn.
Each step is compared, by useful FLOPs a second, with the same decoder's step on rows of the same lengths made of text.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers as tf

from benchmarks.tower_placement.inputs import RATES, TEXT, TOWER_LAYERS, Setting, placements, write_inputs
from benchmarks.tower_placement.turns import LINK_BYTES, Run
from megamm.data.batch import Work
from megamm.hf.source import open_source
from megamm.models.flops import FlopCounter
from megamm.training.watching.hardware import peak_flops

Steps = list[list[dict[str, Any]]]  # of a run: [step][rank]
_PARTS = ("layer_flops", "head_flops", "tower_flops")


def take_turns(settings: list[Setting], folder: Path, steps: int) -> dict[Setting, Steps]:
    """Returns each run's steps, after one for warming up."""
    found: dict[Setting, Steps] = {setting: [] for setting in settings}
    with contextlib.ExitStack() as running:
        # One more step is planned than taken, so that the workers read ahead during the last one too.
        runs = [Run(one, folder, steps + 2, folder / f"run{number}") for number, one in enumerate(settings)]
        for run in runs:
            running.callback(run.stop)
        for run in runs:
            run.reports()
        for step in range(1 + steps):
            for setting, run in list(zip(settings, runs, strict=True))[:: -1 if step % 2 else 1]:
                run.go_on()
                found[setting].append(run.reports())
    return {setting: reports[1:] for setting, reports in found.items()}


def describe(setting: Setting, steps: Steps, text: Steps) -> dict[str, Any]:
    def seconds(run: Steps) -> list[float]:
        return [max(rank["seconds"] for rank in step) for step in run]

    def flops(run: Steps, *parts: str) -> list[float]:
        return [sum(batch[part] for batch in step[0]["micro_batches"] for part in parts) for step in run]

    of_decoders = zip(flops(steps, "layer_flops", "head_flops"), flops(text, *_PARTS), strict=True)
    if not all(math.isclose(*pair) for pair in of_decoders):
        raise SystemExit(f"{setting.name}: the decoder's work is not that of the run on text")
    useful = flops(steps, *_PARTS)
    speeds, of_text = ([x / y for x, y in zip(flops(one, *_PARTS), seconds(one), strict=True)] for one in (steps, text))
    return {
        "flags": setting.words(Path("FOLDER"), len(steps) + 2),
        "seconds": seconds(steps),
        "useful_flops": useful,
        "over_text": [speed / other for speed, other in zip(speeds, of_text, strict=True)],
        "tower_share": sum(flops(steps, "tower_flops")) / sum(useful),
        **{key: [step[0]["metrics"].get(key) for step in steps] for key in ("loss", "towers_recomputed")},
    }


def rates(steps: Steps, trained: bool) -> dict[str, float]:
    """Returns a rank's useful FLOPs, updated values and sent bytes a second, from a run without a pipeline."""
    seconds, flops, others = Counter[str](), Counter[str](), Counter[str]()
    for report in (report for step in steps for report in step):
        seconds.update(report["parts"])
        others.update(update=report["trained_values"], link=LINK_BYTES)
        for batch in report["micro_batches"]:
            flops.update({part: batch[part] for part in _PARTS})
    done = {"layers forward": flops["layer_flops"] / 3, "layers backward": flops["layer_flops"] * 2 / 3}
    done |= {"head": flops["head_flops"], "towers forward": flops["tower_flops"] / (3 if trained else 1)}
    if trained:
        done["towers backward"] = flops["tower_flops"] * 2 / 3
    return {part: amount / seconds[part] for part, amount in {**done, **others}.items()}


def micro_batches(steps: Steps, setting: Setting, folder: Path, images: list[list[int]]) -> list[list[dict[str, Any]]]:
    """Returns each step's, with the tokens and the useful FLOPs of their images."""
    frozen = ("vision", "projector") if setting.towers == "frozen" else ()
    count = FlopCounter(open_source(str(folder / setting.towers)).architecture, frozen)

    def with_images(batch: dict[str, Any]) -> dict[str, Any]:
        tokens = [one for row in batch["rows"] for one in images[row]]
        costs = [count(Work(media_tokens=x, patches=4 * x, patches_attended=(4 * x) ** 2)) for x in tokens]
        return batch | {"image_tokens": tokens, "image_flops": costs}

    return [list(map(with_images, step[0]["micro_batches"])) for step in steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--first-layers", type=int, nargs="*", default=[3], help="Splits to try besides the even.")
    parser.add_argument("--json", type=Path, help="Write the models, each step's contents and times, and the rates.")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)  # The ranks are forked, and OpenMP's threads do not survive that.
    tf.logging.disable_progress_bar()
    compared = [TEXT, *placements(args.first_layers)]
    with tempfile.TemporaryDirectory() as name:
        images = write_inputs(folder := Path(name))
        found = take_turns([*compared, *RATES], folder, args.steps)
        contents = {one.towers: micro_batches(found[one], one, folder, images) for one in compared[1:]}
        configs = {towers: json.loads((folder / towers / "config.json").read_text()) for towers in TOWER_LAYERS}
    cases = {setting.name: describe(setting, found[setting], found[TEXT]) for setting in compared}
    print(f"{'Useful FLOPs a second over text':<40}{'median':>8}{'spread':>15}{'seconds':>9}{'towers':>8}{'loss':>10}")
    for name, case in cases.items():
        ratios, seconds = case["over_text"], statistics.median(case["seconds"])
        speed = f"{statistics.median(ratios):>8.0%}{min(ratios):>7.0%} to {max(ratios):>4.0%}"
        print(f"{name:<40}{speed}{seconds:>9.2f}{case['tower_share']:>8.0%}{case['loss'][-1]:>10.5f}")
    if args.json:
        measured = {one.towers: rates(found[one], one.towers == "trained") for one in RATES}
        report = {"configs": configs, "cases": cases, "steps": contents, "rates": measured}
        args.json.write_text(json.dumps(report | {"matmul_flops": peak_flops(torch.device("cpu"), torch.float32)}))


if __name__ == "__main__":
    main()
