"""A student's scores against its teacher: a frozen one that runs beside it in the same layout, or stored logits."""

import torch

from megamm.losses.distillation import online_distillation
from megamm.losses.divergence import Divergence
from megamm.losses.offline_distillation import offline_distillation
from megamm.models.outputs import Outputs, Scores, weighted
from megamm.objectives.distillation.batches import Labelled, StoredTopK
from megamm.objectives.distillation.flags import DistillationFlags


def score_student(flags: DistillationFlags, outputs: Outputs) -> Scores:
    batch, teacher, stored = outputs.batch, outputs.reference, outputs.batch.part(StoredTopK)
    if teacher is not None:
        with torch.no_grad():
            known = teacher.by_ordinal(teacher.rows()).index_select(0, batch.ordinals)
        shared = min(one.stage.architecture.sizes.vocabulary for one in (outputs, teacher))
        settings = Divergence(shared, flags.divergence, flags.temperature)
        terms = online_distillation(outputs.rows(), outputs.head, batch.targets, known, teacher.head, settings)
    elif stored is not None:
        settings = Divergence(stored.shared, flags.divergence, flags.temperature)
        terms = offline_distillation(outputs.rows(), outputs.head, batch.targets, stored.top, settings)
    else:  # Stored logits are for the training set.
        return Scores(outputs.token_losses())
    scores = mixed_scores(flags, *terms, batch.weights)
    if (labelled := batch.part(Labelled)) is None:
        return scores
    cross_entropy, divergence = terms  # A token that the student drew is no label, so only the teacher judges it.
    losses = torch.where(labelled.tokens, scores.losses, flags.temperature**2 * divergence)
    return Scores(losses, {**scores.report, "ce_loss": weighted(cross_entropy, batch.weights * labelled.tokens)})


def mixed_scores(
    flags: DistillationFlags, cross_entropy: torch.Tensor, divergence: torch.Tensor, weights: torch.Tensor
) -> Scores:
    losses = (1 - flags.ratio) * cross_entropy + flags.ratio * flags.temperature**2 * divergence
    return Scores(losses, {"ce_loss": weighted(cross_entropy, weights), "distill_loss": weighted(divergence, weights)})
