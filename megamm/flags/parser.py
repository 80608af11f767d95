"""The command line of a training run: the sections' flags in Megatron's parser, read into a `Config`."""

import argparse
import functools
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

from megamm.config import Config
from megamm.config.section import Section
from megamm.errors import UserError
from megamm.flags.config_file import flags_in, with_config_file
from megamm.flags.names import check_name, refused_flags
from megamm.flags.parsing import add_flags, apply_changes, refuse
from megamm.flags.path_flags import check_path_flags
from megamm.flags.script_flags import names_in, withhold_values
from megamm.flags.stages import with_stage
from megamm.objectives.registry import SHARED_FLAGS, tasks
from megamm.storage import redact

from megatron.training.arguments import parse_args

AddFlags = Callable[[argparse.ArgumentParser], Any]

# Also with one dash, as argparse would read -hf-model as -h, or with the long dash that an editor makes of two.
_MEANT_AS_FLAG = re.compile(r"--[^=]*|[-\N{EN DASH}\N{EM DASH}][A-Za-z][\w-]*(?==|$)")
_MORE = "--help-all adds the rest of the Megatron flags that work. Any other is refused by name."


def parse_flags(
    argv: Sequence[str],
    extra_args_provider: AddFlags | None = None,
    *,
    task: str | None = None,
    command: type[Section] = Section,
    any_task: bool = False,
) -> Config:
    """Returns a `Config` for `check_flags`. `task` is that of a script that has its own, and `command` adds flags.

    With `any_task`, the flags of such scripts are taken too, and giving one chooses its task.
    """
    scripts = [name for name, entry in tasks().items() if entry.has_own_script and (any_task or name == task)]
    offered = [name for name, entry in tasks().items() if not entry.has_own_script]
    kinds = dict.fromkeys([*(tasks()[name].flags for name in (*offered, *scripts)), *SHARED_FLAGS, command])
    config = Config(added=tuple(kind() for kind in kinds if kind is not Section), script_task=task)
    declared, settings = {flag.name for flag, _ in config.settings()}, set[str]()

    def extend(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        nonlocal config
        actions, refused = parser._option_string_actions, refused_flags(parser, config)
        _add_own_flags(parser, config, [command, *(tasks()[name].flags for name in scripts)], "--help-all" in argv)
        actions["--task"].choices = offered
        settings.update(actions[flag].dest for flag in actions.keys() - refused)
        known, defaults = names_in(parser), {flag: action.default for flag, action in actions.items()}
        if extra_args_provider is not None:
            extra_args_provider(parser)
        check_path_flags(parser, exempt=[flag for flag, action in actions.items() if action.dest not in settings])
        check = functools.partial(check_name, actions.keys() - refused, refused)
        sys.argv[1:] = words = with_stage(with_config_file(argv, actions, check), actions, check)
        for found in filter(None, map(_MEANT_AS_FLAG.match, words)):
            check(found[0])
        given = set(flags_in(words))
        given |= {name for flag in given for name in declared & set(actions[flag].option_strings)}  # other spellings
        of_script = names_in(parser) - known - settings
        config = replace(
            config,
            script_task=next((name for name in scripts if given & tasks()[name].flags.FLAGS.keys()), task),
            given=frozenset(given),
            argv=tuple(words),
            script_settings=tuple(sorted(of_script)),
            recorded_argv=tuple(map(redact, withhold_values(words, actions, of_script))),
        )
        for other in set(scripts) - {config.script_task}:
            for flag in tasks()[other].flags.FLAGS:
                actions[flag].help = argparse.SUPPRESS
        if chosen := tasks().get(config.script_task or _task_in(words, actions["--task"].default)):
            changes = chosen.flags.CHANGES  # A default that the user's script has set wins.
            kept = {flag: value for flag, value in changes.defaults.items() if actions[flag].default == defaults[flag]}
            apply_changes(parser, changes._replace(defaults=kept))
        apply_changes(parser, command.CHANGES)
        return parser

    with mock.patch.object(sys, "argv", sys.argv[:1]):
        values = vars(parse_args(extend))
    values["settings"] = sorted(settings & values.keys())
    of_script = tuple(name for name in config.script_settings if name in values)
    ranks = {"rank": values["rank"], "world_size": values["world_size"]}
    config = replace(config.read(values), parsed=values, script_settings=of_script, **ranks)
    if command is not Section and config.stages.changes and config.stages.number is None:
        raise UserError(
            f"--train-stages makes {len(config.stages.starts)} stages, and this command looks at one at a time. "
            "Choose it, as with --train-stage 1."
        )
    return config


def _add_own_flags(parser: argparse.ArgumentParser, config: Config, first: list[type[Section]], whole: bool) -> None:
    parser.add_argument("--help-all", action="help", help="show every flag that works and exit")
    parser.add_argument("--config", metavar="FILE", help="YAML of flag names and values. The command line wins.")
    add_flags(parser, sorted(config.sections(), key=lambda section: type(section) not in first), whole)
    parser.description = "Trains a stock Hugging Face multimodal model with Megatron."
    parser.usage = "%(prog)s --hf-model M --train-data-path F --seq-length N --train-iters N --lr X [flags]"
    parser.epilog = None if whole else _MORE
    parser.formatter_class = functools.partial(argparse.HelpFormatter, max_help_position=42)
    vars(parser)["error"] = refuse


def _task_in(words: Sequence[str], default: str) -> str:
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--task", nargs="?", default=default)
    return finder.parse_known_args(words)[0].task
