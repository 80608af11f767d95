"""Holds the simulator of `megamm plan` to a timed run: `python -m benchmarks.tower_placement.simulated FILE`.

The simulator gets each run's flags and data, and the rates of single parts from the runs without a pipeline. It is
shown no time of a pipeline.
"""

import argparse
import dataclasses
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers as tf

from benchmarks.tower_placement.inputs import RANKS, TEXT, write_inputs
from megamm.commands.plan.flags import parse
from megamm.commands.plan.ranking import Planner
from megamm.commands.plan.simulator.flops import TOKENS
from megamm.commands.plan.simulator.machine import Machine, Rate, h100_cluster
from megamm.commands.plan.workload import Workload, open_workload


def machine_of(rates: dict[str, float]) -> Machine:
    """The rates that it leaves are those of what these runs do not do."""
    return h100_cluster(bf16=False, gpus_per_node=RANKS)._replace(
        layers=Rate(rates["layers forward"], rates["layers backward"]),
        towers=Rate(rates["towers forward"], rates.get("towers backward", 1)),
        head=Rate(rates["head"], rates["head"]),
        within_node=rates["link"],
        updates=rates["update"],
    )


def simulated_seconds(report: dict[str, Any], folder: Path) -> Iterator[tuple[str, list[float]]]:
    """Yields each run's name, and the seconds of its steps after the first, as far as the plan simulates them."""
    workloads = dict[tuple[str, str], Workload]()
    cluster = [*f"--gpus {RANKS} --gpu-memory 80 --device-type cpu --data-cache-path".split(), str(folder / "cache")]
    for name, case in report["cases"].items():
        words = [word.replace("FOLDER", str(folder)) for word in case["flags"]]
        towers, data = (Path(words[words.index(flag) + 1]).name for flag in ("--hf-model", "--train-data-path"))
        config = parse([*words, *cluster])
        if (towers, data) not in workloads:
            workloads[towers, data] = open_workload(config)
        workload = dataclasses.replace(workloads[towers, data], config=config)
        planner = Planner(workload, machine_of(report["rates"][towers]))
        simulated = planner.simulator.simulate(planner.as_given())
        recorded = report["steps"][towers] if name != TEXT.name else []
        for step, tokens in zip(recorded, simulated.work[TOKENS].T[1:].tolist(), strict=False):
            if [batch["work"]["tokens"] for batch in step] != tokens:
                raise SystemExit(f"{name}: the plan's micro-batches are not those of the run")
        yield name, simulated.seconds[1 : 1 + len(case["seconds"])].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="What `python -m benchmarks.tower_placement --json FILE` wrote.")
    report = json.loads(parser.parse_args().file.read_text())
    tf.logging.disable_progress_bar()
    print(f"{'Seconds a step':<40}{'timed':>8}{'simulated':>11}{'error':>8}{'worst step':>12}")
    with tempfile.TemporaryDirectory() as name:
        write_inputs(folder := Path(name))
        for run, simulated in simulated_seconds(report, folder):
            timed = report["cases"][run]["seconds"][: len(simulated)]
            worst = max((x / y - 1 for x, y in zip(simulated, timed, strict=True)), key=abs)
            means = f"{sum(timed) / len(timed):>8.2f}{sum(simulated) / len(timed):>11.2f}"
            print(f"{run:<40}{means}{sum(simulated) / sum(timed) - 1:>+8.1%}{worst:>+12.1%}", flush=True)


if __name__ == "__main__":
    main()
