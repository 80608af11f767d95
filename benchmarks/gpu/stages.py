"""The stages, most important first, with their limits in minutes."""

from benchmarks.gpu import speed
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.kernel_times import profile
from benchmarks.gpu.race import race
from benchmarks.gpu.runner import Stage
from benchmarks.gpu.suite import run_tests


def _headline(bench: Bench) -> None:
    race(bench, bench.task("dense"), micro_batches=(1, 2), targets=True)


def _lora(bench: Bench) -> None:
    race(bench, bench.task("dense", lora=True))


def _full(bench: Bench) -> None:
    race(bench, bench.task("dense", freezes_tower=False))


def _hybrid(bench: Bench) -> None:
    speed.measure(bench, bench.task("hybrid"))


def _experts(bench: Bench) -> None:
    speed.measure(bench, bench.task("experts"))


def _fp8(bench: Bench) -> None:
    speed.measure(bench, bench.task("dense")._replace(bf16=True), ["--fp8-format", "hybrid"])


def _long_packs(bench: Bench) -> None:
    task = bench.task("dense")
    flags = ["--hf-model", task.model, "--data-cache-path", str(bench.scratch / "cache")]
    flags += ["--megatron-log", str(bench.scratch / "megatron.log"), *bench.megamm_flags]
    if task.bf16:
        flags.append("--bf16")
    for line in bench.jobs.run("benchmarks.gpu.megamm_jobs:time_long_packs", flags, bench.scale.timed):
        bench.report.figure("long packs", line, line=line)


STAGES = {
    "tests": Stage(run_tests, 7, "tests/gpu"),
    "race": Stage(_headline, 8, "Qwen3-VL-2B's shape with a frozen tower, beside HF Trainer and TRL"),
    "profile": Stage(profile, 4, "one step of that, kernel by kernel"),
    "lora": Stage(_lora, 5, "the race with LoRA of rank 16"),
    "qwen3.5": Stage(_hybrid, 6, "16 layers of Qwen3.5 at a width of 2,048, with a frozen tower"),
    "moe": Stage(_experts, 4, "a quarter of Qwen3-VL-30B-A3B's layers and experts, with a frozen tower"),
    "fp8": Stage(_fp8, 4, "the race's model in FP8; its MFU is of the bf16 peak"),
    "full": Stage(_full, 5, "the race with a tower that trains"),
    "long-packs": Stage(_long_packs, 3, "time and activations of a pack, and of one ten times as long"),
}
