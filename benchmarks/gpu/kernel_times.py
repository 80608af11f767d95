"""Where a step's time goes on the GPU: by kind of kernel, by kernel, and how much is idle."""

import gzip
import json
import re
import shutil
from collections import Counter
from typing import Any, NamedTuple

from benchmarks.gpu import speed
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.runner import StageFailed
from benchmarks.gpu.steps import median_speed
from benchmarks.trainer_race.protocol import Setting

_KINDS = {  # The first that matches counts: attention's kernels are built of CUTLASS too.
    "attention": r"flash|fmha|sdpa|attention",
    "matmul": r"gemm|gemv|nvjet|cutlass|xmma|cublas|triton_tem|aten::(b|add)?mm",
    "compiled": r"^triton_",
    "optimizer": r"multi_tensor|adam|foreach",
    "collective": r"nccl",
    "copy or fill": r"memcpy|memset|copy|fill",
    "other": r"",
}
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_LISTED = 25


class Kernel(NamedTuple):
    name: str
    start: float  # seconds
    seconds: float


def kernels_in(trace: dict[str, Any], categories: tuple[str, ...] = _ON_GPU) -> list[Kernel]:
    events = (event for event in trace["traceEvents"] if event.get("cat") in categories)
    return [Kernel(event["name"], event["ts"] / 1e6, event["dur"] / 1e6) for event in events]


def kind_of(name: str) -> str:
    return next(kind for kind, pattern in _KINDS.items() if re.search(pattern, name, re.IGNORECASE))


def busy_seconds(kernels: list[Kernel]) -> float:
    """Kernels that overlap on different streams count once."""
    busy, end = 0.0, float("-inf")
    for kernel in sorted(kernels, key=lambda kernel: kernel.start):
        busy += max(0, kernel.start + kernel.seconds - max(end, kernel.start))
        end = max(end, kernel.start + kernel.seconds)
    return busy


def profile(bench: Bench) -> None:
    """A stage. Traces the last step of the headline's run."""
    last, report = bench.scale.steps, bench.report
    window = ["--profile-step-start", str(last - 1), "--profile-step-end", str(last)]
    flags = ["--profile", "--use-pytorch-profiler", *window, "--tensorboard-dir", str(bench.scratch / "tensorboard")]
    setting = Setting("megamm", 1)
    *earlier, traced = speed.run_megamm(bench, bench.task("dense"), setting, flags)
    speed.report_speed(bench, setting, earlier)
    path = shutil.move(bench.scratch / "torch_profile" / "rank-0.json.gz", report.folder / "trace.json.gz")
    report.say(f"  the trace is {path}")
    with gzip.open(path) as file:
        trace = json.load(file)
    kernels = kernels_in(trace, ("cpu_op",)) if bench.scale.tiny else kernels_in(trace)
    if not kernels:
        raise StageFailed("the trace has no kernel in it: torch's profiler could not use CUPTI")

    # Tracing slows the host, so the idle share is of the time that these tokens take in a step that is not traced.
    busy, untraced = busy_seconds(kernels), traced.tokens / median_speed(earlier[bench.scale.warm_up :])
    span = max(one.start + one.seconds for one in kernels) - min(one.start for one in kernels)
    text = (
        f"the GPU idles {1 - busy / untraced:.1%} of a step of {untraced:.3f} s, and {1 - busy / span:.1%} while "
        f"traced; {len(kernels):,} launches"
    )
    values = {"busy_seconds": busy, "step_seconds": untraced, "traced_seconds": span, "launches": len(kernels)}
    report.figure("idle", text, headline=True, **values)
    _report_table(bench, "kind", [(kind_of(one.name), one.seconds) for one in kernels])
    _report_table(bench, "kernel", [(one.name, one.seconds) for one in kernels])


def _report_table(bench: Bench, what: str, launches: list[tuple[str, float]]) -> None:
    counts = Counter(name for name, _ in launches)
    seconds = dict.fromkeys(counts, 0.0)
    for name, duration in launches:
        seconds[name] += duration
    total = sum(seconds.values())
    bench.report.say(f"  {'share':>6}{'ms':>9}{'launches':>10}  {what}")
    for place, name in enumerate(sorted(seconds, key=lambda name: -seconds[name])):
        values: dict[str, Any] = {"name": name, "seconds": seconds[name], "launches": counts[name]}
        if place < _LISTED:
            text = f"{seconds[name] / total:>6.1%}{1e3 * seconds[name]:>9.1f}{counts[name]:>10}  {name[:110]}"
            bench.report.figure(what, text, **values)
        else:
            bench.report.record(what, **values)
