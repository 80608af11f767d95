"""The objective that a run's flags come to."""

import dataclasses

from megamm.errors import UserError
from megamm.objectives.causal_lm import causal_lm
from megamm.objectives.classification.objective import classification
from megamm.objectives.distillation.flags import DistillationFlags
from megamm.objectives.distillation.objective import with_distillation
from megamm.objectives.drafts.objective import draft
from megamm.objectives.lora import with_lora
from megamm.objectives.mtp.objective import with_mtp
from megamm.objectives.objective import Objective, Setup
from megamm.objectives.own_forward import through_own_forward
from megamm.objectives.plain.run import without_loss
from megamm.objectives.preference.objective import preference
from megamm.objectives.reference import with_starting_model
from megamm.objectives.routers import check_bias_update
from megamm.objectives.tasks import Build, tasks

_OWN_TASKS: dict[str, Build] = {
    "causal-lm": with_distillation,
    "classification": classification,
    "preference": preference,
    "draft": draft,
}


def objective_for(setup: Setup) -> Objective:
    task = setup.config.task
    if task != "causal-lm" and setup.flags(DistillationFlags).source:
        raise UserError(f"a teacher does not apply to --task {task}. Remove --teacher-model or --teacher-logits.")
    start = through_own_forward(causal_lm(setup), setup)
    build = tasks()[task].build or _OWN_TASKS[task]
    objective = build(start, setup)
    if objective is not start and objective.plain == start.plain:  # Its loss is no longer the one that it started from.
        objective = dataclasses.replace(objective, plain=(*objective.plain, without_loss))
    objective = with_lora(with_mtp(objective, setup), setup)
    check_bias_update(setup.config, objective.architecture)
    return with_starting_model(objective, setup)
