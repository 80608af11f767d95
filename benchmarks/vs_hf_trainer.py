"""Tokens a second and peak memory of megamm on a CPU, beside HF Trainer, TRL's SFTTrainer and ms-swift.

There are two races: defaults against defaults, and each side at its best. All train the same samples in the same
steps, each setting in a process of its own. A short sweep picks megamm's fastest setting and the fastest others, which
then run again for longer, step by step in turn. `benchmarks.gpu` races on a GPU.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.trainer_race import workload
from benchmarks.trainer_race.peak import matmul_peak
from benchmarks.trainer_race.protocol import DEFAULTS, Setting, Step, Task
from benchmarks.trainer_race.runner import Runner, SideEnded

WORKLOADS = ("frozen-tower", "full", "lora", "long-packs")
_DEFAULT_MICRO_BATCHES = {"hf": 8, "trl": 8, "swift": 1, "megamm": 1}
_WARM_UP = 2  # steps. In the second, torch compiles for any number of tokens.
Results = dict[Setting, list[Step]]


def default_settings() -> list[Setting]:
    return [Setting(trainer, samples, DEFAULTS) for trainer, samples in _DEFAULT_MICRO_BATCHES.items()]


def tuned_settings(samples: int, quick: bool) -> list[Setting]:
    """ms-swift does without padding only on flash-attn, which needs a GPU."""
    padded, joined = [(1, ""), (2, "length-grouped")], [(4, "padding-free"), (8, "padding-free")]
    tried = {"hf": padded + joined, "trl": padded + joined, "swift": padded, "megamm": [(4, ""), (samples, "")]}
    if quick:
        tried = {"hf": joined, "swift": padded[1:], "megamm": [(samples, "")]}
    return [
        Setting(trainer, size, f"{options} {kernels}".strip())
        for trainer, ways in tried.items()
        for size, options in ways
        for kernels in ("", "compiled")
    ]


def run(task: Task, settings: list[Setting], warm_up: int, steps: int) -> Results:
    """The steps after the warm-up, which the settings take in turn."""
    with contextlib.ExitStack() as stack:
        runners = []
        for setting in settings:  # One starts at a time, or megamm would time its matmuls on a busy machine.
            runners.append(stack.enter_context(Runner(task, setting, warm_up + steps)))
            for _ in range(warm_up):
                runners[-1].step()
        rounds = [[runner.step() for runner in runners] for _ in range(steps)]
    return {setting: [one[index] for one in rounds] for index, setting in enumerate(settings)}


def speed(steps: list[Step]) -> float:
    return sum(step.tokens for step in steps) / sum(step.seconds for step in steps)


def sweep(task: Task, settings: list[Setting], warm_up: int, steps: int) -> Results:
    print(f"{'sweep':<56}{'tokens/s':>10}{'peak GiB':>10}{'loss':>10}")
    results: Results = {}
    for setting in settings:
        try:
            results |= run(task, [setting], warm_up, steps)
        except SideEnded:
            print(f"{setting!s:<56}{'failed':>10}", flush=True)
            continue
        last = results[setting][-1]
        print(f"{setting!s:<56}{speed(results[setting]):>10.1f}{last.peak_bytes / 2**30:>10.2f}{last.loss:>10.5f}")
    return results


def report_race(results: Results, tolerance: float, peak: float) -> None:
    (ours, own), *others = results.items()
    for setting, steps in others:
        print(f"\n{ours} against {setting}")
        print(f"{'tokens':>7}{'megamm/s':>10}{'other/s':>10}{'ratio':>7}{'megamm loss':>13}{'other loss':>12}")
        for one, other in zip(own, steps, strict=True):
            speeds = f"{one.speed:>10.1f}{other.speed:>10.1f}{one.speed / other.speed:>7.2f}"
            print(f"{one.tokens:>7}{speeds}{one.loss:>13.5f}{other.loss:>12.5f}")
            if one.tokens != other.tokens or abs(one.loss / other.loss - 1) > tolerance:
                sys.exit("the two did not train alike")
    best, steps = max(others, key=lambda pair: speed(pair[1]))
    ratios = [one.speed / other.speed for one, other in zip(own, steps, strict=True)]
    ratio, mfu = statistics.median(ratios), statistics.median(step.flops_a_second for step in own) / peak
    print(f"\nspeed: {ratio:.2f} times that of {best} (from {min(ratios):.2f} to {max(ratios):.2f})")
    print(f"share of the matmul peak of {peak / 1e9:,.0f} GFLOP/s (MFU): megamm {mfu:.0%}, the other {mfu / ratio:.0%}")
    print(f"peak memory: {own[-1].peak_bytes / steps[-1].peak_bytes:.2f} times the other's\n")


def race(task: Task, settings: list[Setting], opponents: int, steps: int) -> None:
    """Runs megamm's fastest setting beside so many of the fastest others."""
    swept = sweep(task, settings, _WARM_UP, steps=1)
    ranked = sorted(swept, key=lambda setting: -speed(swept[setting]))
    ours, theirs = ([s for s in ranked if (s.trainer == "megamm") == mine] for mine in (True, False))
    if not (ours and theirs):
        sys.exit("no setting of one side ran")
    raced = run(task, [ours[0], *theirs[:opponents]], _WARM_UP, steps)
    report_race(raced, 1e-2 if task.bf16 else 1e-4, matmul_peak(task.bf16))
    if failed := [str(setting) for setting in settings if setting not in swept]:
        print(f"These failed, and so have not raced: {'; '.join(failed)}")


def prepare(args: argparse.Namespace, folder: Path, samples_a_step: int) -> Task:
    samples = samples_a_step * (_WARM_UP + args.steps)
    if args.offline:
        workload.in_own_process(workload.write_generated, folder, samples, args.shrink)
        model, processor = str(folder / "model"), {}
    else:
        workload.write_short_chats(folder, samples, warm_up=samples_a_step)
        model, processor = args.hf_model, workload.SMOLVLM_PROCESSOR
    adapter = str(folder / "adapter") if args.workload == "lora" else ""
    if adapter:
        workload.in_own_process(workload.write_adapter, model, adapter)
    data, frozen = str(folder / "train.jsonl"), args.workload != "full"
    return Task(model, data, samples_a_step, processor, frozen, adapter, args.bf16, 0, swift_python=args.swift_python)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workload", choices=WORKLOADS, default=WORKLOADS[0], help="The last two freeze the tower too.")
    add("--lora", dest="workload", action="store_const", const="lora", help="The same as --workload lora.")
    add("--hf-model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="A SmolVLM model.")
    add("--offline", action="store_true", help="Qwen3-VL-2B's shape with random weights, in place of --hf-model.")
    add("--shrink", type=int, default=8, help="Divides that shape's sizes. Default: 8.")
    add("--bf16", action="store_true", help="With fp32 master weights on every side.")
    add("--steps", type=int, default=6, help="Timed steps for each winner of the sweep.")
    add("--quick", action="store_true", help="Sweep only the likeliest settings, and race one opponent.")
    add("--race", choices=("defaults", "best"), help="Only that one.")
    add("--swift-python", default="", metavar="PATH", help="A python that has ms-swift, which then races too.")
    args = parser.parse_args()
    if args.swift_python and args.offline:
        parser.error("ms-swift's side is written for SmolVLM. Remove --swift-python or --offline.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    samples = 16 if args.workload == "long-packs" else 8
    races = {"defaults": default_settings(), "best": tuned_settings(samples, args.quick)}
    with tempfile.TemporaryDirectory() as folder:
        task = prepare(args, Path(folder), samples)
        for name in [args.race] if args.race else races:
            print(f"== {name} against {name}{'' if args.swift_python else ', without ms-swift'}")
            settings = [setting for setting in races[name] if args.swift_python or setting.trainer != "swift"]
            race(task, settings, 1 if args.quick else 2, args.steps)


if __name__ == "__main__":
    main()
