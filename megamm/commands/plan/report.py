"""A plan as a table for people, and as JSON for programs."""

import json
import shlex
from typing import Any

from megamm.commands.plan.dry_run import DryRun
from megamm.commands.plan.layouts import Candidate
from megamm.commands.plan.memory import Memory
from megamm.commands.plan.ranking import GIB, Estimate, Plan
from megamm.commands.plan.reply_cache import cached_tokens
from megamm.commands.plan.simulator.machine import Machine
from megamm.commands.plan.workload import Workload
from megamm.training.setup.towers import on_all_stages
from megamm.training.watching.summary import describe_layout


def as_text(plan: Plan, workload: Workload, machine: Machine) -> str:
    flags, parameters = workload.flags, sum(x.numel() for x in workload.model.skeleton.parameters())
    billions = float(f"{parameters / 1e9:.3g}")
    lines = [f"{workload.name}: {billions:,g}B parameters on {flags.gpus:,} x {flags.gpu_memory:g} GB"]
    lines += [f"  {topic:<7} {text}" for topic, text in assumptions(workload, machine).items()]
    if given := plan.given:
        verdict = "fits" if given.fits else "does not fit"
        lines += ["", f"As given, it {verdict}: {described(given.layout, workload)}", *_by_stage(given, workload)]
    if plan.smallest:
        lines += ["", f"Of {plan.considered:,} layout(s), none fits. The smallest:"]
    else:
        lines += ["", f"Of {plan.considered:,} layout(s), the fastest that fit:"]
    return "\n".join([*lines, *_ranked([plan.smallest] if plan.smallest else plan.fitting, workload)])


def as_json(plan: Plan, workload: Workload, machine: Machine) -> dict[str, Any]:
    return {
        "model": workload.name,
        "gpus": workload.flags.gpus,
        "usable_bytes": workload.flags.usable_bytes,
        "workload": "made-up" if workload.steps.is_made_up else "data",
        "assumptions": assumptions(workload, machine),
        "considered": plan.considered,
        "layouts": [_estimate_as_json(one, workload) for one in plan.fitting],
        "smallest": plan.smallest and _estimate_as_json(plan.smallest, workload),
        "given": plan.given and _estimate_as_json(plan.given, workload),
    }


def dry_run_as_text(result: DryRun, layout: Candidate, workload: Workload) -> str:
    lines = [
        f"Dry run of {layout.config.world_size:,} rank(s): {described(layout, workload)}",
        f"  The {result.ranks_built:,} that differ hold {result.pieces:,} pieces, which cover {result.tensors:,} "
        f"tensors of {result.values:,} values exactly once.",
        *(f"  Stage {number} sends {list(shape)}, as the next expects." for number, shape in enumerate(result.sent)),
        "  Every stage ran forward and backward."
        if len(result.sent) == len(layout.stages) - 1
        else "  A layer of each kind ran forward and backward, all as one stage.",
    ]
    for tower, ran in result.towers.items():
        not_run = "were built, and NOT run: they need the processor's inputs, or real values."
        lines.append(f"  The {tower} tower and its projector {'ran, and fit the decoder.' if ran else not_run}")
    return "\n".join(lines)


def assumptions(workload: Workload, machine: Machine) -> dict[str, str]:
    config, flags, most = workload.config, workload.flags, workload.most
    slots = f", and {workload.slots:,} slots" if workload.slots else ""
    when = "the schedule's last size, " if config.steps.batch_size_schedule else ""
    if config.stages.number:
        when = f"in stage {config.stages.number} of --train-stages, "
    replies = f"the cache has --eval-generate-rows {config.generation.rows:,} of {cached_tokens(workload):,} tokens"
    return {
        "packs": workload.steps.origin,
        "step": f"{when}{config.global_batch_size:,} pack(s) of {config.data.seq_length:,} tokens; a micro-batch has "
        f"up to {most.tokens:,.0f} tokens, up to {most.media_tokens:,.0f} of them media{slots}",
        **({"replies": replies} if config.generation.metrics else {}),
        "memory": f"{'bf16' if config.bf16 else 'fp32 (see --bf16)'}; a layout fits in "
        f"{flags.usable_bytes / GIB:.3g} GiB, which leaves {flags.headroom:.0%} free",
        "time": f"simulated, at {machine.layers.forward / 1e12:g} TFLOP/s, {machine.within_node / 1e9:g} GB/s within a "
        f"node of {machine.ranks_a_node}, and {machine.across_nodes / 1e9:g} GB/s across nodes",
    }


def described(layout: Candidate, workload: Workload) -> str:
    towers = {"all-stages": ", towers on all stages", "first-stage": ", towers on the first stage", None: ""}
    text = describe_layout(layout.config, layout.stages) + towers[_placement(layout, workload)]
    return f"{text}, recomputed" if layout.recomputes else text


def where_to_paste(workload: Workload) -> str:
    stages = workload.config.stages
    if stages.start:
        return f" under step {stages.start} of --train-stages"
    return ", which later stages keep unless they change them" if stages.changes else ""


def to_paste(layout: Candidate) -> str:
    """On the command line, a later stage's flags would change the stages before it."""
    if layout.config.stages.start:
        return json.dumps({name.removeprefix("--"): value for name, value in layout.flag_values.items()})
    return shlex.join(layout.flags)


def _placement(layout: Candidate, workload: Workload) -> str | None:
    if layout.pp == 1 or not workload.model.family.takes_media:
        return None
    return "all-stages" if on_all_stages(layout.config, workload.model) else "first-stage"


def _context_type(layout: Candidate, workload: Workload) -> str | None:
    return layout.config.parallel.cp_comm_type if layout.cp > 1 and not workload.model.family.own_forward else None


def _by_stage(estimate: Estimate, workload: Workload) -> list[str]:
    columns, timing = _columns([estimate], workload), estimate.timing
    rows = [[str(rank), *_gib(memory, columns)] for rank, memory in enumerate(estimate.memories)]
    sent = ", ".join(f"{axis} {size / GIB:.4g}" for axis, size in timing.traffic._asdict().items() if size)
    speed = f"{timing.seconds:.3g} s a step; {timing.flops_a_second / 1e12:.3g} TFLOP/s; idle {timing.idle:.0%}"
    return [*_table(["GiB, stage", *columns.values()], rows), f"  {speed}; GiB sent: {sent or 0}"]


def _ranked(estimates: list[Estimate], workload: Workload) -> list[str]:
    columns, rows = _columns(estimates, workload), []
    for number, one in enumerate(estimates, 1):
        layout, timing = one.layout, one.timing
        sharding = "FSDP" if layout.config.sharding.fsdp else layout.dp
        stages = f"{layout.pp}x{layout.chunks_a_rank}" if layout.chunks_a_rank > 1 else layout.pp
        context = f"{layout.cp} {_context_type(layout, workload) or ''}".rstrip()
        shape = [number, layout.tp, stages, context, layout.ep, sharding, _placement(layout, workload) or "-"]
        speed = [f"{timing.idle:.0%}", f"{timing.flops_a_second / 1e12:.3g}", f"{timing.seconds:.3g}"]
        figures = [*_gib(one.fullest, columns), f"{sum(timing.traffic) / GIB:.1f}", *speed]
        rows.append([*map(str, shape), "yes" if layout.recomputes else "no", *figures])
    heading = ["#", "TP", "PP", "CP", "EP", "DP", "placement", "recomputed", *columns.values()]
    return [
        *_table([*heading, "sent", "idle", "TFLOP/s", "seconds"], rows),
        "  GiB on the fullest rank, and sent in a step. The total adds only the peaks that come together.",
        "",
        f"The flags to paste{where_to_paste(workload)}:",
        *(f"{number:>4}  {to_paste(one.layout)}" for number, one in enumerate(estimates, 1)),
    ]


def _columns(estimates: list[Estimate], workload: Workload) -> dict[str, str]:
    """Returns the headings, by the fields of `Memory`."""
    columns = {name: name for name in Memory._fields}
    if (reference := workload.objective.reference) and estimates[0].fullest.teacher:
        columns["teacher"] = reference.role.removesuffix(" model")
    else:
        del columns["teacher"]
    if not workload.config.offload.layers:
        del columns["offloaded"]
    if not workload.config.generation.metrics:
        del columns["cache"]
    return columns


def _gib(memory: Memory, columns: dict[str, str]) -> list[str]:
    return [f"{getattr(memory, name) / GIB:.{1 if memory.total > 4 * GIB else 3}f}" for name in columns]


def _table(heading: list[str], rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    return ["  " + " ".join(map(str.rjust, row, widths)) for row in (heading, *rows)]


def _estimate_as_json(estimate: Estimate, workload: Workload) -> dict[str, Any]:
    layout, timing = estimate.layout, estimate.timing
    return {
        "flags": layout.flags,
        "fits": estimate.fits,
        **{axis: getattr(layout, axis) for axis in ("tp", "pp", "cp", "ep", "dp")},
        "cp_comm_type": _context_type(layout, workload),
        "tower_placement": _placement(layout, workload),
        "layers": layout.stages,
        "micro_batches": layout.micro_batches,
        "memory_bytes": estimate.fullest._asdict(),
        "stages": [memory._asdict() for memory in estimate.memories],
        "sent_bytes": {axis: round(size) for axis, size in timing.traffic._asdict().items()},
        "bubble": timing.bubble,
        "idle": timing.idle,
        "flops_a_second": timing.flops_a_second,
        "seconds": timing.seconds,
    }
