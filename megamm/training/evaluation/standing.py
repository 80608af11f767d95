"""A manifest's `best`: the best step so far and the validations since, and whether they hold for a run that resumes."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from megamm.checkpoint.megatron_checkpoint import Checkpoint
from megamm.checkpoint.series import Series
from megamm.errors import UserError
from megamm.training.evaluation.criterion import Criterion
from megamm.training.setup.changes import differences

_VERSION = 1


@dataclass
class Standing:
    step: int | None = None  # the best
    value: float | None = None
    valid_loss: float | None = None  # at that step
    validated: int = 0  # the latest step that has been
    waited: int = 0  # validations since the best
    elsewhere: str | None = None  # the best's checkpoint, if the run has since moved to another --save
    former: list[int] = dataclasses.field(default_factory=list)  # the best steps by other figures, which stay too

    def with_best(self, step: int, value: float, valid_loss: float | None, validated: int) -> "Standing":
        return Standing(step, value, valid_loss, validated, former=self.former)

    def as_field(self, criterion: Criterion) -> dict[str, Any]:
        return {"best": {"version": _VERSION, "basis": criterion.basis, "standing": dataclasses.asdict(self)}}


def resumed_standing(resumed: Checkpoint, series: Series | None, criterion: Criterion) -> tuple[Standing, str | None]:
    """Returns the standing, and a notice if it starts anew. `series` is that of `--save`."""
    saved, fresh = resumed.manifest.get("best"), Standing(validated=resumed.iteration)
    marked = series.best_step() if series else None
    if marked and marked.iteration > resumed.iteration:  # of steps that this run will take anew
        marked = None
    if saved:
        if saved["version"] > _VERSION:
            raise UserError(f"{resumed.folder} has its best step in a later release's format. Upgrade megamm.")
        standing, changes = Standing(**saved["standing"]), differences(saved["basis"], criterion.basis)
        # A run's last validation comes after its last checkpoint.
        if marked and marked.metric == criterion.metric and marked.iteration > standing.validated:
            standing = standing.with_best(marked.iteration, marked.value, marked.valid_loss, resumed.iteration)
    elif marked:  # Release 0.1.0 wrote only the file.
        standing = fresh.with_best(marked.iteration, marked.value, marked.valid_loss, resumed.iteration)
        changes = differences(marked.metric, criterion.metric, "--best-metric")
    else:
        return fresh, None
    if not changes:
        return standing, None
    if metric := [change for change in changes if change.startswith("--best-metric was")]:
        changes = metric  # The others only follow from it.
    named = marked.iteration if marked else None
    fresh.former = sorted({*standing.former, *filter(None, (standing.step, named))})
    notice = f"the search for the best step starts anew, as the figures do not compare: {'; '.join(changes)}."
    return fresh, f"{notice} The best until now, step {standing.step}, is not pruned." if standing.step else notice
