"""Turns the data flags into the typed values that the data layer takes."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers

from megamm import __version__
from megamm.config import Config
from megamm.data.batch import Work
from megamm.data.cache import cache_folder, name_for
from megamm.data.findings import Finding
from megamm.data.loader.skipped_rows import Policy
from megamm.data.loader.staging import Stager
from megamm.data.setup import DataSetup
from megamm.data.sources.dataset import Dataset
from megamm.data.stream.mixture import StepShape
from megamm.data.stream.packs import StreamOptions
from megamm.data.towers.feature_cache import FeatureCache
from megamm.errors import UserError
from megamm.families.remembering import describe_processor
from megamm.objectives.objective import Objective
from megamm.training.setup.model import compute_dtype
from megamm.training.setup.outputs import append_text
from megamm.training.setup.towers import tower_options, video_sharing

_LIST_VERSION = 1


def build_data_setup(config: Config, objective: Objective, datasets: Mapping[str, Dataset]) -> DataSetup:
    """Returns the setup of the model's own rows, with no file of the objective's open."""
    towers, family = tower_options(config, objective), objective.architecture.family
    if config.data.reduced_decoding and (family.inferred or "image" not in family.modalities):
        raise UserError("--reduced-decoding needs a model whose images megamm has a description of. Leave it out.")
    return DataSetup(
        datasets,
        objective.encoder(),
        config.data.seq_length,
        config.loss.normalization,
        compute_dtype(config.bf16),
        truncate=config.data.on_long_sample == "truncate",
        cost=objective.flops(objective.architecture, config.optimizer.freeze),
        towers=towers,
        parts=objective.parts,
        splits=config.data.on_long_sample == "split",
        videos=video_sharing(config, towers),
        reduced_decoding=config.data.reduced_decoding,
    )


def open_data_setup(config: Config, objective: Objective, datasets: Mapping[str, Dataset]) -> DataSetup:
    """Returns the setup that training needs, which also serves the objective's files and its reference model."""
    setup, reference = build_data_setup(config, objective, datasets), objective.reference
    return dataclasses.replace(
        setup,
        parts=tuple(part.opened(sets_to_read(config, datasets), setup.encoder) for part in setup.parts),
        reference=reference.encoder(setup.encoder) if reference and reference.encoder else None,
    )


def sets_to_read(config: Config, datasets: Mapping[str, Dataset]) -> dict[str, Dataset]:
    return {name: dataset for name, dataset in datasets.items() if name != "train" or not config.data.skip_train}


def feature_cache(config: Config, stager: Stager) -> FeatureCache | None:
    if not config.towers.cache_gib:
        return None
    return FeatureCache(cache_folder(config.data.cache), int(config.towers.cache_gib * 2**30), stager.submit)


def stream_settings(config: Config, name: str) -> tuple[StreamOptions, StepShape]:
    data, steps, training = config.data, config.steps, name == "train"
    truncate, whole_epochs = data.on_long_sample == "truncate", not training or steps.epochs is not None
    options = StreamOptions(data.seq_length, config.seed, data.shuffle and training, data.packing, truncate)
    return options, StepShape(config.global_batch_size, steps.micro_batch_size, whole_epochs, by_source=not training)


def skipped_file(config: Config) -> Path | None:
    if not config.data.skips_rows:
        return None
    beside = config.watching.metrics_file or Path("metrics")
    return config.data.skipped_file or beside.with_name("skipped-samples.jsonl")


def skip_policy(config: Config, rank: int, say: Callable[[str], None]) -> Policy:
    def list_rows(dataset: str, findings: Sequence[Finding]) -> None:
        if rank == 0 and (path := skipped_file(config)):
            lines = [
                {
                    "version": _LIST_VERSION,
                    "set": dataset,
                    "row": finding.where,
                    "action": "truncated" if finding.kind == "truncated" else "skipped",
                    "cause": finding.cause,
                }
                for finding in findings
            ]
            append_text("--skipped-file", path, "".join(json.dumps(line) + "\n" for line in lines))

    list_rows("", [])  # fails now if it cannot be written
    skips_bad, skips_long = config.data.on_bad_sample == "skip", config.data.on_long_sample != "error"
    return Policy(skips_bad, skips_long, config.data.max_skipped_fraction, say, list_rows)


def stored_lengths(config: Config, setup: DataSetup, name: str) -> Path | None:
    """Returns the file of lengths, named for all that a row's length and cost depend on but the media files."""
    dataset, processor = setup.datasets[name], setup.encoder.processor
    if config.data.streaming or not all(digests := [source["digest"] for source in dataset.describe()]):
        return None
    facts: list[Any] = [
        [__version__, transformers.__version__, setup.seq_length, setup.truncate, setup.splits, config.task],
        digests,
        sorted({str(file.locator) for source in dataset.sources for file in source.files}),
        [file.columns.describe() for source in dataset.sources for file in source.files],
        describe_processor(processor),
        setup.replica_cost(Work(*range(1, len(Work()) + 1))),
        setup.encoder.describe(),
    ]
    return cache_folder(config.data.cache) / "lengths" / name_for(*facts)
