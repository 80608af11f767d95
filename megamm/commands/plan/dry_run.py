"""Builds the ranks of a layout at true size on the meta device, and checks their pieces and their shapes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from megamm.commands.plan.layouts import Candidate, changed
from megamm.commands.plan.meta_batch import batch_for
from megamm.commands.plan.meta_device import megatron_on_meta
from megamm.commands.plan.meta_stages import fake_stage, megatron_config, prepare_to_run, with_reference
from megamm.commands.plan.meta_towers import run_towers
from megamm.commands.plan.own_forward import as_one_stage, needing_no_values
from megamm.commands.plan.workload import Workload
from megamm.data.batch import Batch
from megamm.errors import UserError
from megamm.models.architecture import Architecture
from megamm.models.stage import Stage
from megamm.training.setup.towers import on_all_stages

Box = tuple[slice, ...]
Shape = tuple[int, ...]


class DryRun(NamedTuple):
    ranks_built: int
    tensors: int
    values: int
    pieces: int
    sent: list[Shape]  # the shape of what each chunk of the pipeline sends the next
    towers: dict[str, bool]  # whether each ran


def dry_run(workload: Workload, layout: Candidate) -> DryRun:
    """Builds and runs the layout. Raises a UserError that names what is wrong."""
    models, reference = [(workload.model, workload.model.sizes.vocabulary)], workload.objective.reference
    if reference and reference.start:
        models.append((reference.architecture, reference.vocabulary_to_cut(workload.model)))
    boxes: list[dict[str, list[Box]]] = [defaultdict(list) for _ in models]
    ranks = _ranks_that_differ(layout)
    with megatron_on_meta(layout.config.world_size):
        megatron = megatron_config(workload, layout)
        for rank in ranks:
            for chunk in layout.chunks_of(rank // layout.ranks_a_stage):
                with fake_stage(workload, layout, megatron, rank, chunk) as stage:
                    for held, one in zip(boxes, with_reference(stage), strict=True):
                        _collect(one, held)
        wholes = [dict(_wholes(model, vocabulary, layout.tp)) for model, vocabulary in models]
        for shapes, held in zip(wholes, boxes, strict=True):
            _check_cover(shapes, held)
        # FSDP gathers the very weights that the other layouts keep, and cannot do so on the meta device.
        unsharded = Candidate(changed(layout.config, use_torch_fsdp2=False), layout.stages)
        if not workload.model.family.own_forward:
            sent, towers = _pass_a_batch(workload, unsharded, megatron)
    if workload.model.family.own_forward:
        sent, towers = [], _pass_text(workload, as_one_stage(unsharded))
    pieces = sum(len(parts) for held in boxes for parts in held.values())
    sizes = [math.prod(shape) for shapes in wholes for shape in shapes.values()]
    return DryRun(len(ranks), len(sizes), sum(sizes), pieces, sent, towers)


def _ranks_that_differ(layout: Candidate) -> list[int]:
    """Returns those that hold the first copy of something. Megatron numbers a stage's ranks by TP and EP first."""
    different = max(layout.tp, layout.ep)
    if layout.config.sharding.fsdp:
        different = max(layout.tp * layout.fsdp_shards, layout.ep * layout.expert_shards)
    return [stage * layout.ranks_a_stage + rank for stage in range(layout.pp) for rank in range(different)]


def _collect(stage: Stage, boxes: dict[str, list[Box]]) -> None:
    parameters = dict(stage.hf.named_parameters())
    for name, pieces in stage.pieces().items():
        if name in parameters and stage.is_original(name) and stage.replica_of(name).rank == 0:
            boxes[name] += [piece.box for piece in pieces]


def _wholes(model: Architecture, vocabulary: int, tp: int) -> Iterator[tuple[str, Shape]]:
    """Yields each parameter's shape. An embedding or a head ends with the `vocabulary` that it is cut by."""
    for name, whole in model.skeleton.named_parameters():
        by_token = tp > 1 and whole.shape == (model.sizes.vocabulary, model.sizes.hidden)
        yield name, (min(len(whole), -(-vocabulary // tp) * tp), whole.shape[1]) if by_token else tuple(whole.shape)


def _check_cover(shapes: dict[str, Shape], boxes: dict[str, list[Box]]) -> None:
    """Checks that each tensor is covered once: its boxes lie inside it, do not meet, and add up to its size."""
    for name, shape in shapes.items():
        edges = [[(side.start, side.stop) for side in box] for box in boxes[name]]
        held = sum(math.prod(stop - start for start, stop in box) for box in edges)
        outside = any(stop > size for box in edges for (_, stop), size in zip(box, shape, strict=True))
        if outside or held != math.prod(shape) or any(itertools.starmap(_meet, itertools.combinations(edges, 2))):
            raise UserError(
                f"the ranks' pieces of {name} do not cover it exactly once: {len(edges)} of them hold {held:,} values "
                f"of {shape}. Do not train with this layout."
            )


def _meet(one: list[tuple[int, int]], other: list[tuple[int, int]]) -> bool:
    return all(a < d and c < b for (a, b), (c, d) in zip(one, other, strict=True))


def _pass_a_batch(workload: Workload, layout: Candidate, megatron: Any) -> tuple[list[Shape], dict[str, bool]]:
    """Runs each chunk forward and backward on its stage's last rank, which is the one that has any padding."""
    states, sent, towers = None, [], dict[str, bool]()
    if on_all_stages(layout.config, workload.model):  # The later stages' copies are all alike.
        with fake_stage(workload, layout, megatron, layout.config.world_size - 1, 1, only_towers=True) as copy:
            _run_all_towers(workload, copy)
    for chunk in range(len(layout.stages)):
        with fake_stage(workload, layout, megatron, (chunk % layout.pp + 1) * layout.ranks_a_stage - 1, chunk) as stage:
            if chunk == 0:
                towers = _run_all_towers(workload, stage)
            batch = batch_for(stage, workload.micro_batch, workload.objective.parts)
            try:
                states = _forward_and_backward(stage, batch, states)
            except RuntimeError as error:
                raise UserError(f"pipeline stage {chunk} fails: {error}. Do not train with this layout.") from None
        sent.append(tuple(states.shape))
    return sent[:-1], towers


def _run_all_towers(workload: Workload, stage: Stage) -> dict[str, bool]:
    towers, reference = run_towers(stage, ""), workload.objective.reference
    if reference and reference.start:
        towers |= run_towers(with_reference(stage)[1], f"{reference.role}'s ")
    return towers


def _pass_text(workload: Workload, layout: Candidate) -> dict[str, bool]:
    """Runs a model's own `forward` on one stage with all layers. Returns that its towers have not run."""
    ranks = layout.config.world_size
    with (
        megatron_on_meta(ranks),
        fake_stage(workload, layout, megatron_config(workload, layout), ranks - 1, 0) as stage,
        needing_no_values(workload.name),
    ):
        _forward_and_backward(stage, batch_for(stage, workload.micro_batch), None)
    return {tower: False for tower in workload.model.family.components if tower != "projector"}


def _forward_and_backward(stage: Stage, batch: Batch, received: torch.Tensor | None) -> torch.Tensor:
    prepare_to_run(stage)
    if received is not None:
        received = received.detach().requires_grad_()
    stage.set_input_tensor([received])
    output = stage(batch)
    if stage.post_process:
        output = (output.losses * batch.weights).sum() + output.added
    if output.requires_grad:
        output.backward(torch.empty_like(output))
    if received is not None and received.grad is None:
        raise RuntimeError("it has no gradient to send back")
    return output
