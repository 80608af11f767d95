"""Finds the data files that a path stands for."""

import glob
from collections.abc import Sequence
from pathlib import Path

from megamm.data.sources.containers.energon import Shard, energon_shards, is_energon
from megamm.data.sources.containers.folders import Folder, read_folder
from megamm.data.sources.local_paths import expand_braces
from megamm.data.sources.mixture_files import is_metadataset
from megamm.data.sources.mixture_files.part import Part
from megamm.errors import UserError


class NoData(UserError):
    """A path names no file on this machine."""

    def __init__(self, flag: str, pattern: str) -> None:
        super().__init__(flag, pattern)
        self.flag, self.pattern = flag, pattern

    def __str__(self) -> str:
        return (
            f"{self.flag}: no data file at {self.pattern}. Give a JSON, Parquet, Arrow, tar, CSV or xlsx file, a "
            "folder of them or a glob."
        )


def find_shards(flag: str, part: Part, notices: list[str]) -> list[Shard]:
    """Returns the part's files; only Energon's may have none. What a folder leaves out is added to `notices`."""
    shards = []
    for pattern in part.paths:
        if (path := Path(pattern)).is_file():
            shards.append(Shard(path))
        elif is_energon(path):
            shards += energon_shards(path, part.split, part.dataset_config, part.split_config)
        else:
            files = _in_folder(flag, path, part.split, notices) if path.is_dir() else _matches(flag, str(path))
            if not files:
                raise NoData(flag, pattern)
            shards += map(Shard, files)
    return shards


def has_split(path: Path, split: str) -> bool:
    """Returns whether the path may bring this split itself."""
    if is_energon(path) or is_metadataset(path):
        return True
    return path.is_dir() and bool(read_folder(path).names_for(split))


def _in_folder(flag: str, path: Path, split: str, notices: list[str]) -> list[Path]:
    folder = read_folder(path)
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


def _splits(path: Path, folder: Folder) -> str:
    return ", ".join(f"{name} ({_listed(path, files)})" for name, files in list(folder.splits.items())[:10])


def _listed(folder: Path, files: Sequence[Path]) -> str:
    names = [str(file).removeprefix(f"{folder}/") for file in files[:3]]
    return ", ".join(names) + (f" and {len(files) - 3:,} more" if len(files) > 3 else "")


def _matches(flag: str, pattern: str) -> list[Path]:
    try:
        globs = expand_braces(pattern)
    except UserError as error:
        raise UserError(f"{flag}: {error}") from None
    found = set[Path]()
    for one in globs:
        if not (names := glob.glob(one, recursive=True)):  # noqa: PTH207
            raise NoData(flag, one)
        found.update(map(Path, names))
    return sorted(file for file in found if file.is_file())
