"""`--config`: a YAML file of flags, written out in front of the command line."""

import argparse
import contextlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from megamm.config.refusals import Refusal
from megamm.data import limits
from megamm.data.sources.local_paths import expand_home, local_path
from megamm.data.sources.yaml_text import SafeLoader, load_yaml
from megamm.errors import UserError
from megamm.flags.easydistill import Translate, read_job, training_settings
from megamm.flags.parsing import json_object

Actions = Mapping[str, argparse.Action]
WrittenOut = tuple[dict[str, list[str]], list[Refusal]]

# A flag on the command line also displaces its alternatives in the file.
_DISPLACES = {
    "train_iters": {"train_epochs", "train_samples"},
    "train_epochs": {"train_iters", "train_samples"},
    "train_samples": {"train_iters", "train_epochs"},
    "global_batch_size": {"step_batch_size_schedule"},
    "step_batch_size_schedule": {"global_batch_size"},
    "data_path": {"train_data_path", "valid_data_path", "test_data_path"},
    "train_data_path": {"data_path", "split"},
    "lr_warmup_iters": {"lr_warmup_fraction", "lr_warmup_samples"},
    "lr_warmup_samples": {"lr_warmup_fraction", "lr_warmup_iters"},
    "lr_warmup_fraction": {"lr_warmup_iters", "lr_warmup_samples"},
    "ddp_bucket_size": {"ddp_num_buckets"},
    "ddp_num_buckets": {"ddp_bucket_size"},
}
_OTHER_MAPPINGS = ("--component-lr", "--train-stages")  # They are not parsed by `json_object` alone.
_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_NULLS = ("", "~", "null", "Null", "NULL")


def flags_in(words: Sequence[str]) -> list[str]:
    return [word.partition("=")[0] for word in words if word.startswith("--")]


def with_config_file(
    words: Sequence[str], actions: Actions, check_name: Callable[[str], None], translate: Translate = training_settings
) -> tuple[list[str], list[Refusal]]:
    """Returns the files' flags and then the typed ones, and a refusal for each key that is left out.

    A typed --no-X turns off a switch X that a file turns on.
    """
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    finder.add_argument("--config", action="append", default=[])
    try:
        found, typed = finder.parse_known_args(words)
    except argparse.ArgumentError:
        raise UserError("--config needs a file.") from None
    settings: dict[str, list[str]] = {}
    refusals = []
    for given in found.config:  # a later file wins
        path = Path(local_path("--config", given))
        read, refused = _read(path, actions, check_name, translate)
        settings |= read
        refusals += [one._replace(text=f"--config {path}: {one.text}") for one in refused]
    cancelled = {word for word in typed if word not in actions and settings.get(_opposite(word)) == [_opposite(word)]}
    overridden = overridden_by(flags_in(typed), actions)
    from_files = []
    for flag, written in settings.items():
        if actions[flag].dest not in overridden and _opposite(flag) not in cancelled:
            from_files += written
    return from_files + [word for word in typed if word not in cancelled], refusals


def overridden_by(flags: Iterable[str], actions: Actions) -> set[str]:
    """Returns the names, as in Megatron's args, of the settings that give way to those flags."""
    named = {actions[flag].dest for flag in flags if flag in actions}
    return named | {other for dest in named for other in _DISPLACES.get(dest, ())}


def written_out(content: dict[Any, Any], actions: Actions, check_name: Callable[[str], None]) -> WrittenOut:
    """Returns for each flag of a mapping what would be typed for it, which is nothing for one that is turned off."""
    settings: dict[str, list[str]] = {}
    refusals = []
    for key, value in _flattened(content, actions):
        flag = _flag(key)
        is_switch = _opposite(flag) in actions and actions[_opposite(flag)].nargs == 0
        if flag not in actions and is_switch and (switch := _SWITCHES.get(str(value).lower())) is not None:
            flag, value = _opposite(flag), not switch  # "shuffle: false" for --no-shuffle
        try:
            check_name(flag)
            if flag in settings or flag == "--config":
                raise UserError(f"{key} is set twice. Keep one." if flag in settings else "it cannot name another.")
            settings[flag] = _words(flag, value, actions[flag])
        except UserError as error:
            refusals.append(Refusal(str(error), to_change=(flag,)))
    return settings, refusals


def _read(path: Path, actions: Actions, check_name: Callable[[str], None], translate: Translate) -> WrittenOut:
    try:
        return written_out(_load(path, translate), actions, check_name)
    except UserError as error:
        raise UserError(f"--config {path}: {error}") from None
    except RecursionError:  # from the JSON parser, which looks for an EasyDistill job
        raise UserError(f"--config {path}: it is nested more than {limits.NESTING} levels deep. Flatten it.") from None


class _Unquoted(str):
    """A value as the file spells it. YAML's own reading would make False of no, 83 of 0123 and 1.1 of 1.10."""


class _Loader(SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        """Refuses a repeated key. YAML would let the second win in silence."""
        keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        if repeated := [key for key, count in keys.items() if count > 1]:
            raise UserError(f"{repeated[0]} is set twice. Keep one.")
        return super().construct_mapping(node, deep)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        text = self.construct_scalar(node)
        return text if node.style else _Unquoted(text)


for _tag in ("str", "null", "bool", "int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_text)


def _load(path: Path, translate: Translate) -> dict[Any, Any]:
    may_be_job = path.is_file() and path.stat().st_size <= limits.YAML_BYTES  # A pipe can be read only once.
    if may_be_job and (job := read_job(path)):
        return translate(job)
    if not isinstance(content := load_yaml(path, _Loader), dict):
        raise UserError("it must hold lines of the form `flag-name: value`.")
    return content


def _flattened(section: dict[Any, Any], actions: Actions) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        flag = _flag(str(key))
        takes_mapping = flag in actions and (actions[flag].type is json_object or flag in _OTHER_MAPPINGS)
        if isinstance(value, dict) and not takes_mapping:
            yield from _flattened(value, actions)
        else:
            yield str(key), value


def _words(flag: str, value: Any, action: argparse.Action) -> list[str]:
    """Returns what would be typed on the command line."""
    if _is_null(value):
        return []
    if action.nargs == 0:
        switch = (_SWITCHES | {"none": False}).get(str(value).lower())
        if switch is None:
            raise UserError(f"{flag[2:]} is a switch. Write true or false, not {str(value)[:80]!r}.")
        return [flag] if switch else []
    if value == []:
        return []
    if isinstance(value, bool | _Unquoted) and str(value).lower() in ("true", "false"):
        raise UserError(f"{flag[2:]} takes a value, not true or false. Put it in quotes if it is text.")
    if action.nargs in ("+", "*"):
        return [flag, *_items(flag, value)]
    if isinstance(value, dict):
        return [f"{flag}={json.dumps(_as_json(value, all_text=flag == '--data-columns'), default=str)}"]
    if isinstance(value, list) and flag != "--split":
        raise UserError(f"{flag[2:]} takes one value, not a list.")
    return [f"{flag}={','.join(_items(flag, value)) if isinstance(value, list) else _word(flag, value)}"]


def _items(flag: str, value: Any) -> list[str]:
    if isinstance(value, dict):
        return [f"{key}={_word(flag, item)}" for key, item in value.items()]
    if isinstance(value, list):
        return [_word(flag, item) for item in value]
    text = _word(flag, value)
    if not text.strip() or (flag.endswith("-path") and os.path.exists(expand_home(text))):  # noqa: PTH110
        return [text]
    return [expand_home(word) if isinstance(value, _Unquoted) else word for word in str(value).split()]


def _word(flag: str, value: Any) -> str:
    if isinstance(value, list | dict):
        raise UserError(f"{flag[2:]} has a list or a mapping within its value. Give plain values.")
    return expand_home(str(value)) if isinstance(value, _Unquoted) else str(value)


def _as_json(value: Any, all_text: bool) -> Any:
    """Gives JSON's types: an unquoted value is a null, a switch or a number if it reads as one."""
    if isinstance(value, dict):
        return {str(key): _as_json(item, all_text) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item, all_text) for item in value]
    if all_text or not isinstance(value, _Unquoted):
        return value
    if _is_null(value):
        return None
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(value)
    return _SWITCHES.get(value.lower(), expand_home(value))


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, _Unquoted) and value in _NULLS)


def _flag(key: str) -> str:
    return "--" + key.strip().lstrip("-").lower().replace("_", "-")


def _opposite(flag: str) -> str:
    return f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
