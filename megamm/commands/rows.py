"""The rows of a command that takes --data-path."""

from collections.abc import Sequence

from megamm.config.data import RowFlags
from megamm.data.sources.dataset import Dataset
from megamm.data.sources.paths import open_dataset
from megamm.errors import UserError
from megamm.training.setup.datasets import read_options


def open_data(paths: Sequence[str], rows: RowFlags) -> Dataset:
    dataset = open_dataset("--data-path", paths, read_options(rows, workers=0))
    if not len(dataset):
        raise UserError("--data-path has no rows. Check the path.")
    return dataset
