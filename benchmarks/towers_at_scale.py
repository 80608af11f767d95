"""Estimates what towers cost on a cluster: `python -m benchmarks.towers_at_scale`. Nothing runs but `megamm plan`.

Each figure is that of the fastest layout which the plan finds, so text and both placements are tuned alike.
The text has the same packs and replies, with words in place of the images.
"""

import argparse
import dataclasses
import tempfile

from benchmarks.shapes import true_config
from megamm.commands.plan import report
from megamm.commands.plan.flags import parse
from megamm.commands.plan.packs.pack import Pack
from megamm.commands.plan.ranking import Planner
from megamm.commands.plan.workload import Workload, open_workload
from megamm.data.setup import TOWER_WORK

GPUS = {"Qwen/Qwen2.5-VL-72B-Instruct": 256, "Qwen/Qwen3-VL-235B-A22B-Instruct": 1024}
COMMON = "--bf16 --seq-length 8192 --gpu-memory 80 --top 1"
FROZEN = "--freeze vision projector"
CASES = {
    "text": f"{FROZEN} --tower-placement first-stage",
    "frozen, all stages": f"{FROZEN} --tower-placement all-stages",
    "frozen, first stage": f"{FROZEN} --tower-placement first-stage",
    "trained, all stages": "--tower-placement all-stages",
    "trained, first stage": "--tower-placement first-stage",
}


def as_text(workload: Workload) -> Workload:
    """`--media-share 0` would supervise more tokens, and the heavier head would slow the text's last stage down."""

    def without_media(packs: list[Pack]) -> list[Pack]:
        return [Pack(pack.work._replace(**dict.fromkeys(TOWER_WORK, 0))) for pack in packs]

    steps, micro_batch = workload.steps, workload.micro_batch
    return dataclasses.replace(
        workload,
        steps=steps._replace(timed=list(map(without_media, steps.timed)), seen=without_media(steps.seen)),
        micro_batch=micro_batch._replace(media=0, prompt=micro_batch.prompt + micro_batch.media),
    )


def compare(folder: str, gpus: int, further: list[str]) -> None:
    text = None
    for label, flags in CASES.items():
        workload = open_workload(parse(["--hf-model", folder, *f"--gpus {gpus} {COMMON} {flags}".split(), *further]))
        if not (fitting := Planner(workload if text else as_text(workload)).plan().fitting):
            raise SystemExit(f"{label}: no layout fits")
        layout, timing = fitting[0].layout, fitting[0].timing
        text = text or timing
        flops, tokens = timing.flops_a_second / text.flops_a_second, text.seconds / timing.seconds
        figures = f"{timing.flops_a_second / 1e12:>8.0f}{flops:>9.1%}{tokens:>9.1%}{1 - tokens / flops:>8.1%}"
        print(f"  {label:<22}{figures}  {report.described(layout, workload)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to every plan.")
    further = parser.parse_known_args()[1]
    print("A GPU's useful TFLOP/s; FLOPs and tokens a second over text; the towers' share of the FLOPs; the layout")
    for name, gpus in GPUS.items():
        print(f"{name} on {gpus:,} GPUs")
        with tempfile.TemporaryDirectory() as folder:
            true_config(name).save_pretrained(folder)
            compare(folder, gpus, further)


if __name__ == "__main__":
    main()
