"""Pairs a second and peak memory of megamm's DPO on a CPU, beside TRL's DPOTrainer at the given batch sizes.

All train the same tokens in the same steps, each in its own process, and take the steps in turn. On a busy machine,
set OMP_NUM_THREADS=1 and go by CPU time.
"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.trainer_race import workload
from benchmarks.trainer_race.protocol import Setting, Step, Task
from benchmarks.trainer_race.runner import Results, require_alike, run

_PAIRS, _WARM_UP = 4, 2  # of a step; untimed steps. In the second, torch compiles for any number of tokens.
_TOLERANCE = 1e-4  # of a loss


def pairs_a_second(steps: list[Step], clock: str) -> float:
    return _PAIRS * len(steps) / sum(getattr(step, clock) for step in steps)


def report(results: Results) -> None:
    print(f"{'':<48}{'pairs/s':>9}{'pairs/CPU s':>13}{'peak GiB':>10}  losses")
    for setting, steps in results.items():
        speeds = f"{pairs_a_second(steps, 'seconds'):>9.3f}{pairs_a_second(steps, 'cpu_seconds'):>13.3f}"
        losses = " ".join(f"{step.loss:.5f}" for step in steps)
        print(f"{setting!s:<48}{speeds}{steps[-1].peak_bytes / 2**30:>10.2f}  {losses}")
    (_, own), *others = results.items()
    for clock, name in (("seconds", "the clock"), ("cpu_seconds", "CPU time")):
        best = max(pairs_a_second(steps, clock) for _, steps in others)
        print(f"speed by {name}: {pairs_a_second(own, clock) / best:.2f} times TRL's best")
    print(f"peak memory: {own[-1].peak_bytes / min(steps[-1].peak_bytes for _, steps in others):.2f} of TRL's least")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--lora", action="store_true", help="Of rank 16 on the decoder. Otherwise the whole model trains.")
    add("--hf-model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="A SmolVLM model.")
    add("--steps", type=int, default=2, help="Timed steps. Default: 2.")
    add("--trl-batch-sizes", type=int, nargs="+", choices=(1, 2, 4), default=[1], help="In pairs. Default: 1.")
    add("--trl-eager", action="store_true", help="Otherwise TRL's layers are compiled.")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        data = workload.write_pairs(Path(folder), _PAIRS * (_WARM_UP + args.steps), _PAIRS)
        adapter = str(Path(folder) / "adapter") if args.lora else ""
        if adapter:
            workload.in_own_process(workload.write_adapter, args.hf_model, adapter)
        task = Task(args.hf_model, str(data), _PAIRS, workload.SMOLVLM_PROCESSOR, False, adapter, False, 0, pairs=True)
        options = "tuned" if args.trl_eager else "tuned compiled"
        settings = [Setting("megamm", 2), *(Setting("dpo", size, options) for size in args.trl_batch_sizes)]
        results = run(task, settings, _WARM_UP, args.steps)
    report(results)
    require_alike(results, _TOLERANCE)


if __name__ == "__main__":
    main()
