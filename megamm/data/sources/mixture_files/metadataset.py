"""Energon's metadatasets, of both versions: for each split, a blend of datasets and of further metadatasets."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from megamm.data import limits
from megamm.data.sources.containers.energon import PARTS
from megamm.data.sources.mixture_files.part import MixtureFile, Part
from megamm.data.sources.yaml_text import load_mapping
from megamm.storage import AnyPath, joined

_BLENDS = {"datasets": "weight", "blend": "weight", "blend_epochized": "repetitions"}
_CONFIGS = ("dataset_config", "split_config")
_LEAF_KEYS = ("path", "split_part", *_CONFIGS)


@dataclass(frozen=True)
class _Above:
    """What the blends around an entry have decided for it."""

    split: str
    files: tuple[AnyPath, ...] = ()
    weight: float | None = None
    repeats: float | None = None
    share: tuple[float, float] | None = None
    rows: tuple[int, int | None] | None = None


def read_metadataset(file: MixtureFile, content: Any, split: str) -> Iterator[Part]:
    """Yields the parts of `split`, or nothing if the file has no such split."""
    if _splits(file, content).get(part := PARTS.get(split, split)) is not None:
        yield from _split(file, content, _Above(part))


def _splits(file: MixtureFile, content: Any) -> dict[str, Any]:
    splits = file.mapping("it", content, ("splits", "__module__", "__class__")).get("splits")
    if not isinstance(splits, dict):
        raise file.error("it has no `splits`, such as train and val. Give an Energon metadataset.")
    return splits


def _split(file: MixtureFile, content: Any, above: _Above) -> Iterator[Part]:
    if (resolved := file.path.resolve()) in above.files or len(above.files) >= limits.NESTING:
        raise file.error(f"it includes itself, or is included more than {limits.NESTING} deep. Flatten the blend.")
    if (node := _splits(file, content).get(above.split)) is None:
        raise file.error(f"it has no split {above.split}. Add it, or name another with `split_part`.")
    yield from _node(file, node, replace(above, files=(*above.files, resolved)), "")


def _node(file: MixtureFile, given: Any, above: _Above, amount: str) -> Iterator[Part]:
    """Yields the parts of one entry. `amount` is the key that the blend around it has read."""
    kind = next((key for key in _BLENDS if isinstance(given, dict) and key in given), None)
    node = file.mapping("an entry", given, (amount, "subset", *([kind] if kind else _LEAF_KEYS)))
    if node.get("subset") is not None:
        above = _with_subset(file, node["subset"], above)
    if kind is None:
        yield from _leaf(file, node, above)
        return
    key, entries = _BLENDS[kind], file.items(kind, node[kind])
    if (above.repeats if key == "weight" else above.weight) is not None:
        raise file.error("it mixes `blend` with `blend_epochized`, which Energon refuses too. Use one of them.")
    amounts = [file.number(key, entry.get(key, 1) if isinstance(entry, dict) else 1) for entry in entries]
    total = sum(amounts) or 1
    for entry, number in zip(entries, amounts, strict=True):
        if key == "weight":
            below = replace(above, weight=(1 if above.weight is None else above.weight) * number / total)
        else:
            below = replace(above, repeats=file.repeats(key, (1 if above.repeats is None else above.repeats) * number))
        yield from _node(file, entry, below, key)


def _leaf(file: MixtureFile, node: Any, above: _Above) -> Iterator[Part]:
    path = joined(file.path.parent, file.path_at("path", node.get("path")))
    above = replace(above, split=file.text("split_part", node.get("split_part") or above.split))
    if path.suffix.lower() in (".yaml", ".yml"):
        yield from _split(MixtureFile(path, file.notices), load_mapping(path), above)
        return
    is_whole = above.share is None and above.rows is None
    part = Part(
        (str(path),),
        next((ours for ours, theirs in PARTS.items() if theirs == above.split), above.split),
        weight=above.weight,
        weighs_rows=True,
        choose=None if is_whole else functools.partial(_choose, file, above.rows or (0, None), above.share or (0, 1)),
        repeats=1 if above.repeats is None else above.repeats,
    )
    configs: dict[str, Any] = {key: file.text(key, node[key]) for key in _CONFIGS if node.get(key)}
    yield replace(part, **configs)


def _with_subset(file: MixtureFile, subset: Any, above: _Above) -> _Above:
    """Adds a `subset`. A range of rows applies first, then the percentages, from the innermost outwards."""
    ends = [str(end).strip() for end in file.items("range", file.mapping("subset", subset, ["range"]).get("range"))]
    if re.fullmatch(r"\d{1,15} (\d{1,15}|end)", " ".join(ends)) and above.rows is None:
        return replace(above, rows=(int(ends[0]), None if ends[1] == "end" else int(ends[1])))
    if len(ends) == 2 and all(end.endswith("%") for end in ends) and above.rows is None:
        low, high = (file.number("range", end[:-1]) / 100 for end in ends)
        outer = above.share or (0, 1)
        if low <= high <= 1:
            return replace(above, share=(low + outer[0] * (high - low), low + outer[1] * (high - low)))
    raise file.error("a `subset` has no valid range. Write it like [0%, 50%], or for one dataset like [100, end].")


def _choose(file: MixtureFile, span: tuple[int, int | None], share: tuple[float, float], rows: int) -> np.ndarray:
    start, stop = span[0], rows if span[1] is None else span[1]
    if not start <= stop <= rows:
        raise file.error(f"a `subset` takes rows {start:,} to {stop:,} of a dataset with {rows:,}. Fix its range.")
    return np.arange(start + int((stop - start) * share[0]), start + int((stop - start) * share[1]))
