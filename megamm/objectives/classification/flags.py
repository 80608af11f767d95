"""The flags of `--task classification`."""

from collections.abc import Iterator

from megamm.config import Config
from megamm.config.rules import CHECKED
from megamm.config.section import Changes, Section, flag

_FOR_TOKENS = ("--loss-normalization", "--mtp-num-layers", "--teacher-model", "--teacher-logits", "--train-on-prompt")


class ClassificationFlags(Section, topic="objective", check=CHECKED):
    CHANGES = Changes(refuses={(*_FOR_TOKENS, "--mock-data"): "does not apply to --task classification"})

    count: int | None = flag("--num-labels N", "Classes, which rows number from 0 in their `label`.")
    names: tuple[str, ...] | None = flag(
        "--label-names NAME", "The classes in order, for rows whose `label` is a name."
    )

    def problems(self, config: Config) -> Iterator[str]:
        if config.data.on_long_sample == "split":
            yield "--on-long-sample split does not apply to --task classification: a label is the whole row's."
        names, count = self.names or (), self.count
        if (count is not None and count < 2) or len(names) == 1:
            yield "--num-labels and --label-names need two classes or more. Regression is not supported."
        if len(set(names)) < len(names):
            yield "--label-names repeats a name. Give each class once."
        if names and count not in (None, len(names)):
            yield f"--num-labels is {count}, but --label-names has {len(names)}. Remove one of the flags."
