"""LLaVA-OneVision's mixture: `datasets`, each with a `json_path` and a `sampling_strategy`."""

import functools
import math
import re
import zlib
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from megamm.data.sources.mixture_files.part import MixtureFile, Part
from megamm.storage import AnyPath, as_path

_STRATEGY = re.compile(r"(first|end|random) *: *(\d{1,15}%?|\d{1,3}\.\d{1,9}%)")
_ROOTS = ("image_folder", "images_folder", "data_root")  # which its forks add


def read_llava(file: MixtureFile, content: Any, split: str, media_root: AnyPath | None) -> Iterator[Part]:
    for given in file.items("datasets", file.mapping("it", content, ["datasets"])["datasets"]):
        entry = file.mapping("an entry", given, ("json_path", "sampling_strategy", *_ROOTS))
        path, strategy = file.located("json_path", entry.get("json_path")), str(entry.get("sampling_strategy", "all"))
        choose = None
        if found := _STRATEGY.fullmatch(strategy):
            seed = zlib.crc32(as_path(path).name.encode(errors="replace"))
            choose = functools.partial(_choose, found[1], found[2], seed)
        elif strategy != "all":
            raise file.error(
                f"`sampling_strategy` is {strategy[:40]}. Use all, or first, end or random as in first:100 and end:10%."
            )
        root = next((file.root(key, entry[key], media_root) for key in _ROOTS if key in entry), None)
        yield Part((path,), split, choose=choose, root=root)


def _choose(way: str, amount: str, seed: int, rows: int) -> np.ndarray:
    """Returns the rows to take. A random choice depends only on the file, so every rank and resume makes the same."""
    count = min(rows, math.ceil(Fraction(amount[:-1]) * rows / 100) if amount.endswith("%") else int(amount))
    if way == "random":  # numpy keeps this generator's numbers the same in every version.
        return np.sort(np.random.RandomState(seed).permutation(rows)[:count])
    return np.arange(count) if way == "first" else np.arange(rows - count, rows)
