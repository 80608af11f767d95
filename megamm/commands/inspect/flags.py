"""The flags of `megamm inspect`: those of training, and the page's."""

from collections.abc import Sequence
from pathlib import Path

from megamm.config import Config
from megamm.config.rules import ANY_MODEL
from megamm.config.section import Changes, Section, flag
from megamm.errors import UserError
from megamm.flags.parser import read_flags
from megamm.flags.review import Review

_DESCRIPTION = "Reads the data as a run with these flags would, and writes one HTML page of what the model will see."


class InspectFlags(Section, reach=ANY_MODEL):
    CHANGES = Changes(
        defaults={"--lr": 1.0},
        usage="megamm inspect --hf-model M --train-data-path F --seq-length N --output FILE [--all] [flags]",
        description=_DESCRIPTION,
    )

    output: Path = flag("--output FILE", "The page.", default=Path("report.html"))
    every_row: bool = flag("--all", "Examine every row, and decode all its media.")


def parse_flags(argv: Sequence[str]) -> Config:
    """The result holds the flags' refusals, to which the command adds those of the model."""
    config = read_flags(argv, command=InspectFlags)
    if not (config.steps.epochs or config.steps.iters or config.steps.samples):
        config = config.with_values(train_iters=1)
    review = Review.of_flags(config)
    review.required(_name_of_model, flags_stay=True)
    return review.config


def _name_of_model(config: Config) -> str:
    if config.model.name is None:
        raise UserError("--hf-model is required: its processor makes the tokens.")
    return config.model.name
