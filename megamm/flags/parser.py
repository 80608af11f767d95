"""The command line of a training run: the sections' flags in Megatron's parser, read into a `Config`."""

import argparse
import functools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from megamm.config import Config
from megamm.config.refusals import Refusal, raise_any
from megamm.config.section import Section
from megamm.flags.config_file import flags_in, with_config_file
from megamm.flags.megatron_parser import parse_args
from megamm.flags.names import check_name, refused_flags
from megamm.flags.parsing import add_flags, apply_changes, refuse
from megamm.flags.path_flags import check_path_flags
from megamm.flags.script_flags import names_in, withhold_values
from megamm.flags.stages import with_stage
from megamm.flags.taken import TAKEN
from megamm.flags.words import parse_past_errors, refuse_what_cannot_be_converted, without_unknown_flags
from megamm.objectives.tasks import SHARED_FLAGS, tasks
from megamm.storage import redact

AddFlags = Callable[[argparse.ArgumentParser], Any]

_MORE = "--help-all adds the rest of Megatron's flags that work. Any other is refused, unless it only restates a fact."


def parse_flags(argv: Sequence[str], extra_args_provider: AddFlags | None = None, **options: Any) -> Config:
    """Does as `read_flags`, but raises the refusals."""
    config = read_flags(argv, extra_args_provider, **options)
    raise_any(config.refusals)
    return config


def read_flags(
    argv: Sequence[str],
    extra_args_provider: AddFlags | None = None,
    *,
    task: str | None = None,
    command: type[Section] = Section,
    any_task: bool = False,
) -> Config:
    """Returns a `Config` for a `Review`, with a refusal in place of each flag that cannot be read.

    `task` is that of a script that has its own, and `command` adds flags. With `any_task`, the flags of such scripts
    are taken too, and giving one chooses its task.
    """
    scripts = [name for name, entry in tasks().items() if entry.has_own_script and (any_task or name == task)]
    offered = [name for name, entry in tasks().items() if not entry.has_own_script]
    kinds = dict.fromkeys([*(tasks()[name].flags for name in (*offered, *scripts)), *SHARED_FLAGS, command])
    config = Config(added=tuple(kind() for kind in kinds if kind is not Section), script_task=task)
    declared, settings = {flag.name for flag, _ in config.settings()}, set[str]()
    restating: dict[str, argparse.Action] = {}

    def extend(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        nonlocal config
        actions, refused = parser._option_string_actions, refused_flags(parser, config)
        _add_own_flags(parser, config, [command, *(tasks()[name].flags for name in scripts)], "--help-all" in argv)
        actions["--task"].choices = offered
        settings.update(actions[flag].dest for flag in actions.keys() - refused)
        known, defaults = names_in(parser), {flag: action.default for flag, action in actions.items()}
        refuse_what_cannot_be_converted(parser._actions)
        if extra_args_provider is not None:
            extra_args_provider(parser)
        check_path_flags(parser, exempt=[flag for flag, action in actions.items() if action.dest not in settings])
        restating.update({flag: actions[flag] for flag in refused.keys() & TAKEN})
        check = functools.partial(check_name, actions.keys() - refused, refused, taken=restating)
        words, in_files = with_config_file(argv, actions, check)
        words, of_names = without_unknown_flags(words, check)
        unstaged = words[:-2] if "--train-stage" in words[-2:-1] else words
        words, in_stages = with_stage(words, actions, check)
        given = set(flags_in(words))
        of_script = names_in(parser) - known - settings
        config = replace(
            config,
            script_task=next((name for name in scripts if given & tasks()[name].flags.FLAGS.keys()), task),
            script_settings=tuple(sorted(of_script)),
        )
        for other in set(scripts) - {config.script_task}:
            for flag in tasks()[other].flags.FLAGS:
                actions[flag].help = argparse.SUPPRESS
        if chosen := tasks().get(config.script_task or _task_in(words, actions["--task"].default)):
            changes = chosen.flags.CHANGES  # A default that the user's script has set wins.
            kept = {flag: value for flag, value in changes.defaults.items() if actions[flag].default == defaults[flag]}
            apply_changes(parser, changes._replace(defaults=kept))
        apply_changes(parser, command.CHANGES)

        args, words, refusals = parse_past_errors(parser, words, [*in_files, *of_names, *in_stages])
        vars(parser)["parse_args"] = lambda: args  # for Megatron, which adds to them
        given = set(flags_in(words))
        given |= {name for flag in given for name in declared & set(actions[flag].option_strings)}  # other spellings
        recorded, whole = (tuple(map(redact, withhold_values(x, actions, of_script))) for x in (words, unstaged))
        config = replace(
            config,
            given=frozenset(given - restating.keys()),
            taken={flag: _value(restating[flag], args) for flag in flags_in(words) if flag in restating},
            refusals=tuple(refusals),
            argv=tuple(words),
            recorded_argv=recorded,
            command_checksum=zlib.crc32(ascii(whole).encode()),
        )
        return parser

    values = vars(parse_args(extend))
    values["settings"] = sorted(settings & values.keys())
    values["before_taken"] = {restating[flag].dest: restating[flag].default for flag in config.taken}
    of_script = tuple(name for name in config.script_settings if name in values)
    ranks = {"rank": values["rank"], "world_size": values["world_size"]}
    config = replace(config.read(values), parsed=values, script_settings=of_script, **ranks)
    if command is not Section and config.data.skip_train:
        refusal = Refusal("--skip-train is for the training scripts, and this command runs none. Remove it.")
        config = replace(config.with_values(skip_train=False), refusals=(*config.refusals, refusal))
    if command is not Section and config.stages.changes and config.stages.number is None:
        text = (
            f"--train-stages makes {len(config.stages.starts)} stages, and this command looks at one at a time. "
            "Choose it, as with --train-stage 1."
        )
        config = replace(config, refusals=(*config.refusals, Refusal(text)))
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


def _value(action: argparse.Action, args: argparse.Namespace) -> Any:
    return True if action.nargs == 0 else getattr(args, action.dest)


def _task_in(words: Sequence[str], default: str) -> str:
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--task", nargs="?", default=default)
    return finder.parse_known_args(words)[0].task
