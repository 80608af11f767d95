"""Turns the command line of a run in stages into that of the stage that `--train-stage` chooses."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from megamm.config import Config
from megamm.config.evaluation import BEST_FLAGS
from megamm.config.refusals import Refusal
from megamm.errors import UserError
from megamm.flags.config_file import Actions, WrittenOut, overridden_by, written_out
from megamm.flags.parsing import json_object
from megamm.flags.words import by_flag

# A stage may change these, and the layout. The rest define the model, the loss or the run's files.
_MAY_CHANGE = """
    --train-data-path --valid-data-path --data-path --seq-length --no-packing --on-long-sample --num-workers
    --max-pixels --processor-kwargs --freeze --global-batch-size --micro-batch-size --eval-interval --save-interval
    --lr --min-lr --decoupled-lr --decoupled-min-lr --component-lr --weight-decay --clip-grad --tp-regather
"""
_OF_A_SCHEDULE = """
    --lr-decay-style --lr-decay-iters --lr-warmup-iters --lr-warmup-fraction --lr-warmup-init --lr-wsd-decay-style
    --lr-wsd-decay-iters
"""
_LAYOUT = (
    *(Config.parallel, Config.pipeline, Config.sharding, Config.overlap),
    *(Config.recompute, Config.offload, Config.towers),
)
_SHARED_BY_THE_JOB = {"--distributed-timeout-minutes", "--distributed-backend"}
# What a stage cannot change beside the flag that each names, and why.
_HELD_BY = {
    "--lora-rank": ("--freeze", "the parts that have adapters are the same in all stages"),
    "--lora-load": ("--freeze", "the parts that have adapters are the same in all stages"),
    **dict.fromkeys(BEST_FLAGS, ("--valid-data-path", "the losses of two sets do not compare")),
}


def with_stage(
    words: Sequence[str], actions: Actions, check_name: Callable[[str], None]
) -> tuple[list[str], list[Refusal]]:
    """Returns `words` with the changes of every stage up to the chosen one. Without a choice, it only checks them."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    finder.add_argument("--train-stages", type=json_object)
    finder.add_argument("--train-stage", type=int, default=1)
    try:
        found = finder.parse_known_args(words)[0]
    except argparse.ArgumentError:
        return list(words), []  # The whole parser says what is wrong.
    if found.train_stages is None:
        return list(words), []
    typed = by_flag(words)
    given = {flag for flag, _ in typed}
    stages = [_settings(step, flags, given, actions, check_name) for step, flags in _in_order(found.train_stages)]
    if found.train_stage > len(stages) + 1:
        raise UserError(f"--train-stage is {found.train_stage}, and the run has {len(stages) + 1} stages.")
    if refusals := [refusal for _, refused in stages for refusal in refused]:
        return list(words), refusals
    for settings, _ in stages[: max(found.train_stage - 1, 0)]:
        overridden = overridden_by(settings, actions)
        typed = [(flag, written) for flag, written in typed if not flag or actions[flag].dest not in overridden]
        typed += settings.items()
    return [word for _, written in typed for word in written], []


def _in_order(changes: dict[str, Any]) -> list[tuple[int, dict[str, Any]]]:
    example = """Write it like {"1000": {"seq-length": 8192}}."""
    if not changes:
        raise UserError(f"--train-stages is empty. {example}")
    for step, flags in changes.items():
        if not (step.isascii() and step.isdecimal() and step[0] != "0"):
            raise UserError(f"--train-stages: {step} is not the number of a step, from 1 on. {example}")
        if not isinstance(flags, dict):
            raise UserError(f"--train-stages: step {step} needs a mapping of flags to values. {example}")
    return sorted((int(step), flags) for step, flags in changes.items())


def _settings(
    step: int, flags: dict[str, Any], given: set[str], actions: Actions, check_name: Callable[[str], None]
) -> WrittenOut:
    settings, refusals = written_out(flags, actions, check_name)
    for flag in settings:
        try:
            _check_may_change(flag, given, actions)
        except UserError as error:
            refusals.append(Refusal(str(error)))
    return settings, [Refusal(f"--train-stages, after step {step}: {one.text}") for one in refusals]


def _check_may_change(flag: str, given: set[str], actions: Actions) -> None:
    of_layout = {name for section in _LAYOUT for name in section.FLAGS} - _SHARED_BY_THE_JOB
    if flag in _OF_A_SCHEDULE.split():
        if "--lr-schedule-per-stage" not in given:
            raise UserError(f"{flag} shapes the one schedule that spans all stages. Add --lr-schedule-per-stage.")
    elif not {*_MAY_CHANGE.split(), *of_layout}.intersection(actions[flag].option_strings):
        names = ", ".join(_MAY_CHANGE.split())
        raise UserError(f"{flag} is the same in all stages. A stage may change the layout, and {names}.")
    for other, (held, reason) in _HELD_BY.items():
        if flag == held and other in given:
            raise UserError(f"{flag} cannot change beside {other}: {reason}. Remove one.")
    if flag in ("--max-pixels", "--processor-kwargs") and "--hf-model" not in given:
        raise UserError(f"{flag} needs --hf-model, since a checkpoint's processor has the earlier sizes built in.")
