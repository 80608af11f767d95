"""The flags of distillation."""

from pathlib import Path
from typing import Any

from megamm.config.rules import (
    CHECKED,
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    UNCHECKED,
    Condition,
    NoEffect,
    excludes,
    needs,
)
from megamm.config.section import Section, flag

DIVERGENCES = ("forward-kl", "reverse-kl", "jsd")

_TEACHER = Condition(  # A draft's target is its teacher.
    "needs --teacher-model or --teacher-logits", lambda c: c.of(DistillationFlags).source or c.task == "draft"
)
_ON_POLICY = (  # A sweep over the share, or a stage of a run, may set it to 0.
    Condition("needs --kd-on-policy. Add that, or remove this flag", lambda c: "--kd-on-policy" in c.given),
    NoEffect("with --kd-on-policy 0", lambda c: c.of(DistillationFlags).on_policy),
    UNCHECKED,
)


def _unless_0(rule: Condition) -> Condition:
    return Condition(rule.refusal, lambda c: not c.of(DistillationFlags).on_policy or rule.holds(c))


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
    on_policy: float = flag("--kd-on-policy P", "The share of steps whose replies the student writes. Default: 0.",
        FRACTION, UNCHECKED, *map(_unless_0, (
            needs("--teacher-model", "needs --teacher-model, as only a teacher that runs can score new replies"),
            excludes("--train-on-prompt"), excludes("--fixed-shapes"), excludes("--fp8-format"))),
        default=0.0)
    max_new_tokens: int = flag("--kd-max-new-tokens N", "The longest of those. Default: 128.", POSITIVE, *_ON_POLICY,
        default=128)
    sample_temperature: float = flag("--kd-sample-temperature T", "0 is greedy. Default: 1.", NOT_NEGATIVE,
        *_ON_POLICY, default=1.0)
    rows: int = flag("--kd-generate-rows N", "Replies at once. Default: 32.", POSITIVE, *_ON_POLICY, default=32)

    @property
    def source(self) -> str | Path | None:
        return self.teacher or self.logits
