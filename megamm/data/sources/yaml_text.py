"""Parses a YAML file within the stated limits."""

import re
from typing import Any, NamedTuple

import yaml

from megamm.data import limits
from megamm.errors import UserError
from megamm.storage import AnyPath, StoreError

SafeLoader: Any = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---(\r?\n.*?)\n---", re.DOTALL)


class _Size(NamedTuple):
    """Of a value with its aliases written out."""

    values: int
    characters: int
    depth: int


def load_yaml(path: AnyPath, loader: Any = SafeLoader) -> Any:
    """Returns the file's one document. An error calls the file "it", so the caller puts its name in front."""
    try:
        with path.open("rb") as file:
            content = file.read(limits.YAML_BYTES + 1)
    except OSError as error:
        raise UserError(f"it cannot be read ({error.strerror}). Check the path.") from None
    if len(content) > limits.YAML_BYTES:
        raise UserError(f"it is larger than {limits.YAML_BYTES >> 20} MiB. Check that it is the right file.")
    return _parse(content, loader)


def load_mapping(path: AnyPath) -> dict[Any, Any]:
    """Loads like `load_yaml`, with errors that name the file. The result is empty if the document is no mapping."""
    try:
        content = load_yaml(path)
    except StoreError:
        raise
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return content if isinstance(content, dict) else {}


def load_front_matter(path: AnyPath, key: str) -> Any:
    """Returns the value of a key in the YAML that opens a Markdown file. None if the file or the key is not there."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        found = _FRONT_MATTER.match(file.read(limits.YAML_BYTES))
    if not found or f"\n{key}:".encode() not in found[1]:
        return None
    try:
        content = _parse(found[1], SafeLoader)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return content.get(key) if isinstance(content, dict) else None


def _parse(content: bytes, loader: Any) -> Any:
    try:
        _check_size(content)
        return yaml.load(content, loader)
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"it is not valid YAML. {' '.join(str(error).split())[:400]}") from None


def _check_size(content: bytes) -> None:
    """Counts on the parser's events, in which an alias is still only a name."""
    anchors: dict[str | None, _Size | None] = {}  # None until the anchored value ends
    unclosed: list[tuple[str | None, int, int]] = []  # each anchor, and the values and characters before it
    deepest = [0]  # the greatest depth within the document, and within each unclosed value
    values = characters = 0
    event: Any
    for event in yaml.parse(content, SafeLoader):
        line = event.start_mark.line + 1
        size = _Size(0, 0, 0)
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values, characters))
            deepest.append(0)
            anchors[event.anchor], size = None, _Size(1, 0, 0)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = unclosed.pop()
            depth = deepest.pop() + 1
            anchors[anchor] = _Size(values - values_before, characters - characters_before, depth)
            size = _Size(0, 0, depth)
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = size = _Size(1, len(event.value), 0)
        elif isinstance(event, yaml.AliasEvent):
            if (anchored := anchors.get(event.anchor, size)) is None:  # The loader reports one that is not defined.
                raise UserError(f"the anchor &{event.anchor} refers to itself, at line {line}. Write its value out.")
            size = anchored
        values, characters = values + size.values, characters + size.characters
        deepest[-1] = max(deepest[-1], size.depth)
        if len(unclosed) + size.depth > limits.NESTING:
            raise UserError(f"it is nested more than {limits.NESTING} levels deep, at line {line}. Flatten it.")
        if values > limits.YAML_VALUES or characters > limits.YAML_BYTES:
            raise UserError(
                f"with its anchors and aliases written out, it passes {limits.YAML_VALUES:,} values or "
                f"{limits.YAML_BYTES >> 20} MiB at line {line}. Repeat less in it."
            )
