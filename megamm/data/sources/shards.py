"""Finds the data files that a path stands for."""

import contextlib
import dataclasses
import functools
import glob
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from megamm.data.sources.containers.energon import Shard, energon_shards, is_energon
from megamm.data.sources.containers.folders import Folder, read_folder
from megamm.data.sources.containers.split_names import is_only_split, split_of
from megamm.data.sources.containers.token_rows import without_indexes
from megamm.data.sources.hub_sets import HubSet, data_path, hub_set
from megamm.data.sources.local_paths import expand_braces
from megamm.data.sources.mixture_files import is_metadataset
from megamm.data.sources.mixture_files.part import Part
from megamm.data.sources.remote_shards import remote_matches
from megamm.errors import UserError
from megamm.storage import ABSENT, AnyPath, Missing, RemotePath, is_url

_remembered: list[Callable[[AnyPath], Folder]] = []


class NoData(UserError):
    """A path names no file on this machine."""

    def __init__(self, flag: str, pattern: str) -> None:
        super().__init__(flag, pattern)
        self.flag, self.pattern = flag, pattern

    def __str__(self) -> str:
        return (
            f"{self.flag}: no data file at {self.pattern}. Give a JSON, Parquet, Arrow, tar, CSV, xlsx or .bin file, "
            "a folder of them or a glob."
        )


@contextlib.contextmanager
def reading_folders_once() -> Iterator[None]:
    """Within the block, a folder is not listed again for each of its splits. In a bucket, that can take seconds."""
    _remembered.append(functools.cache(read_folder))
    try:
        yield
    finally:
        _remembered.pop()


def _read_folder(path: AnyPath) -> Folder:
    return _remembered[-1](path) if _remembered else read_folder(path)


def find_shards(flag: str, part: Part, notices: list[str]) -> list[Shard]:
    """Returns the part's files; only Energon's may have none. What a folder leaves out is added to `notices`."""
    shards: list[Shard] = []
    for pattern in part.paths:
        if named := hub_set(pattern):
            shards += map(Shard, _on_hub(flag, named, part.split, notices))
        elif (path := looked_up(pattern)).is_file():
            shards += map(Shard, without_indexes([path]))
        elif tokens := _with_prefix(path):
            shards.append(Shard(tokens))
        elif path.is_dir() and is_energon(path):
            shards += energon_shards(path, part.split, part.dataset_config, part.split_config)
        else:
            files = _in_folder(flag, path, part.split, notices) if path.is_dir() else _matches(flag, str(path))
            if not files:
                raise NoData(flag, pattern)
            shards += map(Shard, without_indexes(files))
    return shards


def _with_prefix(path: AnyPath) -> AnyPath | None:
    """Megatron's users name a `.bin` and its `.idx` by what comes before the suffix."""
    if path.is_dir() or re.search(r"[*{]", str(path)):
        return None
    tokens = path.with_name(f"{path.name}.bin")
    return tokens if tokens.is_file() else None


def looked_up(pattern: str) -> AnyPath:
    """Returns the path. A URL has its status with it, so that asking what it is takes no further request."""
    path = data_path(pattern)
    if isinstance(path, Path):
        return path
    if path.can_list or not re.search(r"[*{]", path.key):  # A web server may answer a pattern with any error.
        with contextlib.suppress(Missing):
            return path.pinned()
    return dataclasses.replace(path, known=ABSENT)


def has_split(given: str | AnyPath, split: str) -> bool:
    """Returns whether the path may bring this split itself."""
    if named := hub_set(str(given)):
        return named.split is None and bool(read_folder(named.folder, named.subset).names_for(split))
    path = looked_up(str(given))
    if is_energon(path) or is_metadataset(path):
        return True
    return path.is_dir() and bool(_read_folder(path).names_for(split))


def _in_folder(flag: str, path: AnyPath, split: str, notices: list[str]) -> list[AnyPath]:
    folder = _read_folder(path)
    if folder.unread:
        notices.append(f"in {path}, these are not read unless given by name: {_listed(path, folder.unread)}")
    if not folder.splits:
        return folder.undivided
    (name, files), *others = folder.splits.items()
    if not others and not folder.names_for(split) and files and all(file.parent == path for file in files):
        notices.append(f"{path} has only a {name} split, which is taken as the {split} set")
        return files
    if len(names := folder.names_for(split)) != 1:
        raise UserError(
            f"{flag}: {path} has {'more than one' if names else 'no'} {split} split. It has {_splits(path, folder)}. "
            "Give the subfolder that you want, or its files by a quoted glob."
        )
    if split == "train" and len(folder.splits) > 1:
        notices.append(f"{path} has {_splits(path, folder)}. Only {names[0]} is taken for training")
    elif others and not folder.names_for("train"):  # No training flag lists this folder's splits.
        notices.append(f"{path} has {_splits(path, folder)}. Only {names[0]} is taken")
    return folder.splits[names[0]]


def _on_hub(flag: str, named: HubSet, split: str, notices: list[str]) -> list[AnyPath]:
    path = named.folder
    folder = read_folder(path, named.subset)
    if not (folder.splits or folder.undivided):
        raise NoData(flag, str(path))
    folder.splits = folder.splits or {"train": folder.undivided}
    if named.split in folder.splits:
        names = [named.split]
    elif named.split and not is_only_split(named.split):
        names = []
    else:  # A split that only the files' names show has megamm's name, such as valid for validation.
        names = folder.names_for(split_of(named.split or split) or split)
    if len(names) != 1 or not folder.splits[names[0]]:
        raise UserError(
            f"{flag}: {named.name} has {'more than one' if names[1:] else 'no'} {named.split or split} split. It has "
            f"{_splits(path, folder)}. Name one, as in {named.name}:{named.subset or ''}:{next(iter(folder.splits))}."
        )
    if folder.unread:
        notices.append(f"in {named.name}, these are not read: {_listed(path, folder.unread)}")
    if split == "train" and not named.split and len(folder.splits) > 1:
        notices.append(f"{named.name} has {_splits(path, folder)}. Only {names[0]} is taken for training")
    return folder.splits[names[0]]


def _splits(path: AnyPath, folder: Folder) -> str:
    return ", ".join(f"{name} ({_listed(path, files)})" for name, files in list(folder.splits.items())[:10])


def _listed(folder: AnyPath, files: Sequence[AnyPath]) -> str:
    names = [str(file).removeprefix(f"{folder}/") for file in files[:3]]
    return ", ".join(names) + (f" and {len(files) - 3:,} more" if len(files) > 3 else "")


def _matches(flag: str, pattern: str) -> Sequence[AnyPath]:
    try:
        globs = expand_braces(pattern)
    except UserError as error:
        raise UserError(f"{flag}: {error}") from None
    if is_url(pattern):
        matches = remote_matches([RemotePath.parse(one) for one in globs])
        if missing := [one for one, files in zip(globs, matches, strict=True) if not files]:
            raise NoData(flag, missing[0])
        files = {file for some in matches for file in some if not (file.known and file.known.is_folder)}
        return sorted(files, key=lambda file: file.parts)
    found = set[Path]()
    for one in globs:
        if not (names := glob.glob(one, recursive=True)):  # noqa: PTH207
            raise NoData(flag, one)
        found.update(map(Path, names))
    return sorted(file for file in found if file.is_file())
