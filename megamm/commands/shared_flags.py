"""What the command lines that generate share. Their flags for rows and the processor mean what they do in training."""

import argparse
from collections.abc import Sequence

from megamm.config.data import RowFlags
from megamm.config.rules import Condition
from megamm.data.sources.dataset import Dataset
from megamm.data.sources.paths import open_dataset
from megamm.errors import UserError
from megamm.flags.parsing import refuse
from megamm.training.setup.datasets import read_options

SHARED_HELP = {  # where training's does not fit
    "--processor-kwargs": "Processor settings.",
    "--chat-template": "In place of the processor's.",
    "--trust-remote-code": "Run code from the model's folder.",
    "--data-cache-path": "For indexes and downloads.",
}
SKIPS = Condition(
    "needs a policy of skip", lambda c: "skip" in (c.value_of("--on-bad-sample"), c.value_of("--on-long-sample"))
)


def new_parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"megamm {command}", allow_abbrev=False)
    vars(parser)["error"] = refuse
    return parser


def open_data(paths: Sequence[str], rows: RowFlags) -> Dataset:
    dataset = open_dataset("--data-path", paths, read_options(rows, workers=0))
    if not len(dataset):
        raise UserError("--data-path has no rows. Check the path.")
    return dataset
