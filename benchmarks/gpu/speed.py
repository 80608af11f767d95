"""megamm's speed and peak memory in one setting, and how far `megamm plan` is from that peak."""

import re
import statistics
from collections.abc import Sequence

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.steps import Step, median_speed
from benchmarks.trainer_race.protocol import Setting, Task
from benchmarks.trainer_race.workload import megamm_flags

GIB = 2**30


def flags_for(bench: Bench, task: Task, micro_batch: int, more: Sequence[str] = ()) -> list[str]:
    """The kernels are left to megamm's defaults, and to --megamm-flags."""
    packs = ["--seq-length", str(bench.scale.pack_tokens), "--data-cache-path", str(bench.scratch / "cache")]
    log = ["--megatron-log", str(bench.scratch / "megatron.log")]
    return [*megamm_flags(task, micro_batch, bench.scale.steps), *packs, *log, *more, *bench.megamm_flags]


def run_megamm(bench: Bench, task: Task, setting: Setting, more: Sequence[str] = ()) -> list[Step]:
    """Returns all steps, the warm-up's too. Each is recorded as it ends."""
    steps: list[Step] = []

    def note(step: Step) -> None:
        if not steps:  # By now it has said which kernels run, and which failed their trial.
            said = re.findall(r"^ *((?:compute|notice:) .*)", bench.jobs.output(), re.MULTILINE)
            bench.report.record("kernels", setting=str(setting), said=said)
            for line in said:
                bench.report.say(f"  {line}")
        bench.report.record("step", setting=str(setting), **step._asdict())
        steps.append(step)

    flags = flags_for(bench, task, setting.micro_batch, more)
    bench.jobs.run("benchmarks.gpu.megamm_jobs:train", flags, on_message=note)
    return steps


def report_speed(bench: Bench, setting: Setting, steps: list[Step], headline: bool = False) -> None:
    timed = steps[bench.scale.warm_up :]
    speed, speeds, peak = median_speed(timed), [step.speed for step in timed], max(step.peak_bytes for step in timed)
    text = f"{setting}: {speed:,.0f} tokens/s (from {min(speeds):,.0f} to {max(speeds):,.0f})"
    mfu = median_mfu(timed) if setting.trainer == "megamm" else None
    if mfu is not None:
        text += f", MFU {mfu:.1%}"
    text += f", peak {peak / GIB:.1f} GiB, loss {steps[0].loss:.4f} to {steps[-1].loss:.4f}"
    values = {"setting": str(setting), "tokens_per_s": speed, "mfu": mfu, "peak_bytes": peak}
    bench.report.figure("speed", text, headline=headline, **values)


def median_mfu(steps: list[Step]) -> float:
    return statistics.median(step.mfu for step in steps if step.mfu is not None)


def report_plan(bench: Bench, task: Task, steps: list[Step], more: Sequence[str] = ()) -> None:
    """For a run of one pack a micro-batch. The plan is told the mean pack, and the peak is the fullest one's."""
    packs = bench.contents["packs"]
    described = [
        *("--samples-per-pack", round(statistics.mean(map(len, packs))), "--media-spread", 0),
        *("--media-share", bench.contents["media_share"]),
        *("--gpu-memory", (bench.machine["memory_bytes"] or 80 * GIB) / GIB),
    ]
    flags = flags_for(bench, task, 1, [*more, *map(str, described)])
    (planned,) = bench.jobs.run("benchmarks.gpu.megamm_jobs:plan", flags, gpu=False)
    total, peak = planned["total"], max(step.peak_bytes for step in steps[bench.scale.warm_up :])
    error = f"{total / peak - 1:+.1%}" if peak else "an unknown way"  # The emulator counts no memory.
    text = f"megamm plan: {total / GIB:.1f} GiB, {error} from the true peak of {peak / GIB:.1f}"
    bench.report.figure("plan", text, headline=True, planned_bytes=planned, peak_bytes=peak)


def measure(bench: Bench, task: Task, more: Sequence[str] = ()) -> None:
    """A stage without opponents."""
    setting = Setting("megamm", 1)
    steps = run_megamm(bench, task, setting, more)
    report_speed(bench, setting, steps, headline=True)
    report_plan(bench, task, steps, more)
