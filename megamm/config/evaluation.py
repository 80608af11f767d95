"""The flags for scoring generated replies, and for choosing the best step."""

from pathlib import Path
from typing import Literal

from megamm.config.rules import ANY_MODEL, POSITIVE, Condition, excludes, must_be, needs
from megamm.config.section import Section, flag

BEST_FLAGS = ("--best-metric", "--early-stopping-patience", "--keep-best-checkpoint")  # Each has a run seek its best.
_GENERATES = needs("--eval-generate")


# fmt: off
class GenerationFlags(Section, topic="steps"):
    metrics: tuple[str, ...] = flag("--eval-generate METRIC",
        "exact-match, cer, wer, anls, iou or module:function.", excludes("--fp8-format"),
        Condition("scores nothing with --eval-iters 0. Remove one", lambda c: c.steps.eval_iters != 0), default=())
    max_new_tokens: int = flag("--eval-max-new-tokens N", "The longest reply. Default: 256.", POSITIVE, _GENERATES,
        default=256)
    rows: int = flag("--eval-generate-rows N", "Replies that a replica writes at once. Default: 32.", POSITIVE,
        _GENERATES, default=32)
    predictions: Path | None = flag("--eval-predictions FILE", "Write the latest replies there.", _GENERATES)


class BestFlags(Section, topic="steps", reach=ANY_MODEL):
    metric: str | None = flag("--best-metric NAME",
        "Keep, test and export the step where it is best. Default: valid_loss.",
        must_be("a figure's name, such as valid_loss", lambda name: isinstance(name, str) and bool(name)))
    mode: Literal["min", "max"] | None = flag("--best-metric-mode",
        "Default: min for a loss or an error rate, and else max.", needs("--best-metric"))
    patience: int | None = flag("--early-stopping-patience N", "Stop after N validations without a better one.",
        POSITIVE, needs("--eval-interval"))

    @property
    def ends_with_best(self) -> bool:
        """Whether the test and the export take the best step's weights, and not the last's."""
        return bool(self.metric or self.patience)
