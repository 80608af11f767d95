"""InternVL's meta file: names, each with an `annotation` file, the `root` of its media and a `repeat_time`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from megamm.data import limits
from megamm.data.sources.mixture_files.part import MixtureFile, Part
from megamm.storage import AnyPath, size_of

_OPENING = re.compile(r'\s*{\s*"[^"]*"\s*:\s*{')
_KEYS = ("annotation", "root", "repeat_time", "length", "max_dynamic_patch")  # `length` only restates the file's


def load_meta(path: AnyPath) -> dict[str, Any] | None:
    """Returns the file's entries, or None if it is no meta file. Most are told by their first bytes."""
    with path.open("rb") as file:
        head = file.read(2**12)
    opening = head.decode(json.detect_encoding(head), "replace")
    if size_of(path) > limits.YAML_BYTES or not _OPENING.match(opening):
        return None
    try:
        meta = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return None
    are_entries = all(isinstance(entry, dict) for entry in meta.values())
    return meta if are_entries and any("annotation" in entry for entry in meta.values()) else None


def read_internvl(file: MixtureFile, meta: dict[str, Any], split: str, media_root: AnyPath | None) -> Iterator[Part]:
    for name, given in meta.items():
        entry = file.mapping(name, given, _KEYS)
        if "max_dynamic_patch" in entry:
            file.notice("`max_dynamic_patch` is not read. Give `max_patches` for all rows in --processor-kwargs")
        yield Part(
            (file.located(f"{name}.annotation", entry.get("annotation")),),
            split,
            name,
            repeats=file.repeats(f"{name}.repeat_time", entry.get("repeat_time", 1)),
            root=file.root(f"{name}.root", entry.get("root"), media_root),
        )
