"""The last stage's work for a draft: all blocks of the pack in one pass, their losses, and how good they are."""

from typing import cast

import torch
import torch.distributed as dist
import torch.nn.functional as F

from megamm.data.batch import Batch
from megamm.losses.distillation import online_distillation
from megamm.losses.divergence import Divergence
from megamm.losses.frozen_head import frozen_cross_entropy
from megamm.models.outputs import Outputs, Scores, weighted
from megamm.models.streams import TOKENS, tap
from megamm.objectives.distillation.flags import DistillationFlags
from megamm.objectives.distillation.scoring import mixed_scores
from megamm.objectives.drafts.attention import PackedContext
from megamm.objectives.drafts.blocks import Blocks, DraftBatch
from megamm.parallel.regions import enter_region

from megatron.core.tensor_parallel.mappings import gather_from_sequence_parallel_region


def tokens_to_embed(mask_token_id: int, batch: Batch) -> torch.Tensor:
    """Returns the mask token, then each of this rank's anchors."""
    return F.pad(cast(DraftBatch, batch).blocks.tokens, (1, 0), value=mask_token_id)


def score_draft(kd: DistillationFlags, outputs: Outputs) -> Scores:
    batch, head, stage = cast(DraftBatch, outputs.batch), outputs.head, outputs.stage
    blocks, groups = batch.blocks, stage.pg_collection
    slots = _run_draft(outputs, blocks).index_select(0, blocks.predicting)
    rows = enter_region(slots, groups.tp, sequence_parallel=False)
    losses, likeliest = frozen_cross_entropy(rows.detach() if kd.ratio else rows, head, blocks.targets)
    scores = Scores(losses, {"ce_loss": weighted(losses, batch.weights)})
    if kd.ratio:
        known = outputs.by_ordinal(outputs.rows()).index_select(0, blocks.ordinals)
        settings = Divergence(stage.architecture.sizes.vocabulary, kd.divergence, kd.temperature)
        terms = online_distillation(rows, head, blocks.targets, known, head, settings)
        scores = mixed_scores(kd, *terms, batch.weights)
    quality = _quality(blocks, likeliest == blocks.targets, stage.hf.draft.spec.block_size, groups.cp)
    return scores._replace(report={**scores.report, **quality})


def reported_names(kd: DistillationFlags, block_size: int) -> tuple[str, ...]:
    losses = ("ce_loss", "distill_loss") if kd.ratio else ("ce_loss",)
    return (*losses, "accuracy", "accepted_length", *(f"accuracy_slot_{slot}" for slot in range(1, block_size)))


def _run_draft(outputs: Outputs, blocks: Blocks) -> torch.Tensor:
    """Returns the slots' outputs. Context-parallel ranks exchange the context once, not each layer's keys."""
    stage, streams, split = outputs.stage, outputs.streams, outputs.batch.split
    draft, groups = stage.hf.draft, stage.pg_collection
    context = draft.context_of(torch.cat([streams[tap(layer)][0] for layer in draft.spec.taps], 1))
    context = enter_region(context, groups.tp, stage.layout.sequence_parallel)
    context = gather_from_sequence_parallel_region(context, group=groups.cp).index_select(0, split.order)
    attend = PackedContext(draft.spec, blocks, split.lengths)
    return draft(context, blocks.context_positions, streams[TOKENS], blocks.positions, attend)


def _quality(blocks: Blocks, right: torch.Tensor, size: int, cp_group: dist.ProcessGroup) -> dict[str, torch.Tensor]:
    grid = right.new_zeros(2, len(blocks.own) * size, dtype=torch.float32)
    grid[0].index_copy_(0, blocks.predicting, right.float())
    grid[1].index_fill_(0, blocks.predicting, 1)
    grid = grid.view(2, -1, size)[..., 1:]  # [right or scored, n, B - 1]
    by_slot = grid.sum(1)
    accepted = torch.zeros_like(blocks.reach).index_copy_(0, blocks.own, grid[0].cumprod(1).sum(1).long())
    if cp_group.size() > 1:
        dist.all_reduce(accepted, group=cp_group)
    # A round also yields the target's own next token, unless the reply has ended.
    yielded = torch.minimum(accepted + 1, blocks.reach)
    rounds = _visited(blocks.places, yielded.clamp(min=1)) * (blocks.reach > 0)
    return {
        "accuracy": by_slot.sum(1),
        "accepted_length": weighted(yielded[blocks.own], rounds[blocks.own]),
        **{f"accuracy_slot_{slot}": part for slot, part in enumerate(by_slot.T, 1)},
    }


def _visited(places: torch.Tensor, strides: torch.Tensor) -> torch.Tensor:
    """Marks the blocks that decoding would use. From each, it goes to the first anchor past what that yields.

    A plain mean over blocks would be too low, as decoding starts a round where the last one failed. The jumps double,
    so that the device need not wait for the host.
    """
    jump = F.pad(torch.searchsorted(places, places + strides), (0, 1), value=len(places))
    visited = F.pad(places.new_ones(1, dtype=torch.float32), (0, len(places)))
    for _ in range(len(places).bit_length()):
        visited, jump = visited.index_add(0, jump, visited).clamp(max=1), jump[jump]
    return visited[:-1]
