"""Tokens a second and peak memory of megamm on a CPU, beside HF Trainer, TRL's SFTTrainer and ms-swift.

There are two races: defaults against defaults, and each side at its best. All train the same samples in the same
steps, each setting in a process of its own. A short sweep picks the fastest settings of both sides, which
then go on step by step in turn. `benchmarks.gpu` races on a GPU.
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
from benchmarks.trainer_race.runner import Results, Runner, SideEnded, in_turn, require_alike

WORKLOADS = ("frozen-tower", "full", "lora", "long-packs")
_DEFAULT_MICRO_BATCHES = {"hf": 8, "trl": 8, "swift": 1, "megamm": 1}
_WARM_UP = 2  # steps. In the second, torch compiles for any number of tokens.
_CLOSE = 0.85  # of the fastest setting's speed in the sweep
_GROWTH = 1.15  # of a process's memory after the sweep


def default_settings() -> list[Setting]:
    return [Setting(trainer, samples, DEFAULTS) for trainer, samples in _DEFAULT_MICRO_BATCHES.items()]


def tuned_settings(samples: int, quick: bool) -> list[Setting]:
    """ms-swift does without padding only on flash-attn, which needs a GPU."""
    padded, joined = [(1, "tuned"), (2, "length-grouped tuned")], [(4, "padding-free tuned"), (8, "padding-free tuned")]
    tried = {"hf": padded + joined, "trl": padded + joined, "swift": padded, "megamm": [(4, ""), (samples, "")]}
    if quick:
        tried = {"hf": joined, "trl": joined[1:], "swift": padded[1:], "megamm": [(samples, "")]}
    settings = [
        Setting(trainer, size, f"{options} {kernels}".strip())
        for trainer, ways in tried.items()
        for size, options in ways
        for kernels in ("", "compiled")
    ]
    return [one for one in settings if "compiled" in one.options or not quick or one.trainer == "megamm"]


def speed(steps: list[Step]) -> float:
    return sum(step.tokens for step in steps) / sum(step.seconds for step in steps)


def leaders(swept: dict[Setting, Step], joining: int = 0) -> list[Setting]:
    """Returns the fastest other setting and megamm's fastest, each with a second that one step cannot tell from it.

    Their processes all stay, so a second counts only if the memory holds it and `joining` more.
    """
    ranked = sorted(swept, key=lambda setting: -swept[setting].speed)
    sides = [[setting for setting in ranked if (setting.trainer == "megamm") == ours] for ours in (False, True)]
    firsts = [side[0] for side in sides if side]
    seconds = [one for side in sides for one in side[1:2] if swept[one].speed >= _CLOSE * swept[side[0]].speed]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    room = int(memory / (_GROWTH * max((step.peak_bytes for step in swept.values()), default=1))) - joining
    return (firsts + seconds)[: max(room, len(firsts))]


def sweep(task: Task, settings: list[Setting], steps: int, stack: contextlib.ExitStack) -> dict[Setting, Runner]:
    """Times one step of each setting. Returns the leaders' processes, which have `steps` more to take."""
    print(f"{'sweep':<64}{'tokens/s':>10}{'peak GiB':>10}{'loss':>10}")
    runners: dict[Setting, Runner] = {}
    swept: dict[Setting, Step] = {}
    for setting in settings:
        runners[setting] = stack.enter_context(Runner(task, setting, _WARM_UP + 1 + steps))
        try:
            *_, step = [runners[setting].step() for _ in range(_WARM_UP + 1)]
        except SideEnded:
            print(f"{setting!s:<64}{'FAILED':>10}", flush=True)
        else:
            swept[setting] = step
            print(f"{setting!s:<64}{step.speed:>10.1f}{step.peak_bytes / 2**30:>10.2f}{step.loss:>10.5f}", flush=True)
        for beaten in runners.keys() - leaders(swept, joining=int(setting != settings[-1])):
            runners.pop(beaten).stop()
    if failed := [str(setting) for setting in settings if setting not in swept]:
        print(f"These failed, and so do not race: {'; '.join(failed)}")
    return runners


def report_race(results: Results, peak: float) -> None:
    ranked = sorted(results, key=lambda setting: -speed(results[setting]))
    ours, theirs = (next(one for one in ranked if (one.trainer == "megamm") == mine) for mine in (True, False))
    own, other = results[ours], results[theirs]
    print(f"\n{'in turn':<64}{'tokens/s':>10}{'peak GiB':>10}  losses")
    for setting, steps in results.items():
        losses = " ".join(f"{step.loss:.5f}" for step in steps)
        print(f"{setting!s:<64}{speed(steps):>10.1f}{steps[-1].peak_bytes / 2**30:>10.2f}  {losses}")
    ratios = [a.speed / b.speed for a, b in zip(own, other, strict=True)]
    ratio, mfu = statistics.median(ratios), statistics.median(step.flops_a_second for step in own) / peak
    print(f"\nspeed of {ours}: {ratio:.2f} times that of {theirs} (from {min(ratios):.2f} to {max(ratios):.2f})")
    print(f"share of the matmul peak of {peak / 1e9:,.0f} GFLOP/s (MFU): megamm {mfu:.0%}, the other {mfu / ratio:.0%}")
    print(f"peak memory: {own[-1].peak_bytes / other[-1].peak_bytes:.2f} times the other's\n", flush=True)


def race(task: Task, settings: list[Setting], steps: int) -> None:
    with contextlib.ExitStack() as stack:
        runners = sweep(task, settings, steps, stack)
        if len({setting.trainer == "megamm" for setting in runners}) < 2:
            sys.exit("no setting of one side ran")
        results = in_turn(runners, steps)
    report_race(results, matmul_peak(task.bf16))
    require_alike(results, 1e-2 if task.bf16 else 1e-4)


def prepare(args: argparse.Namespace, folder: Path, samples_a_step: int) -> Task:
    samples = samples_a_step * (_WARM_UP + 1 + args.steps)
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
    add("--quick", action="store_true", help="Sweep only the likeliest settings.")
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
            race(task, settings, args.steps)


if __name__ == "__main__":
    main()
