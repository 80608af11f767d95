"""The flags of `--task preference`."""

from collections.abc import Iterator
from typing import Literal

from megamm.config import Config
from megamm.config.rules import CHECKED, NOT_NEGATIVE, POSITIVE, excludes, needs
from megamm.config.section import Changes, Section, flag

_REASONS: dict[tuple[str, ...], str] = {
    ("--teacher-", "--kd-"): "it has no teacher, and --reference-model names the model to stay close to",
    ("--mock-data",): "mock rows are no pairs",
    ("--mtp-",): "further tokens would be learnt from the rejected reply too",
    ("--loss-normalization",): "each pair counts equally",
    ("--train-on-prompt",): "only the replies are compared",
    ("--lora-dropout",): "dropout is off, or the model would differ from its reference by chance",
    ("--log-validation-ppl",): "its loss is no cross-entropy",
}


# fmt: off
class PreferenceFlags(Section, topic="preference tuning", check=CHECKED):
    CHANGES = Changes(refuses={
        starts: f"does not apply to --task preference: {why}. Remove the flag" for starts, why in _REASONS.items()})

    loss: Literal["dpo", "ipo", "simpo", "mpo"] = flag("--preference-loss", "Of a pair of replies.", default="dpo")
    beta: float = flag("--preference-beta X", "Scales a reply's log-probability into its reward. Default: 0.1.",
        POSITIVE, default=0.1)
    gamma: float = flag("--simpo-gamma X", "The margin of rewards that SimPO aims for. Default: 0.5.", NOT_NEGATIVE,
        needs("--preference-loss simpo"), default=0.5)
    reference: str | None = flag("--reference-model NAME_OR_DIR",
        "To stay close to. Default: the starting weights, without any adapter.",
        excludes("--preference-loss simpo", "does not apply to --preference-loss simpo, which has none. Remove one"))

    @property
    def has_reference(self) -> bool:
        return self.loss != "simpo"

    def problems(self, config: Config) -> Iterator[str]:
        if config.data.on_long_sample in ("truncate", "split"):
            yield (f"--on-long-sample {config.data.on_long_sample} does not apply to --task preference: a cut reply is "
                "not the one that was judged. Use --on-long-sample skip, or raise --seq-length.")
