"""Turns a folder or a Hub name into a folder on this machine, downloading only the files that are asked for.

A name may be pinned to a commit, as `org/model@commit`. No name on the Hub has that sign.
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, OfflineModeIsEnabled, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import tqdm

from megamm.errors import UserError
from megamm.hf.safetensors_folder import ADAPTER_CONFIG, ADAPTER_FILE, INDEX_FILE, PREDICTOR_PATH, weight_files

VOICES = "spk_dict.pt"  # A model that speaks does not load without it. It is copied, and never unpickled.
DESCRIPTION = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", VOICES]  # all of a model but its weights
_WEIGHTS = ["model*.safetensors", PREDICTOR_PATH, INDEX_FILE, "config.json"]  # The last two say how to read them.
_PINNED = re.compile(r"([\w.-]+(?:/[\w.-]+)?)@([0-9a-f]{40})")
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN, on every node"


def is_folder(name: str) -> bool:
    return Path(name).expanduser().is_dir()


def split_commit(address: str) -> tuple[str, str | None]:
    """Returns the name, and the commit that it is pinned to."""
    pinned = _PINNED.fullmatch(address)
    if pinned is None or is_folder(address):
        return address, None
    return pinned[1], pinned[2]


def pinned(name: str, folder: Path) -> str:
    """Returns the address of the very files that were fetched into `folder`, wherever the Hub's branches move."""
    if is_folder(name):
        return name
    return f"{split_commit(name)[0]}@{folder.name}"  # The Hub's cache names a snapshot for its commit.


def fetch_description(name: str, revision: str | None = None) -> Path:
    if revision is not None and is_folder(name):
        raise UserError(f"--hf-revision is for a model on the Hub, and {name} is a folder. Remove the flag.")
    return _locate(name, DESCRIPTION, revision)


def fetch_weights(name: str) -> Path:
    """Downloads the weights if they are not here yet. Everything else is checked before that."""
    folder = _locate(name, _WEIGHTS)
    if is_folder(name) or not (folder / INDEX_FILE).is_file():
        return folder
    # Some releases name their files otherwise, as layers-0.safetensors.
    others = [file for file in weight_files(folder) if file.endswith(".safetensors") and not (folder / file).is_file()]
    return _locate(pinned(name, folder), [*_WEIGHTS, *others]) if others else folder


def fetch_model(name: str) -> Path:
    return _locate(name, DESCRIPTION + _WEIGHTS)


def fetch_subfolder(name: str, subfolder: str, files: Sequence[str] = (*DESCRIPTION, *_WEIGHTS)) -> Path:
    """Returns the place of a model within another's folder. Where there is none, that path does not exist."""
    patterns = ["config.json", *(f"{subfolder}/{file}" for file in files)]  # With no file there would be no snapshot.
    return _locate(name, patterns, ignored=f"{subfolder}/*/*") / subfolder


def fetch_adapter(name: str) -> Path:
    folder = _locate(name, [ADAPTER_CONFIG, ADAPTER_FILE])
    if not (folder / ADAPTER_FILE).is_file():
        raise UserError(f"{name} has no {ADAPTER_FILE}. Save the adapter with PEFT: pickled weights are never read.")
    return folder


def find_locally(name: str) -> Path | None:
    """Returns the folder, or the Hub's cache of the name. Nothing is downloaded."""
    if is_folder(name):
        return Path(name).expanduser()
    try:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json")
    except ValueError:  # a path, and no name
        return None
    return Path(config).parent if isinstance(config, str) else None


class _Silent(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "disable": True})


def _snapshot(name: str, **options: Any) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, **options))
    except OfflineModeIsEnabled:  # huggingface_hub 1 asks for a commit's list of files even if it has the files.
        return Path(huggingface_hub.snapshot_download(name, **options, local_files_only=True))


def _locate(address: str, patterns: list[str], revision: str | None = None, ignored: str = "*/*") -> Path:
    if is_folder(address):
        return Path(address).expanduser()
    name, commit = split_commit(address)
    revision = commit or revision
    bars = None if _WEIGHTS[0] in patterns and sys.stderr.isatty() else _Silent
    subfolders = "model*/*" if patterns == _WEIGHTS else ignored  # A pattern's star also matches a slash.
    try:
        return _snapshot(
            name, revision=revision, allow_patterns=patterns, ignore_patterns=[subfolders], tqdm_class=bars
        )
    except GatedRepoError:
        raise UserError(f"{name} is gated. Accept its terms on its page on the Hub, and {_LOG_IN}.") from None
    except RevisionNotFoundError:
        raise UserError(f"{name} has no revision {revision}. Give --hf-revision a branch, a tag or a commit.") from None
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        at = f" at revision {revision}" if revision else ""
        private = f" If it is private, {_LOG_IN}." if isinstance(error, RepositoryNotFoundError) else ""
        raise UserError(
            f"{name} is neither a folder nor a model that could be fetched from the Hub{at} ({reason}). "
            f"Check the name, or download the model and give its folder.{private}"
        ) from None
