"""What makes one validation better than another: the figure that `--best-metric` names, and its direction."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from megamm.config import Config
from megamm.data.sources.dataset import Dataset
from megamm.errors import UserError
from megamm.objectives.objective import Objective
from megamm.replies.metrics import BUILT_IN, UNENDED, reported_name
from megamm.training.setup.datasets import columns_from

_PREFIX = "valid_"
_LOWER_IS_BETTER = {"cer", "wer", UNENDED, "expert_load_max", "reward_rejected"}  # and every loss
_OF_ROUTERS = ("expert_load_max", "expert_load_min")


@dataclass(frozen=True)
class Criterion:
    metric: str  # its field in a validation's line
    is_maximised: bool
    basis: dict[str, Any]  # all that must stay the same for two values to compare
    is_guessed: bool  # The figure is a user's own, and no flag gives its direction.
    is_unchecked: bool  # Only a validation can show whether the script's `loss_func` reports it.

    def improves(self, value: float | None, best: float | None) -> bool:
        """A tie does not, and nor does a validation that has no value."""
        if value is None or best is None:
            return value is not None
        return value > best if self.is_maximised else value < best

    def __str__(self) -> str:
        return f"the {'highest' if self.is_maximised else 'lowest'} {self.metric}"


def read_criterion(config: Config, objective: Objective, valid: Dataset, has_own_loss: bool) -> Criterion:
    """A script's own `loss_func` may report anything, so with one the name is checked at the first validation."""
    given, generated = config.best.metric or "loss", [reported_name(name) for name in config.generation.metrics]
    known = _figures(objective, generated, [source.name for source in valid.sources])
    figure, slash, source = given.partition("/")
    name = reported_name(figure).removeprefix(_PREFIX) + slash + source
    if name not in known:
        if not has_own_loss:
            raise never_reported(given, [_PREFIX + one for one in known])
        name = given.removeprefix(_PREFIX)
    figure, _, source = name.partition("/")
    is_lower = figure in _LOWER_IS_BETTER or "loss" in figure.split("_")
    is_maximised = config.best.mode == "max" if config.best.mode else not is_lower
    is_own = name not in known or (figure in generated and figure not in map(reported_name, BUILT_IN))

    basis: dict[str, Any] = {"--best-metric": _PREFIX + name, "--best-metric-mode": "max" if is_maximised else "min"}
    basis |= _rows(config, valid, source if name in known else "")
    if figure in generated or figure == UNENDED:
        basis |= {"--eval-max-new-tokens": config.generation.max_new_tokens}
    else:
        flags = "--loss-normalization", "--train-on-prompt", *objective.loss_flags
        basis |= {flag: str(config.value_of(flag)) for flag in flags}
        basis |= {f"the weight of {term}": weight for term, weight in objective.coefficients.items()}
    is_guessed = is_own and not config.best.mode
    return Criterion(_PREFIX + name, is_maximised, json.loads(json.dumps(basis)), is_guessed, name not in known)


def never_reported(name: str, reported: Collection[str]) -> UserError:
    return UserError(
        f"--best-metric {name} is not among the figures of this run's validation: {', '.join(reported)}. Choose one "
        "of them, or add a metric with --eval-generate."
    )


def _figures(objective: Objective, generated: list[str], sources: list[str]) -> list[str]:
    of_loss = ["loss", *(objective.shown if objective.validated is None else objective.validated)]
    if objective.coefficients:
        of_loss += [objective.loss_name, *objective.coefficients]
    if "aux_loss" in objective.coefficients:
        of_loss += _OF_ROUTERS
    by_source = [f"{name}/{source}" for name in ("loss", *generated) for source in sources if len(sources) > 1]
    return list(dict.fromkeys([*of_loss, *generated, *([UNENDED] if generated else []), *by_source]))


def _rows(config: Config, valid: Dataset, source: str) -> dict[str, Any]:
    """Describes the rows that the figure is taken from. Moving or renaming their files changes nothing."""
    described = zip(valid.sources, valid.describe(), strict=True)
    parts = [part | {"name": None} for one, part in described if source in ("", one.name)]
    rows: dict[str, Any] = {"validation": {f"source {number}": part for number, part in enumerate(parts, 1)}}
    if steps := config.steps.eval_iters:
        rows["validation"]["packs"] = steps * config.global_batch_size
    if steps or config.data.on_long_sample != "error":  # The length then decides which rows count.
        rows["--seq-length"] = config.data.seq_length
    return rows | columns_from(config.data).describe()
