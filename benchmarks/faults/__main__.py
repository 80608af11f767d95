"""A run of 4 ranks through seeded kills, stalls, full disks and SIGTERMs, against the same run undisturbed.

    python -m benchmarks.faults [--faults 20] [--seed 0] [--cold]

The run's disk is a small tmpfs in a mount namespace of the benchmark's own, so a full disk is a real ENOSPC.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_LAYOUT = "--pipeline-model-parallel-size 2 --use-distributed-optimizer"
_CARE = "--max-bad-steps 3 --check-weight-hash-across-dp-replicas-interval 4"  # beside the launcher's own flags
_DISK_SIZE = "16m"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cold", action="store_true", help="Each process imports for itself. Default: fork.")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)  # given within the namespace
    args = parser.parse_args()
    if args.folder:
        return _measure(args)
    folder = tempfile.mkdtemp(prefix="megamm-faults-")
    again = [sys.executable, "-m", "benchmarks.faults", *sys.argv[1:], "--folder", folder]
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    os.execvp("unshare", ["unshare", "--map-root-user", "--mount", *again])


def _measure(args: argparse.Namespace) -> None:
    import tests.support.preload  # noqa: F401 (all that a rank imports, which the first process does without)
    from benchmarks.faults import plan, workload
    from benchmarks.faults.disturber import Disturber
    from benchmarks.faults.launching import Launch

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated."))  # so that no stalled rank is left
    folder, faults = args.folder, plan.plan(args.faults, args.seed)
    variables = workload.prepare(folder) | {"SCRIPT": "benchmarks/faults/rank.py", "NPROC_PER_NODE": str(plan.RANKS)}
    intervals = f"--save-interval {plan.SAVE_INTERVAL} --eval-interval {plan.EVAL_INTERVAL}"
    steps = plan.steps_for(faults)
    command = ["bash", str(workload.LAUNCHER), *workload.flags(steps), *f"{_LAYOUT} {_CARE} {intervals}".split()]
    (disk := folder / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={_DISK_SIZE}", "tmpfs", disk], check=True)

    def launch(output: Path) -> Launch:
        return Launch(command, variables | {"OUTPUT": str(output)}, args.cold, folder)

    started = time.monotonic()
    calm = Disturber(launch(folder / "calm"), [], folder / "calm.log")
    calm.run()
    lines = workload.metrics(folder / "calm")
    skips, rollbacks = (sum(line[field] is not None for line in lines) for field in ("skipped", "rolled_back_to"))
    print(
        f"undisturbed: {steps} steps, {skips} of them skipped, {rollbacks} rollback(s); {calm.restarts} restarts; "
        f"{time.monotonic() - started:.0f} s",
        flush=True,
    )
    started = time.monotonic()
    run = Disturber(launch(disk / "run"), faults, folder / "disturbed.log")
    run.run()
    print(
        f"disturbed: {len(faults) - len(run.pending)} faults, {run.amid_files} of them with files half written; "
        f"{run.restarts} restarts by torchrun and {run.requeues} after SIGTERM; {time.monotonic() - started:.0f} s"
    )
    if run.pending:
        raise SystemExit(f"the run has ended before {len(run.pending)} of its faults. See {folder}")
    if different := workload.differences(disk / "run", folder / "calm"):
        shutil.copytree(disk / "run", folder / "disturbed")
        raise SystemExit(f"these differ from the undisturbed run's: {', '.join(different)}. See {folder}")
    print("The exported weights are the same bit for bit, and so are the metrics' lines. No process is left.")
    subprocess.run(["umount", disk], check=True)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
