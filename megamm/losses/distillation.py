"""Cross-entropy and the divergence from a teacher that runs beside the student, without either's full logits."""

from typing import Any

import torch
import torch.distributed as dist

from megamm.losses.divergence import DIVERGENCES, kl_to_mixture, log_over_mixture
from megamm.losses.head_slices import (
    NOTHING,
    RunningCrossEntropy,
    head_gradients,
    log_sum,
    logits_of,
    of_all_ranks,
    rows_below,
    slices,
)


def online_distillation(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    teacher_hidden: torch.Tensor,
    teacher_weight: torch.Tensor,
    *,
    shared: int,
    kind: str = "forward-kl",
    temperature: float = 1.0,
    rows: range | None = None,
    group: dist.ProcessGroup | None = None,
    weight_grad: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Per-token fp32 cross-entropy [n] and divergence [n], the latter without the factor T².

    The divergence is over the first `shared` ids, renormalised. `teacher_weight` starts at the same id as `weight`.
    `rows`, `group` and `weight_grad` are those of `linear_cross_entropy`.
    """
    rows = range(len(weight)) if rows is None else rows
    held = rows_below(shared, rows)
    assert kind in DIVERGENCES and len(teacher_weight) >= held
    teacher = teacher_hidden.detach(), teacher_weight.detach()
    settings = len(rows), held, kind, temperature, group, weight_grad
    return _OnlineDistillation.apply(hidden, weight, targets - rows.start, *teacher, settings)


def _sums(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """[3, n]: each side's log-sum, and the mean of `first - second` under the softmax of `first`."""
    tops = first.amax(1, keepdim=True), second.amax(1, keepdim=True)
    first, second = first - tops[0], second - tops[1]  # An offset between the two would cost digits.
    mass = first.exp()
    total, (top, other_top) = mass.sum(1).double(), (top[:, 0].double() for top in tops)
    gap = mass.mul_(first - second).sum(1) / total + (top - other_top)
    return torch.stack([top + total.log(), other_top + log_sum(second), gap])


def _merged(sums: torch.Tensor) -> torch.Tensor:
    """[parts, 3, n] -> [3, n]"""
    first, second, gaps = sums.unbind(1)
    return torch.stack([first.logsumexp(0), second.logsumexp(0), (first.softmax(0) * gaps).sum(0)])


def _log_probabilities(ctx: Any, logits: torch.Tensor, teacher_logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(x / ctx.temperature - total for x, total in zip((logits, teacher_logits), ctx.log_sums, strict=True))


class _OnlineDistillation(torch.autograd.Function):
    """Saves a few numbers a token and recomputes both models' logits in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        teacher_hidden: torch.Tensor,
        teacher_weight: torch.Tensor,
        settings: tuple,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.rows, ctx.shared, ctx.kind, ctx.temperature, group, ctx.sink = settings
        ctx.save_for_backward(hidden, weight, teacher_hidden, teacher_weight)
        ctx.cross_entropy = RunningCrossEntropy(targets)
        order = -1 if ctx.kind == "forward-kl" else 1  # KL(first || second)
        sums = hidden.new_zeros(3, len(hidden), dtype=torch.float64)
        sums[:2] = NOTHING
        for part in slices(hidden, ctx.rows, ctx.shared):
            logits = logits_of(hidden, weight, part)
            ctx.cross_entropy.add(logits, part)
            if part.start < ctx.shared:
                pair = logits.div_(ctx.temperature), logits_of(teacher_hidden, teacher_weight, part) / ctx.temperature
                sums = _merged(torch.stack([sums, _sums(*pair[::order])]))
        first, second, gap = _merged(of_all_ranks(sums, group))
        ctx.log_sums = [total.float()[:, None] for total in (first, second)[::order]]  # student, teacher
        divergence = student_term = gap - (first - second)

        if ctx.kind == "jsd":  # The mixture needs both sums first, and so a second pass.
            terms = torch.zeros_like(sums[:2])
            for part in slices(hidden, ctx.shared, ctx.shared):
                pair = logits_of(hidden, weight, part), logits_of(teacher_hidden, teacher_weight, part)
                student, teacher = _log_probabilities(ctx, *pair)
                terms += torch.stack([kl_to_mixture(student, teacher), kl_to_mixture(teacher, student)])
            terms = of_all_ranks(terms, group).sum(0)
            divergence, student_term = terms.mean(0), terms[0]
        ctx.student_term = student_term.float()[:, None]
        return ctx.cross_entropy.finish(group), divergence.float()

    @staticmethod
    def backward(ctx: Any, grad_ce: torch.Tensor, grad_divergence: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, teacher_hidden, teacher_weight = ctx.saved_tensors
        scale = grad_divergence[:, None] / ctx.temperature

        def of_logits(part: slice) -> torch.Tensor:
            logits = logits_of(hidden, weight, part)
            grad = ctx.cross_entropy.gradient(logits, part, grad_ce)
            if part.start >= ctx.shared:
                return grad
            student, teacher = _log_probabilities(ctx, logits, logits_of(teacher_hidden, teacher_weight, part))
            if ctx.kind == "forward-kl":
                slope = student.exp_() - teacher.exp_()
            elif ctx.kind == "reverse-kl":
                slope = student.exp() * (student - teacher - ctx.student_term)
            else:
                slope = student.exp() * (log_over_mixture(student, teacher) - ctx.student_term) / 2
            return grad.addcmul_(slope, scale)

        parts = slices(hidden, ctx.rows, ctx.shared)
        return *head_gradients(ctx, hidden, weight, parts, of_logits), None, None, None, None
