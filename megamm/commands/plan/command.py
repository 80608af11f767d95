"""Lists the layouts that fit a cluster, or makes a dry run of one at true size."""

import atexit
import gc
import json
import sys
from collections.abc import Sequence

from megamm.commands.plan import report
from megamm.commands.plan.dry_run import dry_run
from megamm.commands.plan.flags import PlanFlags, parse
from megamm.commands.plan.ranking import GIB, Estimate, Plan, Planner
from megamm.commands.plan.timeline.page import render_page
from megamm.commands.plan.workload import open_workload
from megamm.errors import UserError
from megamm.flags.taken import taken_notices
from megamm.training.setup.outputs import append_text


def run(argv: Sequence[str]) -> None:
    gc.freeze()  # or the many small objects to come would have all of the imports' scanned, again and again
    atexit.register(gc.unfreeze)
    config = parse(argv)
    if (page := config.of(PlanFlags).timeline) and not config.refusals:
        append_text("--timeline", page, "")
    workload = open_workload(config)
    for notice in (*taken_notices(config), *workload.objective.unplanned):
        print(f"notice: {notice}", file=sys.stderr)
    flags, planner = workload.flags, Planner(workload)
    results, texts = dict[str, object](), []
    plan = planner.plan() if flags.gpu_memory else None
    if plan:
        results |= report.as_json(plan, workload, planner.machine)
        texts.append(report.as_text(plan, workload, planner.machine))
    if plan and page:
        which, shown = _to_show(plan)
        page.write_text(render_page(shown, workload, planner), encoding="utf-8", errors="replace")
        texts.append(f"{page} has the timeline of {which}.")
    if flags.dry_run:
        result = dry_run(workload, layout := planner.as_given())
        results["dry_run"] = result._asdict()
        texts.append(report.dry_run_as_text(result, layout, workload))
    print(json.dumps(results, indent=2) if flags.json else "\n\n".join(texts), flush=True)
    if plan and plan.smallest:
        raise UserError(
            f"no layout fits: the smallest needs {plan.smallest.fullest.total / GIB:.3g} GiB, and a GPU has "
            f"{flags.usable_bytes / GIB:.3g} to give. Use more GPUs, a lower --seq-length or --micro-batch-size, "
            f"{'' if workload.config.bf16 else '--bf16, '}--freeze or --lora-rank, or leave more of the layout open."
        )


def _to_show(plan: Plan) -> tuple[str, Estimate]:
    if plan.given and plan.given.fits and plan.given.layout.is_laid_out:
        return "the layout as given", plan.given
    return ("the smallest layout", plan.smallest) if plan.smallest else ("layout 1", plan.fitting[0])
