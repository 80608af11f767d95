"""Tokens a second and peak memory of megamm and of HF Trainer at its best: `python -m benchmarks.vs_hf_trainer`.

Both sides train the same samples in the same steps, in fp32, with the tower frozen. Each setting gets its own
process. A short sweep picks each side's fastest; those two then take steps in turn.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.trainer_race.protocol import REPORT, Setting, Step
from benchmarks.trainer_race.workload import SAMPLES_A_STEP, write_workload

SWEEP = [
    Setting("hf", 1),
    Setting("hf", 2, "length-grouped"),
    Setting("hf", 4, "padding-free"),
    Setting("hf", 8, "padding-free"),
    Setting("megamm", 4),
    Setting("megamm", 8),
]


class Runner:
    """One side's process. It takes a step only when told to, so the other has the machine meanwhile."""

    def __init__(self, setting: Setting, model: str, data: Path, steps: int) -> None:
        module = f"benchmarks.trainer_race.{setting.side}_side"
        command = [sys.executable, "-m", module, model, str(data), str(steps), json.dumps(setting)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def step(self) -> Step:
        assert self.process.stdin and self.process.stdout
        print(file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if REPORT in line:
                return Step(*json.loads(line.partition(REPORT)[2]))
        sys.exit("a side ended before its step")

    def close(self) -> None:
        self.process.communicate("\n")


def write_adapter(model: str, folder: Path) -> None:
    """Of rank 16 on the decoder's linear layers. Both sides start from it, so that their losses can agree."""
    import peft
    from transformers import AutoModelForImageTextToText

    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj")
    peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(model), config).save_pretrained(str(folder))


def sweep(model: str, data: Path, adapter: str) -> dict[Setting, Step]:
    print(f"{'sweep: the second step':<44}{'tokens/s':>9}{'peak GiB':>10}{'loss':>10}")
    results = {}
    for setting in (setting._replace(adapter=adapter) for setting in SWEEP):
        runner = Runner(setting, model, data, steps=2)
        runner.step()
        step = results[setting] = runner.step()
        runner.close()
        print(f"{setting!s:<44}{step.speed:>9.1f}{step.peak_bytes / 2**30:>10.2f}{step.loss:>10.5f}", flush=True)
    return results


def race(settings: list[Setting], model: str, data: Path, steps: int) -> list[float]:
    """The speed ratio of each step after the warm-up."""
    runners = [Runner(setting, model, data, steps + 1) for setting in settings]
    print(f"\n{settings[0]} against {settings[1]}")
    print(f"{'step':<6}{'tokens':>7}{'megamm/s':>10}{'HF/s':>8}{'ratio':>7}{'megamm loss':>13}{'HF loss':>10}")
    ratios = []
    for number in range(1, steps + 2):
        ours, theirs = (runner.step() for runner in runners)
        if ours.tokens != theirs.tokens or abs(ours.loss / theirs.loss - 1) > 1e-4:
            sys.exit(f"the two sides did not train alike: {ours} against {theirs}")
        if number > 1:
            ratios.append(ours.speed / theirs.speed)
            speeds = f"{ours.speed:>10.1f}{theirs.speed:>8.1f}{ratios[-1]:>7.2f}"
            print(f"{number:<6}{ours.tokens:>7}{speeds}{ours.loss:>13.5f}{theirs.loss:>10.5f}", flush=True)
    for runner in runners:
        runner.close()
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hf-model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="A SmolVLM model.")
    parser.add_argument("--steps", type=int, default=6, help="Timed steps for each of the two winners.")
    parser.add_argument("--lora", action="store_true", help="Train only adapters, with peft on HF Trainer's side.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = write_workload(Path(folder), SAMPLES_A_STEP * (args.steps + 1))
        if args.lora:  # in a process of its own, since a child's peak memory starts at its parent's
            (writer := multiprocessing.Process(target=write_adapter, args=(args.hf_model, Path(folder)))).start()
            writer.join()
        swept = sweep(args.hf_model, data, folder if args.lora else "")
        sides = [{s: step for s, step in swept.items() if s.side == side} for side in ("megamm", "hf")]
        ratios = race([max(side, key=lambda s: side[s].speed) for side in sides], args.hf_model, data, args.steps)
    print(f"\nspeed: {statistics.median(ratios):.2f}x HF Trainer's best (from {min(ratios):.2f} to {max(ratios):.2f})")
    for setting, step in sides[0].items():
        theirs = min(other.peak_bytes for s, other in sides[1].items() if s.micro_batch == setting.micro_batch)
        print(
            f"peak memory at {setting.micro_batch} samples a micro-batch: {step.peak_bytes / theirs:.2f}x HF Trainer's"
        )


if __name__ == "__main__":
    main()
