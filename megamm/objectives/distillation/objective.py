"""Mixes the divergence from a teacher into next-token prediction, if the flags give a teacher."""

import dataclasses
import functools

from megamm.losses.memory import one_slice_bytes
from megamm.objectives.causal_lm import check_steady_replies
from megamm.objectives.distillation.batches import AddStoredTopK, MarkLabelled
from megamm.objectives.distillation.flags import DistillationFlags
from megamm.objectives.distillation.on_policy import OnPolicy
from megamm.objectives.distillation.plain import plain_distillation
from megamm.objectives.distillation.scoring import score_student
from megamm.objectives.distillation.stored import open_teacher_logits
from megamm.objectives.objective import Objective, Reference, Setup
from megamm.objectives.reference import other_model

LOSS_FLAGS = ("--teacher-model", "--teacher-logits", "--kd-ratio", "--kd-temperature", "--kd-loss")
DIVERGENCE_BYTES = functools.partial(one_slice_bytes, 4)  # both models' slices, and twice the temporaries of each
_ON_POLICY_FLAGS = ("--kd-on-policy", "--kd-max-new-tokens", "--kd-sample-temperature")
_UNPLANNED = (
    "the plan is for steps on the data's own replies. It leaves out the time and the cache that --kd-on-policy takes "
    "to generate, and that longer replies make a pack grow"
)
_STORE_LOGITS = "store the teacher's logits with `megamm label`, and train with --teacher-logits"
_REMEDIES = (
    "The teacher takes the student's settings unless --teacher-processor-kwargs is given.",
    ", or train on its replies from `megamm label --generate`",
)


def with_distillation(objective: Objective, setup: Setup) -> Objective:
    flags = setup.flags(DistillationFlags)
    if not flags.source:
        return objective
    teacher = Reference(objective.architecture, None)  # `megamm check` stores the logits of a model like the student.
    if flags.logits is None:
        teacher = other_model(setup, "--teacher-model", "teacher", flags.processor_kwargs, _REMEDIES)
    named = f"{flags.source}{teacher.start.dequantization}" if teacher.start else flags.source
    summary = f"{named}; {flags.divergence} at ratio {flags.ratio:g}, temperature {flags.temperature:g}"
    objective = dataclasses.replace(
        objective,
        score=functools.partial(score_student, flags),
        loss_flags=LOSS_FLAGS,
        plain=(*objective.plain, functools.partial(plain_distillation, flags, teacher)),
        loss_bytes=DIVERGENCE_BYTES,
        summary={"teacher": summary},
        shown=("distill_loss",),
        validated=("ce_loss", "distill_loss") if flags.logits is None else (),
    )
    if flags.logits is None:
        return dataclasses.replace(
            _on_policy(objective, setup) if flags.on_policy else objective,
            reference=teacher._replace(aligns_logits=True),
            fewer_weights=() if flags.on_policy else (_STORE_LOGITS,),
        )
    open_logits = functools.partial(
        open_teacher_logits,
        flags.logits,
        temperature=flags.temperature,
        vocabulary=objective.architecture.sizes.vocabulary,
        cache=setup.config.data.cache,
    )
    return dataclasses.replace(objective, parts=(AddStoredTopK(open_logits),))


def _on_policy(objective: Objective, setup: Setup) -> Objective:
    flags, data, source = setup.flags(DistillationFlags), setup.config.data, setup.start.source
    check_steady_replies(source, data.seq_length, "--kd-on-policy", "--kd-max-new-tokens", flags.max_new_tokens)
    summary = (
        f"on-policy in {100 * flags.on_policy:g}% of the steps, with up to {flags.max_new_tokens} tokens drawn "
        f"at temperature {flags.sample_temperature:g}"
    )
    advice = ["lower --kd-generate-rows or --kd-max-new-tokens"]
    if data.packing:
        advice.append("use --no-packing, as the student's replies can make a pack longer than --seq-length")
    return dataclasses.replace(
        objective,
        parts=(MarkLabelled(),),
        rewriter=functools.partial(OnPolicy, setup.config, source),
        step_flags=_ON_POLICY_FLAGS,
        summary={"teacher": f"{objective.summary['teacher']}; {summary}"},
        shown=(*objective.shown, "on_policy"),
        fewer_activations=tuple(advice),
        unplanned=(_UNPLANNED,),
    )
