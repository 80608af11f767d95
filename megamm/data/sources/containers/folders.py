"""Which files of a folder are data, and to which split each belongs."""

import glob
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megamm.data.sources.containers.split_names import is_only_split, split_of
from megamm.data.sources.containers.token_rows import token_files
from megamm.data.sources.yaml_text import load_front_matter
from megamm.errors import UserError
from megamm.storage import AnyPath, RemotePath

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".feather", ".tar", ".tgz")
_SHEETS = (".csv", ".tsv", ".xlsx")
# What `datasets`, LLaMA-Factory and img2dataset keep beside the data.
_LISTINGS = re.compile(r"(dataset_infos?|dataset_dict|state|\d.*_stats)\.json|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}")


@dataclass
class Folder:
    """The data files of a folder. If nothing in it names a split, they are all `undivided`."""

    undivided: list[AnyPath] = field(default_factory=list)
    splits: dict[str, list[AnyPath]] = field(default_factory=dict)  # by the names that the folder gives them
    unread: list[AnyPath] = field(default_factory=list)  # sheets beside other data, which mostly list or score it

    def names_for(self, split: str) -> list[str]:
        """Returns the folder's names that could mean this split."""
        names = [name for name in self.splits if split_of(name) == split]
        return [name for name in names if is_only_split(name)] or names


def read_folder(folder: AnyPath, subset: str | None = None) -> Folder:
    """Finds a folder's data: by what it says of itself, or else by the files in it, or else by its subfolders."""
    if subset is not None and (declared := _from_card(folder, subset)):
        return declared
    if (files := _saved_files(folder)) is not None:
        return Folder(files)
    if (names := _listing(folder / "dataset_dict.json").get("splits")) and isinstance(names, list):
        return Folder(splits={str(name): _saved_split(folder / str(name)) for name in names})
    if declared := _from_card(folder):
        return declared
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    files, sheets = _data_files(entries, _SUFFIXES), _data_files(entries, _SHEETS)
    tokens = token_files(entries)
    if files:
        return _by_file_names(files, unread=sheets + tokens)
    if (folder / "data").is_dir() and ((inner := _files_below(folder / "data", _SUFFIXES)) or not sheets):
        return _by_paths(folder / "data", inner or _others_below(folder / "data"), unread=sheets + tokens)
    if sheets:
        return _by_file_names(sheets, unread=tokens)
    subfolders = [entry for entry in entries if entry.is_dir()]
    if named := [entry for entry in subfolders if split_of(entry.name)]:
        found = (file for entry in named for file in _files_below(entry, _SUFFIXES) or _others_below(entry))
        rest = (entry for entry in subfolders if entry not in named)
        others = [entry for entry in rest if _files_below(entry, (*_SUFFIXES, ".idx"))]
        return _by_paths(folder, list(found), unread=others + tokens)
    if described := _data_files(sorted(folder.glob("*/metadata.*")), _SUFFIXES + _SHEETS):
        return Folder(described, unread=tokens)
    return _by_file_names(tokens, unread=[])


def _data_files(entries: Iterable[AnyPath], suffixes: tuple[str, ...]) -> list[AnyPath]:
    """Returns the entries that are data. Excel keeps a lock named ~$book.xlsx while it has the book open."""
    found = [
        file
        for file in entries
        if (name := file.name.lower()).removesuffix(".gz").endswith(suffixes)
        and not (name.startswith((".", "~$")) or _LISTINGS.fullmatch(name))
        and file.is_file()
    ]
    tars = {file.with_suffix("") for file in found if file.suffix == ".tar"}  # img2dataset lists each again as Parquet
    return [file for file in found if not (file.suffix == ".parquet" and file.with_suffix("") in tars)]


def _files_below(folder: AnyPath, suffixes: tuple[str, ...]) -> list[AnyPath]:
    """Returns data files at any depth, but not below a folder that has some: there lie their media and side files."""
    try:
        entries: list[AnyPath] = sorted(folder.iterdir(), key=lambda entry: entry.name)
    except OSError:
        return []
    is_saved = any(entry.name == "state.json" for entry in entries)
    if files := (is_saved and _saved_files(folder)) or _data_files(entries, suffixes):
        return files
    inner = [x for x in entries if x.is_dir() and not x.name.startswith(".") and not _is_link(x)]
    return [file for entry in inner for file in _files_below(entry, suffixes)]


def _others_below(folder: AnyPath) -> list[AnyPath]:
    """Returns what counts as data only where there is no other: sheets, or else token ids."""
    return _files_below(folder, _SHEETS) or token_files(_files_below(folder, (".bin", ".idx")))


def _is_link(path: AnyPath) -> bool:
    return isinstance(path, Path) and path.is_symlink()


def _by_paths(folder: AnyPath, files: list[AnyPath], unread: list[AnyPath]) -> Folder:
    """Splits the files by the first subfolder on each path that names a split; if none does, by their own names."""
    splits: dict[str, list[AnyPath]] = {}
    for file in files:
        split = next(filter(None, map(split_of, file.parent.parts[len(folder.parts) :])), "")
        splits.setdefault(split, []).append(file)
    if splits.keys() <= {""}:
        return _by_file_names(files, unread)
    unread = [*unread, *splits.pop("", [])]
    return Folder(splits=splits, unread=unread)


def _by_file_names(files: list[AnyPath], unread: list[AnyPath]) -> Folder:
    """Splits by name; files with no split's word train. With none named for training, code_eval is just a name."""
    stems = {file: file.name.removesuffix(".gz").rpartition(".")[0] for file in files}
    has_train = any(split_of(stem) == "train" for stem in stems.values())
    has_train_shards = any(_shard_name(stem) == "train" for stem in stems.values())
    all_named = all(map(split_of, stems.values()))
    splits: dict[str, list[AnyPath]] = {}
    for file, stem in stems.items():
        split = split_of(stem) if has_train or all_named or is_only_split(stem) else None
        if has_train_shards and (name := _shard_name(stem)) and not is_only_split(name):
            split = name  # a split with a name of its own, such as unsupervised
        splits.setdefault(split or "train", []).append(file)
    return Folder(files, unread=unread) if len(splits) <= 1 else Folder(splits=splits, unread=unread)


def _shard_name(stem: str) -> str | None:
    return shard[1] if (shard := _SHARD.match(stem)) else None


def _listing(path: AnyPath) -> dict[str, Any]:
    """Reads a listing. Other programs use the same names, so broken JSON is an error only beside `datasets`' files."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except (ValueError, RecursionError):
        content = None
    if content is None and (path.name == "dataset_dict.json" or any(path.parent.glob("data-*.arrow"))):
        raise UserError(f"{path} is not valid JSON. Save the dataset again.")
    return content if isinstance(content, dict) else {}


def _saved_files(folder: AnyPath) -> list[AnyPath] | None:
    """Returns the files that a `save_to_disk` folder lists, without those that `map` left. None for other folders."""
    listed = _listing(folder / "state.json").get("_data_files")
    if not isinstance(listed, list) or not all(isinstance(item, Mapping) and "filename" in item for item in listed):
        return None
    return [folder / str(item["filename"]) for item in listed]


def _saved_split(folder: AnyPath) -> list[AnyPath]:
    if (files := _saved_files(folder)) is None:
        raise UserError(f"{folder} has no state.json, though dataset_dict.json lists it. Copy the dataset again.")
    return files


def _from_card(folder: AnyPath, subset: str | None = None) -> Folder | None:
    """Splits by the `configs` of a Hub dataset's README.md. Returns None if it has none whose files are here."""
    configs = load_front_matter(folder / "README.md", "configs")
    configs = configs if isinstance(configs, list) else []
    try:
        if subset is not None:
            known = [str(config.get("config_name", "default")) for config in configs] or ["default"]
            if subset not in known:
                raise UserError(f"{folder} has no subset {subset}. It has: {', '.join(known[:50])}.")
            configs = [config for config, name in zip(configs, known, strict=False) if name == subset]
        present = [(config, found) for config in configs if any((found := _config_splits(folder, config)).values())]
    except (LookupError, TypeError, AttributeError):
        raise UserError(
            f"{folder / 'README.md'} has `configs` that cannot be read. Give the files by a glob."
        ) from None
    defaults = [one for one in present if one[0].get("default") or one[0].get("config_name") == "default"]
    if len(chosen := defaults or present) > 1:
        names = ", ".join(str(config.get("config_name")) for config, _ in chosen[:20])
        is_on_hub = isinstance(folder, RemotePath) and folder.scheme == "hf"
        remedy = (
            "Name one, as in org/name:subset" if is_on_hub else "Give the subfolder or the files of each that you want"
        )
        raise UserError(f"{folder} has several subsets ({names}). {remedy}.")
    if not chosen:
        return None
    splits = chosen[0][1]
    return _by_paths(folder, splits[""], unread=[]) if "" in splits else Folder(splits=splits)


def _config_splits(folder: AnyPath, config: Mapping[str, Any]) -> dict[str, list[AnyPath]]:
    """Returns each split's files. Those of a config that gives only its folder stand under ""."""
    base, given = folder / config.get("data_dir", ""), config.get("data_files")
    if given is None:
        return {"": _files_below(base, _SUFFIXES) or _files_below(base, _SHEETS)} if "data_dir" in config else {}
    if isinstance(given, list) and all(isinstance(item, Mapping) for item in given):
        given = {item["split"]: item["path"] for item in given}
    splits = {}
    for name, patterns in (given if isinstance(given, Mapping) else {"train": given}).items():
        found = [file for one in ([patterns] if isinstance(patterns, str) else patterns) for file in _glob(base, one)]
        splits[str(name)] = _data_files(found, _SUFFIXES) or _data_files(found, _SHEETS)
    return splits


def _glob(base: AnyPath, pattern: str) -> Sequence[AnyPath]:
    if isinstance(base, RemotePath):
        return sorted(base.glob(pattern), key=lambda file: file.key)
    return [base / match for match in sorted(glob.glob(pattern, root_dir=base, recursive=True))]  # noqa: PTH207
