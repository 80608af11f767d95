"""A data set by its name on the Hub, as org/name@revision:subset:split. It is read at one commit, as hf:// URLs."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import huggingface_hub
import torch.distributed as dist
from huggingface_hub import errors

from megamm.errors import UserError
from megamm.parallel.agreement import gather_objects
from megamm.storage import AnyPath, Missing, RemotePath, StoreError, as_path
from megamm.storage.clients import HUB_KEYS
from megamm.storage.retries import retried, silence

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?(?::([^:/]*))?(?::([\w.-]+))?")
_FILE = re.compile(
    r".*\.(jsonl?|ndjson|parquet|arrow|feather|tar|tgz|gz|csv|tsv|xlsx|txt|ya?ml|bin|idx)", re.IGNORECASE
)
_KEY = re.compile(r"([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(/.*)?")  # of hf://datasets/

_commits: dict[str, str] = {}  # by name@revision


class HubSet(NamedTuple):
    name: str
    revision: str | None
    subset: str | None
    split: str | None

    @property
    def folder(self) -> RemotePath:
        return RemotePath("hf", "datasets", f"{self.name}@{_commit(self.name, self.revision)}")


def hub_set(text: str) -> HubSet | None:
    """Returns what a name stands for. Whatever could be a path on this machine is one."""
    if not (found := _NAME.fullmatch(text)) or _FILE.fullmatch(text) or Path(text.partition("/")[0]).exists():
        return None
    return HubSet(found[1], found[2], found[3] or None, found[4])


def data_path(given: str | AnyPath) -> AnyPath:
    """Does as `as_path`, and ties a path in a data set on the Hub to the set's commit."""
    path = as_path(given)
    if isinstance(path, RemotePath) and path.parts[0] == "hf://datasets" and (found := _KEY.fullmatch(path.key)):
        folder = HubSet(found[1], found[2] and unquote(found[2]), None, None).folder
        return dataclasses.replace(path, key=folder.key + (found[3] or ""))
    return path


def agreed_commits(group: dist.ProcessGroup) -> dict[str, str]:
    """Returns the commit of each name@revision that has been looked up, for a checkpoint. Every rank must call it."""
    first, *others = gather_objects(_commits, group)
    if moved := [key for other in others for key in first if other.get(key, first[key]) != first[key]]:
        raise UserError(f"the ranks see the data set {moved[0]} at different commits. Give one after the @.")
    return dict(_commits)


def keep_commits(earlier: Mapping[str, str]) -> None:
    """Starts a run. One that resumes stays at its checkpoint's commits, wherever the branches have moved."""
    _commits.clear()
    _commits.update(earlier)


def _commit(name: str, revision: str | None) -> str:
    if revision and revision in _commits.values():
        return revision

    def look_up() -> str:
        try:
            return str(huggingface_hub.HfApi().dataset_info(name, revision=revision, timeout=silence()).sha)
        except errors.RevisionNotFoundError:
            raise Missing(
                f"the data set {name} has no revision {revision}. Give a branch, a tag or a commit."
            ) from None
        except errors.GatedRepoError:
            raise
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise Missing(
                f"no data file at {name}, and the Hub has no data set of that name that you may see. Check the name. "
                f"If it is private: {HUB_KEYS}"
            ) from None
        except Exception as error:
            if type(error).__name__ != "ConnectError" and not isinstance(error, errors.OfflineModeIsEnabled):
                raise
            # More likely a mistyped path on a machine without a network, which should not wait.
            raise StoreError(
                f"no data file at {name}, and the Hub cannot be asked for a data set of that name ({error}). Check "
                "the path, or HF_ENDPOINT and the network."
            ) from None

    key = f"{name}@{revision or 'main'}"
    if key not in _commits:
        _commits[key] = retried(f"the data set {name}", HUB_KEYS, look_up)
    return _commits[key]
