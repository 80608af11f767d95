"""Reads the data as a run with these flags would, and writes one HTML page of what the model will see."""

from collections.abc import Sequence

import torch

from megamm.commands.inspect.flags import InspectFlags, parse_flags
from megamm.commands.inspect.page import render_page
from megamm.commands.inspect.survey import survey_set
from megamm.data.loader.workers import Workers
from megamm.data.streaming.first_rows import first_rows
from megamm.data.streaming.shard_list import StreamedSet
from megamm.errors import UserError
from megamm.flags.review import Review
from megamm.flags.taken import taken_notices
from megamm.objectives.objective import Setup
from megamm.objectives.registry import objective_for
from megamm.training.setup.data import build_data_setup, stream_settings
from megamm.training.setup.datasets import checked_datasets, datasets_from_flags
from megamm.training.setup.mock_data import mock_datasets
from megamm.training.setup.model import processor_for
from megamm.training.setup.outputs import append_text
from megamm.training.setup.recipe import reviewed_start
from megamm.training.setup.starting_point import find_model


def run(argv: Sequence[str]) -> None:
    torch.set_num_threads(1)  # The workers are forked, and OpenMP's threads do not survive that.
    review = Review(parse_flags(argv))
    start = reviewed_start(review, find_model)
    processor = review.required(lambda config: processor_for(config.processor, start.source), flags_stay=True)
    objective = review.required(lambda config: objective_for(Setup(config, start, lambda: processor)))
    config = review.passed()
    own = config.of(InspectFlags)
    for taken in taken_notices(config):
        print(f"notice: {taken}")
    provided = mock_datasets(config, objective) if config.data.mock else datasets_from_flags(config.data)
    datasets = checked_datasets(provided, config)
    for name, dataset in datasets.items():
        if isinstance(dataset, StreamedSet):
            datasets[name] = first_rows(dataset, stream_settings(config, name)[0], name != "train", own.every_row)
            if not own.every_row:
                print(
                    f"{name}: --streaming reads {len(datasets[name]):,} rows first, of {len(dataset.shards):,} shards"
                )
    if own.output.suffix.lower() not in (".html", ".htm"):  # Nor can a slip then overwrite the data.
        raise UserError(f"--output {own.output} is not an HTML file. Give a name that ends in .html.")
    append_text("--output", own.output, "")
    workers = Workers(build_data_setup(config, objective, datasets), config.data.num_workers)
    try:
        surveys = [
            survey_set(name, workers, stream_settings(config, name)[0], own.every_row, objective.sequences)
            for name in datasets
        ]
    finally:
        workers.kill()
    page = render_page(config, surveys, workers.setup.encoder.template, own.every_row)
    own.output.write_text(page, encoding="utf-8", errors="replace")
    for survey in surveys:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in survey.problem_counts.items())
        if survey.segments:
            counts += f", {len(survey.segments):,} split into {sum(map(len, survey.segments.values())):,} samples"
        print(f"{survey.name}: {survey.examined:,} of {len(survey.dataset):,} rows examined; {counts}")
        for notice in survey.notices.values():
            print(f"notice: {notice.cause} (first at {notice.where})".encode(errors="backslashreplace").decode())
    print(f"wrote {own.output}")
