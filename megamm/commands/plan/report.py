"""A plan as a table for people, and as JSON for programs."""

import shlex
from typing import Any

from megamm.commands.plan import timing
from megamm.commands.plan.dry_run import DryRun
from megamm.commands.plan.layouts import Candidate
from megamm.commands.plan.memory import Memory
from megamm.commands.plan.ranking import GIB, Estimate, Plan
from megamm.commands.plan.workload import Workload
from megamm.training.watching.summary import describe_layout


def as_text(plan: Plan, workload: Workload) -> str:
    flags, parameters = workload.flags, sum(x.numel() for x in workload.model.skeleton.parameters())
    billions = float(f"{parameters / 1e9:.3g}")
    lines = [f"{workload.name}: {billions:,g}B parameters on {flags.gpus:,} x {flags.gpu_memory:g} GB"]
    lines += [f"  {topic:<7} {text}" for topic, text in _assumptions(workload).items()]
    role = reference.role.removesuffix(" model") if (reference := workload.objective.reference) else ""
    if plan.given:
        verdict = "fits" if plan.given.fits else "does not fit"
        lines += ["", f"As given, it {verdict}: {_described(plan.given.layout)}", *_by_stage(plan.given, role)]
    if plan.smallest:
        lines += ["", f"Of {plan.considered:,} layout(s), none fits. The smallest:", *_ranked([plan.smallest], role)]
    else:
        lines += ["", f"Of {plan.considered:,} layout(s), the fastest that fit:", *_ranked(plan.fitting, role)]
    return "\n".join(lines)


def as_json(plan: Plan, workload: Workload) -> dict[str, Any]:
    return {
        "model": workload.name,
        "gpus": workload.flags.gpus,
        "usable_bytes": workload.flags.usable_bytes,
        "workload": "made-up" if workload.steps.is_made_up else "data",
        "assumptions": _assumptions(workload),
        "considered": plan.considered,
        "layouts": list(map(_estimate_as_json, plan.fitting)),
        "smallest": plan.smallest and _estimate_as_json(plan.smallest),
        "given": plan.given and _estimate_as_json(plan.given),
    }


def dry_run_as_text(result: DryRun, layout: Candidate) -> str:
    lines = [
        f"Dry run of {layout.config.world_size:,} rank(s): {_described(layout)}",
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


def _assumptions(workload: Workload) -> dict[str, str]:
    config, flags, most = workload.config, workload.flags, workload.most
    slots = f", and {workload.slots:,} slots" if workload.slots else ""
    return {
        "packs": workload.steps.origin,
        "step": f"{config.global_batch_size:,} pack(s) of {config.data.seq_length:,} tokens; a micro-batch has up to "
        f"{most.tokens:,.0f} tokens, up to {most.media_tokens:,.0f} of them media{slots}",
        "memory": f"{'bf16' if config.bf16 else 'fp32 (see --bf16)'}; a layout fits in "
        f"{flags.usable_bytes / GIB:.3g} GiB, which leaves {flags.headroom:.0%} free",
        "time": f"for ranking only: {timing.FLOPS[2 if config.bf16 else 4] / 1e12:g} TFLOP/s, "
        f"{timing.WITHIN_NODE / 1e9:g} GB/s within a node of {flags.gpus_per_node}, "
        f"{timing.ACROSS_NODES / 1e9:g} GB/s across nodes",
    }


def _described(layout: Candidate) -> str:
    return describe_layout(layout.config, layout.stages) + (", recomputed" if layout.recomputes else "")


def _by_stage(estimate: Estimate, role: str) -> list[str]:
    columns = _columns([estimate], role)
    rows = [[str(rank), *_gib(memory, columns)] for rank, memory in enumerate(estimate.memories)]
    sent = ", ".join(f"{axis} {size / GIB:.4g}" for axis, size in estimate.timing.traffic._asdict().items() if size)
    step = f"{estimate.timing.seconds:.3g} s a step; bubble {estimate.timing.bubble:.0%}; GiB sent: {sent or 0}"
    return [*_table(["GiB, stage", *columns.values()], rows), f"  {step}"]


def _ranked(estimates: list[Estimate], role: str) -> list[str]:
    columns, rows = _columns(estimates, role), []
    for number, one in enumerate(estimates, 1):
        layout, (seconds, bubble, traffic) = one.layout, one.timing
        sharding = "FSDP" if layout.config.sharding.fsdp else layout.dp
        stages = f"{layout.pp}x{layout.chunks_a_rank}" if layout.chunks_a_rank > 1 else layout.pp
        shape = [number, layout.tp, stages, layout.cp, layout.ep, sharding, "yes" if layout.recomputes else "no"]
        figures = [*_gib(one.fullest, columns), f"{sum(traffic) / GIB:.1f}", f"{bubble:.0%}", f"{seconds:.3g}"]
        rows.append([*map(str, shape), *figures])
    heading = ["#", "TP", "PP", "CP", "EP", "DP", "recomputed", *columns.values(), "sent", "bubble", "seconds"]
    return [
        *_table(heading, rows),
        "  GiB on the fullest rank, and sent in a step. The total adds only the peaks that come together.",
        "",
        "The flags to paste:",
        *(f"{number:>4}  {shlex.join(one.layout.flags)}" for number, one in enumerate(estimates, 1)),
    ]


def _columns(estimates: list[Estimate], role: str) -> dict[str, str]:
    """Returns the headings, by the fields of `Memory`. `role` says what the reference model is, if there is one."""
    fields = (name for name in Memory._fields if name != "teacher" or estimates[0].fullest.teacher)
    return {name: role if name == "teacher" else name for name in fields}


def _gib(memory: Memory, columns: dict[str, str]) -> list[str]:
    return [f"{getattr(memory, name) / GIB:.{1 if memory.total > 4 * GIB else 3}f}" for name in columns]


def _table(heading: list[str], rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    return ["  " + " ".join(map(str.rjust, row, widths)) for row in (heading, *rows)]


def _estimate_as_json(estimate: Estimate) -> dict[str, Any]:
    layout, (seconds, bubble, traffic) = estimate.layout, estimate.timing
    return {
        "flags": layout.flags,
        "fits": estimate.fits,
        **{axis: getattr(layout, axis) for axis in ("tp", "pp", "cp", "ep", "dp")},
        "layers": layout.stages,
        "micro_batches": layout.micro_batches,
        "memory_bytes": estimate.fullest._asdict(),
        "stages": [memory._asdict() for memory in estimate.memories],
        "sent_bytes": {axis: round(size) for axis, size in traffic._asdict().items()},
        "bubble": bubble,
        "seconds": seconds,
    }
