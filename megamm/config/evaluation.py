"""The flags for scoring generated replies."""

from pathlib import Path

from megamm.config.rules import POSITIVE, Condition, excludes, needs
from megamm.config.section import Section, flag

_GENERATES = needs("--eval-generate")


# fmt: off
class GenerationFlags(Section, topic="steps"):
    metrics: tuple[str, ...] = flag("--eval-generate METRIC",
        "exact-match, cer, wer, anls, iou or module:function.", excludes("--streaming"), excludes("--fp8-format"),
        Condition("scores nothing with --eval-iters 0. Remove one", lambda c: c.steps.eval_iters != 0), default=())
    max_new_tokens: int = flag("--eval-max-new-tokens N", "The longest reply. Default: 256.", POSITIVE, _GENERATES,
        default=256)
    rows: int = flag("--eval-generate-rows N", "Replies that a replica writes at once. Default: 32.", POSITIVE,
        _GENERATES, default=32)
    predictions: Path | None = flag("--eval-predictions FILE", "Write the latest replies there.", _GENERATES)
