"""The weights that a run starts from, and finding them again for a checkpoint that holds only an adapter."""

import hashlib
import json
from pathlib import Path
from typing import Any

from megamm.checkpoint.downloads import local_model, url_of
from megamm.checkpoint.megatron_checkpoint import Checkpoint, find_checkpoint
from megamm.errors import UserError
from megamm.hf.hub import fetch_weights, is_folder, split_commit
from megamm.hf.quantized.folder import open_folder
from megamm.hf.store import TensorStore
from megamm.storage import RemotePath, as_path, is_url

Origin = Checkpoint | str | None  # a checkpoint, a Hugging Face folder or pinned name, or random weights


def open_store(origin: Origin) -> tuple[TensorStore | None, str | None]:
    """Returns the store, and the fingerprint of the Hugging Face weights that it is or that it was trained from."""
    if isinstance(origin, str):
        folder = open_folder(fetch_weights(origin))
        return folder, folder.fingerprint()
    return origin, origin.manifest["origin"]["fingerprint"] if origin else None


def address_of(origin: Origin) -> str | None:
    """Returns an address of the weights that is valid from any working folder."""
    if isinstance(origin, Checkpoint):
        return str(origin.folder.resolve())
    if origin and (url := url_of(origin)):
        return url
    return str(folder.resolve()) if origin and (folder := Path(origin).expanduser()).is_dir() else origin


def describe_hub_source(address: str, revision: str | None) -> dict[str, str | None] | None:
    """Returns a manifest's `origin.hub`: the name, `--hf-revision` and the commit that it meant. None for a folder."""
    name, commit = split_commit(address)
    return {"name": name, "revision": revision, "commit": commit} if commit else None


def revision_for(name: str, given: str | None, loaded: Checkpoint | None) -> str | None:
    """Returns the revision to fetch. A resumed run stays at its commit, unless `--hf-revision` now names another."""
    hub = loaded.manifest["origin"].get("hub") if loaded else None
    if hub and hub["name"] == name and given in (None, hub["revision"]) and not is_folder(name):
        return hub["commit"]
    return given


def describe_base(origin: Origin, fingerprint: str | None, seed: int) -> dict[str, Any]:
    """Returns a manifest's `base` or `reference`."""
    step = origin.iteration if isinstance(origin, Checkpoint) else None
    return {"weights": address_of(origin), "step": step, "identity": _identity(origin, fingerprint), "seed": seed}


def base_of(later: Checkpoint, moved: str | None, field: str = "base") -> Origin:
    """Finds the weights that a manifest's `base` or `reference` describes. `moved` is where the user says they are."""
    address, step = later.manifest[field]["weights"], later.manifest[field]["step"]
    if address is None:
        return None
    if moved and (step is None or not _is_there(address)):
        address = moved
    if (is_url(address) or Path(address).is_absolute()) and not _is_there(address):
        need = "holds only an adapter or a draft" if field == "base" else "needs the weights that its run began with"
        raise UserError(
            f"{later.folder} {need}, and its {field} {address} is not there. Say where it "
            "is now: with --hf-model, or in training with --pretrained-checkpoint if that gave it."
        )
    if address == moved and (found := find_checkpoint(as_path(address))) and found.is_adapter:
        return base_of(found, None)  # the adapter that this one started from
    found = find_checkpoint(as_path(address), step or None)
    return found or (str(local_model(as_path(address))) if is_url(address) else address)


def _is_there(address: str) -> bool:
    path = as_path(address)
    return path.is_dir() or (isinstance(path, RemotePath) and not path.can_list)


def check_base(later: Checkpoint, store: TensorStore | None, fingerprint: str | None, field: str = "base") -> None:
    if store and _identity(store, fingerprint) != later.manifest[field]["identity"]:
        use = f"the adapter in {later.folder} was trained on" if field == "base" else f"{later.folder} began with"
        raise UserError(
            f"{store.folder} does not hold the weights that {use}. Those were {later.manifest[field]['weights']}."
        )


def _identity(weights: object, fingerprint: str | None) -> str | None:
    """Returns what tells these weights from others. Two runs from one start share a fingerprint, but no checksums."""
    if isinstance(weights, Checkpoint) and weights.iteration:
        return hashlib.sha256(json.dumps(weights.manifest["files"], sort_keys=True).encode()).hexdigest()
    return fingerprint
