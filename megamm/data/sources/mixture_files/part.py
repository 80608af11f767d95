"""One entry of a mixture, and what the readers of all mixture files check alike."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megamm.data import limits
from megamm.data.sources.hub_sets import data_path
from megamm.data.sources.local_paths import path_or_url
from megamm.errors import UserError
from megamm.storage import AnyPath, RemotePath, is_url, joined

# Keys with these words would change which rows train, how often, or with what media or prompt.
_MATTERS = re.compile(r"weight|ratio|rate|prob|repe|sampl|subset|filter|prompt|root|folder|dir|path|column|aux|join")


@dataclass(frozen=True)
class Part:
    """Some rows of some files. A path on the command line is a part too."""

    paths: tuple[str, ...]  # files, folders or globs
    split: str
    name: str | None = None
    weight: float | None = None
    weighs_rows: bool = False  # Its trainer means the weight as a share of the rows, not of the tokens.
    choose: Callable[[int], np.ndarray] | None = None  # the number of rows -> those to take, in order
    repeats: float = 1  # A fraction stands for that share of the rows, from the first.
    root: AnyPath | None = None  # where its media lies
    dataset_config: str = "dataset.yaml"  # These two are Energon's.
    split_config: str = "split.yaml"


class MixtureFile:
    """Reads the values of one file. Its errors name the file, and its notices are gathered."""

    def __init__(self, path: AnyPath, notices: list[str]) -> None:
        self.path, self.notices = path, notices

    def error(self, text: str) -> UserError:
        return UserError(f"{self.path}: {text}")

    def notice(self, text: str) -> None:
        self.notices.append(f"{self.path}: {text}")

    def mapping(self, name: str, value: Any, read: Collection[str]) -> Mapping[str, Any]:
        """Returns `value`, which must be a mapping. A key that is not in `read` is refused or gets a notice."""
        if not isinstance(value, Mapping):
            raise self.error(f"{name} is not a mapping of keys to values. Fix it.")
        for key in (str(key) for key in value if key not in read and value[key] not in (None, False)):
            if _MATTERS.search(key):
                raise self.error(
                    f"{name} has `{key}`, which megamm does not read. Remove it if the rows train without."
                )
            self.notice(f"`{key}` is not read")
        return value

    def items(self, name: str, value: Any) -> list[Any]:
        if not isinstance(value, list) or not value:
            raise self.error(f"`{name}` is not a list with entries. Fill it.")
        return value

    def text(self, name: str, value: Any) -> str:
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise self.error(f"`{name}` is missing or is not text. Give it.")
        return str(value)

    def number(self, name: str, value: Any) -> float:
        try:
            number = float(value)  # YAML reads 1e-3 as text.
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if isinstance(value, bool) or not 0 <= number < math.inf:
            raise self.error(f"`{name}` is {str(value)[:40]}. Give a number, 0 or more.")
        return number

    def repeats(self, name: str, value: Any) -> float:
        if (number := self.number(name, value)) > limits.REPEATS:
            raise self.error(f"`{name}` is {number:g}, and the most is {limits.REPEATS:,}. Use weights instead.")
        return number

    def path_at(self, name: str, value: Any) -> str:
        return path_or_url(f"{self.path}: `{name}`", self.text(name, value))

    def located(self, name: str, value: Any) -> str:
        """Returns a path from the working folder, as its trainer reads it, unless it exists only beside this file."""
        path = self.path_at(name, value)
        if is_url(path) or isinstance(self.path, RemotePath):  # The working folder means nothing to a file in a store.
            return str(joined(self.path.parent, path))
        beside = self.path.parent / path
        return str(beside) if not Path(path).exists() and beside.exists() else path

    def root(self, name: str, value: Any, media_root: AnyPath | None) -> AnyPath | None:
        """Returns the folder of a part's media. A relative one starts at --media-root, if that is given."""
        if value is None:
            return None
        value = value or "."
        return data_path(joined(media_root, self.path_at(name, value)) if media_root else self.located(name, value))
