"""The flags of a run in stages. Each stage resumes the one before it, with some flags changed."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from megamm.config.rules import ANY_MODEL, POSITIVE, excludes, needs
from megamm.config.section import Section, flag

if TYPE_CHECKING:
    from megamm.config import Config

_STAGES = needs("--train-stages")


# fmt: off
class StageFlags(Section, topic="steps", reach=ANY_MODEL):
    changes: dict[str, Any] | None = flag("--train-stages JSON",
        """Step -> flags that change after it, as in {"1000": {"seq-length": 8192}}.""",
        excludes("--step-batch-size-schedule",
            "cannot be combined with --step-batch-size-schedule. Give a stage its own global-batch-size"))
    number: int | None = flag("--train-stage K", "Take only that stage. The first is 1.", POSITIVE, _STAGES)
    own_schedules: bool = flag("--lr-schedule-per-stage", "Each stage warms up and decays. Default: the run does.",
        _STAGES)
    # fmt: on

    @property
    def starts(self) -> list[int]:
        """The steps that come before each stage."""
        return [0, *sorted(map(int, self.changes or ()))]

    @property
    def start(self) -> int:
        """The steps that come before the chosen stage."""
        return self.starts[(self.number or 1) - 1]

    @property
    def end(self) -> int | None:
        """The chosen stage's last step, unless that is the run's."""
        return next((start for start in self.starts if start > self.start), None)

    def begins_after(self, step: int) -> bool:
        """Says whether a run that resumes from that step goes from one stage to the next."""
        return 0 < self.start == step

    def problems(self, config: "Config") -> Iterator[str]:
        if self.changes and config.steps.iters is None:
            yield "--train-stages goes by steps. Give the run's length with --train-iters."
