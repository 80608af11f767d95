"""`--config`: a YAML file of flags, written out in front of the command line."""

import argparse
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from megamm.errors import UserError
from megamm.training.easydistill import Translate, read_job, training_settings

Actions = Mapping[str, argparse.Action]

# A flag on the command line also displaces its alternatives in the file.
_DISPLACES = {
    "train_iters": {"train_epochs"},
    "train_epochs": {"train_iters"},
    "data_path": {"train_data_path", "valid_data_path", "test_data_path"},
    "train_data_path": {"data_path", "split"},
    "lr_warmup_iters": {"lr_warmup_fraction"},
    "lr_warmup_fraction": {"lr_warmup_iters"},
    "ddp_bucket_size": {"ddp_num_buckets"},
    "ddp_num_buckets": {"ddp_bucket_size"},
}
_MAPPING_FLAGS = ("--processor-kwargs", "--teacher-processor-kwargs", "--component-lr")


def flags_in(words: Sequence[str]) -> list[str]:
    return [word.partition("=")[0] for word in words if word.startswith("--")]


def with_config_file(
    words: Sequence[str], actions: Actions, check_name: Callable[[str], None], translate: Translate = training_settings
) -> list[str]:
    """On the command line, --no-X also turns off a switch X that the file turns on."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    finder.add_argument("--config", action="append", default=[])
    try:
        found, typed = finder.parse_known_args(words)
    except argparse.ArgumentError:
        raise UserError("--config needs a file.") from None
    settings: dict[str, list[str]] = {}
    for path in found.config:  # a later file wins
        settings |= _read(Path(path), actions, check_name, translate)
    cancelled = {word for word in typed if word not in actions and settings.get(_opposite(word)) == [_opposite(word)]}
    overridden = {actions[flag].dest for flag in flags_in(typed) if flag in actions}
    overridden |= {other for dest in overridden for other in _DISPLACES.get(dest, ())}
    kept = (
        v for flag, v in settings.items() if actions[flag].dest not in overridden and _opposite(flag) not in cancelled
    )
    return [*(word for written in kept for word in written), *(word for word in typed if word not in cancelled)]


def _read(
    path: Path, actions: Actions, check_name: Callable[[str], None], translate: Translate
) -> dict[str, list[str]]:
    settings: dict[str, list[str]] = {}
    try:
        for key, value in _flattened(translate(job) if (job := read_job(path)) else _load(path)):
            flag = _flag(key)
            if flag not in actions and isinstance(value, bool) and _opposite(flag) in actions:
                flag, value = _opposite(flag), not value  # "shuffle: false" for --no-shuffle
            check_name(flag)
            if flag in settings or flag == "--config":
                raise UserError(f"{key} is set twice. Keep one." if flag in settings else "it cannot name another.")
            settings[flag] = _words(flag, value, actions[flag])
    except UserError as error:
        raise UserError(f"--config {path}: {error}") from None
    return settings


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        """YAML would let the second of two equal keys win in silence."""
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise UserError(f"{repeated[0]} is set twice. Keep one.")
        return super().construct_mapping(node, deep)


def _load(path: Path) -> dict[Any, Any]:
    try:
        content = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise UserError(f"it cannot be read ({error.strerror}). Check the path.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"it is not valid YAML. {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise UserError("it must hold lines of the form `flag-name: value`.")
    return content


def _flattened(section: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict) and _flag(str(key)) not in _MAPPING_FLAGS:
            yield from _flattened(value)
        else:
            yield str(key), value


def _words(flag: str, value: Any, action: argparse.Action) -> list[str]:
    if action.nargs == 0:
        switch = {"true": True, "1": True, "false": False, "0": False, "none": False}.get(str(value).lower())
        if switch is None:
            raise UserError(f"{flag[2:]} is a switch. Write true or false, not {value!r}.")
        return [flag] * switch
    if value is None or value == []:
        return []
    if isinstance(value, bool):
        raise UserError(f"{flag[2:]} takes a value, not true or false. Put it in quotes if it is text.")
    if action.nargs in ("+", "*"):
        if isinstance(value, dict):
            return [flag, *(f"{key}={item}" for key, item in value.items())]
        is_one = not isinstance(value, str) or (flag.endswith("-path") and Path(value).exists())
        return [flag, *map(str, value if isinstance(value, list) else [value] if is_one else value.split())]
    if isinstance(value, list) and flag != "--split":
        raise UserError(f"{flag[2:]} takes one value, not a list.")
    text = (
        ",".join(map(str, value))
        if isinstance(value, list)
        else json.dumps(value)
        if isinstance(value, dict)
        else value
    )
    return [f"{flag}={text}"]


def _flag(key: str) -> str:
    return "--" + key.strip().lstrip("-").lower().replace("_", "-")


def _opposite(flag: str) -> str:
    return f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
