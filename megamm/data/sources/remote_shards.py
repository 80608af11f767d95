"""What differs for data files behind URLs: matching a pattern, the limit on a set's size, and copies in the cache."""

import dataclasses
import re
import uuid
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from megamm.data import limits
from megamm.data.cache import cache_file, name_for, one_at_a_time
from megamm.errors import UserError
from megamm.storage import AnyPath, RemotePath, concurrently

_MAGIC = re.compile(r"[*?[]")
_FEW_NAMES = 32  # in one folder. Beyond that, listing it takes fewer requests than asking for each.
_THIS_RUN = uuid.uuid4().hex


def remote_matches(patterns: Sequence[RemotePath]) -> list[list[RemotePath]]:
    """Returns the files of each pattern. A web server lists none, so there braces are taken on trust."""
    if not patterns[0].can_list and not any("*" in pattern.key for pattern in patterns):
        return [[pattern] if len(patterns) > 1 or pattern.exists() else [] for pattern in patterns]
    names: dict[RemotePath, int] = defaultdict(int)
    for pattern in patterns:
        names[pattern.parent] += not _MAGIC.search(pattern.key)
    crowded = [folder for folder, count in names.items() if count > _FEW_NAMES]
    listed = {file: file for files in concurrently(RemotePath.iterdir, crowded) for file in files}
    others = [pattern for pattern in patterns if pattern not in listed]
    if missing := next((x for x in others if names[x.parent] > _FEW_NAMES and not _MAGIC.search(x.key)), None):
        others = [missing]  # The caller stops at it.
    found = dict(zip(others, concurrently(_glob, others), strict=True))
    return [[listed[pattern]] if pattern in listed else found.get(pattern, []) for pattern in patterns]


def _glob(pattern: RemotePath) -> list[RemotePath]:
    return dataclasses.replace(pattern, key="").glob(pattern.key)


def check_indexable(flag: str, paths: Sequence[AnyPath], notices: list[str]) -> None:
    """Refuses URLs that each node would take hours to read through. A local set of that size gets a notice."""
    paths = [path for path in paths if path.suffix != ".bin"]  # Token ids bring their index.
    remote = [path for path in paths if isinstance(path, RemotePath)]
    if size := _excess(len(remote), sum(path.known.size for path in remote if path.known)):
        raise UserError(
            f"{flag}: the set is too large to index, with {size} at URLs such as {remote[0]}. Each node would read "
            "them before the first step. Pass --streaming, which opens shards as they are needed."
        )
    if size := _excess(len(paths), sum(x.stat().st_size for x in paths if isinstance(x, Path) and x.is_file())):
        notices.append(f"with {size}, the set takes long to index. --streaming starts without that")


def _excess(files: int, size: int) -> str | None:
    if files > limits.INDEXED_FILES:
        return f"{files:,} files"
    return f"{size >> 30:,} GiB in {files:,} files" if size > limits.INDEXED_BYTES else None


def version_of(path: RemotePath) -> str:
    """Returns what tells the object from its other versions. If the store does not say, nothing outlasts the run."""
    return path.status().version or _THIS_RUN


def with_local_copy(path: RemotePath, cache: Path) -> RemotePath:
    """Returns the path, to be read from a copy in the cache."""
    folder = cache / "copies" / name_for(path.scheme, path.host, path.key)
    copy = folder / name_for(path.status().size, version_of(path))
    with one_at_a_time(folder / "lock"):
        if not copy.exists():
            with cache_file(copy) as file:
                path.copy_to(file)
    return dataclasses.replace(path, copy=copy)
