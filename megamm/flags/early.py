"""Answers --help, and refuses what the flags alone show to be wrong, before the slow import of torch and Megatron.

A command line that passes is read again by Megatron's own parser, which has the last word.
"""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from megamm import compat
from megamm.config import Config
from megamm.config.refusals import raise_any
from megamm.data.sources.local_paths import expand_home
from megamm.errors import UserError
from megamm.flags.megatron_parser import OnlyMegatronKnows, stand_in
from megamm.flags.parser import read_flags
from megamm.flags.review import Review, with_any_rate_and_length
from megamm.flags.rules import NO_MODEL
from megamm.flags.taken.model_flags import MODEL_FLAGS
from megamm.flags.words import by_flag
from megamm.launcher.reports import Event, kind_of_failure, report
from megamm.storage import redact


def answer_for_command(parse: Callable[[Sequence[str]], object], argv: Sequence[str]) -> None:
    """`parse` reads a command's flags. It raises their refusals, or returns a `Config` that holds them."""
    if isinstance(config := _read(parse, argv), Config):
        _refuse(config)


def answer_for_training(task: str | None = None) -> None:
    """Does the same for a script's command line, and ends the rank as a failed job would."""

    def parse(argv: Sequence[str]) -> Config:
        config = read_flags(argv, task=task)
        return Review.of_flags(with_any_rate_and_length(config) if config.data.skip_train else config).config

    try:
        config = _read(parse, sys.argv[1:])
        # The remedy for a layout that does not fit the ranks depends on the model. One message then has all.
        if config and not config.world_size % (config.parallel.tp * config.parallel.pp * config.parallel.cp):
            _refuse(config)
    except UserError as error:
        text = redact(str(error))
        prefix = f"[rank {os.environ.get('RANK', 0)}] " if int(os.environ.get("WORLD_SIZE", 1)) > 1 else ""
        report(kind_of_failure(text, Event.REFUSAL), text)
        sys.exit(f"{prefix}error: {text}")


def _read[T](parse: Callable[[Sequence[str]], T], argv: Sequence[str]) -> T | None:
    """Returns None where the reading is left to Megatron's parser."""
    has_megatron = hasattr(compat, "megatron_import")  # Then there is no import left to save.
    if has_megatron or _config_is_a_pipe(argv):
        return None
    try:
        with stand_in():
            return parse(argv)
    except OnlyMegatronKnows:
        return None


def _config_is_a_pipe(argv: Sequence[str]) -> bool:
    """A pipe can be read only once."""
    given = (word for flag, words in by_flag(argv) if flag == "--config" for word in words)
    paths = (Path(expand_home(word.removeprefix("--config="))) for word in given)
    return any(os.path.exists(path) and not (path.is_file() or path.is_dir()) for path in paths)  # noqa: PTH110


def _refuse(config: Config) -> None:
    """A script that was written for Megatron describes a model, and waits for the one message that also covers that."""
    if MODEL_FLAGS.keys().isdisjoint(config.taken):
        (review := Review(config)).attempt(_check_model_is_named, flags_stay=True)
        raise_any(review.config.refusals)


def _check_model_is_named(config: Config) -> None:
    if not (config.model.name or config.checkpoints.load or config.checkpoints.pretrained):
        raise UserError(NO_MODEL)
