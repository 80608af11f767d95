"""Lists the layouts that fit a cluster, or makes a dry run of one at true size."""

import atexit
import gc
import json
from collections.abc import Sequence

from megamm.commands.plan import report
from megamm.commands.plan.dry_run import dry_run
from megamm.commands.plan.flags import parse
from megamm.commands.plan.ranking import GIB, Planner
from megamm.commands.plan.workload import open_workload
from megamm.errors import UserError
from megamm.training.setup.overlap_rules import check_shared_experts


def run(argv: Sequence[str]) -> None:
    gc.freeze()  # or the many small objects to come would have all of the imports' scanned, again and again
    atexit.register(gc.unfreeze)
    workload = open_workload(parse(argv))
    check_shared_experts(workload.config, workload.model)
    flags, planner = workload.flags, Planner(workload)
    results, texts = dict[str, object](), []
    plan = planner.plan() if flags.gpu_memory else None
    if plan:
        results |= report.as_json(plan, workload)
        texts.append(report.as_text(plan, workload))
    if flags.dry_run:
        result = dry_run(workload, layout := planner.as_given())
        results["dry_run"] = result._asdict()
        texts.append(report.dry_run_as_text(result, layout))
    print(json.dumps(results, indent=2) if flags.json else "\n\n".join(texts), flush=True)
    if plan and plan.smallest:
        raise UserError(
            f"no layout fits: the smallest needs {plan.smallest.fullest.total / GIB:.3g} GiB, and a GPU has "
            f"{flags.usable_bytes / GIB:.3g} to give. Use more GPUs, a lower --seq-length or --micro-batch-size, "
            f"{'' if workload.config.bf16 else '--bf16, '}--freeze or --lora-rank, or leave more of the layout open."
        )
