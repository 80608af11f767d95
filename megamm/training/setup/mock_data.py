"""The sets of --mock-data. They replace any provider's, since only the model's encoder can size their rows."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from megamm.config import Config
from megamm.data.encoding.whole_sample import media_readers
from megamm.data.sources.containers.split_names import SPLITS
from megamm.data.sources.dataset import Dataset, dataset_of_rows
from megamm.data.sources.formats.rows import parse_row
from megamm.data.sources.mock import MockRows, fitted_shape
from megamm.objectives.objective import Objective
from megamm.training.setup.datasets import read_options, split_shares

_TRAIN_ROWS = 1_000_000
_ROWS_TO_SPLIT = 10_000  # A held-out set is measured whole before the first step, so it has its share of only these.
_DEFAULT_SPLIT = "99,1"


def mock_datasets(config: Config, objective: Objective) -> list[Dataset | None]:
    """Returns the training, the validation and the test set."""
    encoder, locator = objective.encoder(), read_options(config.data, workers=0).locator(Path())
    processor, family = encoder.processor, encoder.family
    kinds = media_readers(processor) if family.own_forward and family.takes_media else family.modalities

    def length_of(row: dict[str, Any]) -> int:
        return len(encoder.encode(parse_row(row, locator)))

    is_chat = bool(processor.chat_template)
    shape = fitted_shape(processor.tokenizer, length_of, config.data.seq_length, config.seed, is_chat, "image" in kinds)
    shares = split_shares(config.data.split or _DEFAULT_SPLIT, config.data.skip_train)
    held_out = [max(1, round(_ROWS_TO_SPLIT * share / sum(shares))) if share else 0 for share in shares[1:]]
    return [
        dataset_of_rows(MockRows(shape, f"{config.seed} {name}", rows), f"mock {name} data: {shape}", locator) or None
        for name, rows in zip(SPLITS, [_TRAIN_ROWS, *held_out], strict=False)
    ]


def provider_for(
    provider: Callable[[Any], Sequence[Any]], config: Config, objective: Objective
) -> Callable[[Any], Sequence[Any]]:
    return (lambda args: mock_datasets(config, objective)) if config.data.mock else provider
