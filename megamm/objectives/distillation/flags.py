"""The flags of distillation."""

from pathlib import Path
from typing import Any

from megamm.config.rules import CHECKED, FRACTION, POSITIVE, Condition, excludes, needs
from megamm.config.section import Section, flag
from megamm.losses.divergence import DIVERGENCES

_TEACHER = Condition(  # A draft's target is its teacher.
    "needs --teacher-model or --teacher-logits", lambda c: c.of(DistillationFlags).source or c.task == "draft"
)


# fmt: off
class DistillationFlags(Section, topic="distillation", check=CHECKED):
    teacher: str | None = flag("--teacher-model NAME_OR_DIR", "A frozen teacher that runs beside the model.")
    processor_kwargs: dict[str, Any] | None = flag("--teacher-processor-kwargs JSON",
        "Default: the student's settings.", needs("--teacher-model"))
    logits: Path | None = flag("--teacher-logits PATH", "What `megamm label` or EasyDistill stored.",
        excludes("--teacher-model", "cannot be combined with --teacher-model. Use one or the other"),
        excludes("--mock-data"),
        excludes("--streaming", "needs the whole set's index, which --streaming does not make. Use --teacher-model"),
        excludes("--on-long-sample split", "holds whole rows, which --on-long-sample split cuts. Use --teacher-model"))
    ratio: float = flag("--kd-ratio R", "The divergence's share of the loss. Default: 0.5.", FRACTION, _TEACHER,
        default=0.5)
    temperature: float = flag("--kd-temperature T", "Of both distributions. Default: 1.", POSITIVE, _TEACHER,
        default=1.0)
    divergence: str = flag("--kd-loss", "Default: forward-kl.", _TEACHER, choices=DIVERGENCES, default="forward-kl")

    @property
    def source(self) -> str | Path | None:
        return self.teacher or self.logits
