"""Finds a draft's tensors and its config: in a checkpoint, an export, a model's own subfolder, or a bare file."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megamm.checkpoint.manifest import DRAFT_CONFIG
from megamm.checkpoint.megatron_checkpoint import Checkpoint
from megamm.errors import UserError
from megamm.families.skeleton import DecoderSizes
from megamm.hf.hub import fetch_description, fetch_model, fetch_subfolder, is_folder
from megamm.hf.safetensors_folder import INDEX_FILE, SINGLE_FILE, SafetensorsFolder
from megamm.hf.source import HFSource
from megamm.hf.store import Entry, TensorStore
from megamm.objectives.drafts.published_formats import is_draft_config, own_name, spec_of
from megamm.objectives.drafts.spec import DraftSpec

SUBFOLDER = "dflash"  # where a model is published with its draft, as HunyuanOCR is
_CONFIG = "config.json"
_EXPORTED = "Give an exported draft, as `megamm export` makes from a checkpoint."


@dataclass(frozen=True)
class StoredDraft:
    store: TensorStore
    sizes: DecoderSizes
    spec: DraftSpec | None = None  # None where no config was found
    made_for_layers: int | None = None  # of the target, if its config says
    borrowed_config: Path | None = None  # that of the target's published draft, in place of one of its own

    @property
    def entries(self) -> dict[str, Entry]:
        """The stored tensors, by z-lab's names."""
        return _entries(self.store)


def open_draft(flag: str, given: str | Checkpoint, target: HFSource) -> StoredDraft:
    if isinstance(given, Checkpoint):
        path = given.description / DRAFT_CONFIG
        stored = _described(flag, given, path, _read(flag, path), target)
    else:
        stored = _open_files(flag, *_locate(flag, given), target)
    if (hidden := stored.sizes.hidden) != (wanted := target.architecture.sizes.hidden):
        raise UserError(
            f"{flag}: the draft in {stored.store.folder} has hidden size {hidden}, and --hf-model {wanted}. "
            "Use the target that it was made for."
        )
    return stored


def _locate(flag: str, given: str) -> tuple[Path, str | None]:
    """Returns the draft's folder, and the name of its file if that was given."""
    if (path := Path(given).expanduser()).is_file():
        if path.suffix != ".safetensors":
            raise UserError(f"{flag}: {path} is no .safetensors file, and pickles are never read. {_EXPORTED}")
        return path.parent, path.name
    if not is_folder(given) and (parts := re.fullmatch(r"(\w[\w.-]*/[\w.@-]+)/([\w./-]+?)/?", given)):
        return fetch_subfolder(parts[1], parts[2]), None
    if not is_draft_config(_read(flag, fetch_description(given) / _CONFIG)) and _published_config(given):
        return fetch_subfolder(given, SUBFOLDER), None
    return fetch_model(given), None


def _published_config(model: str) -> Path | None:
    path = fetch_subfolder(model, SUBFOLDER, [_CONFIG]) / _CONFIG
    return path if path.is_file() else None


def _open_files(flag: str, folder: Path, file: str | None, target: HFSource) -> StoredDraft:
    path = folder / _CONFIG
    if is_draft_config(config := _read(flag, path)):
        return _described(flag, SafetensorsFolder(folder, file), path, config, target)
    # HunyuanOCR's trainer leaves tensors without a config, or beside the target's.
    has_tensors = file or (folder / SINGLE_FILE).is_file() or (folder / INDEX_FILE).is_file()
    store = SafetensorsFolder(folder, file) if has_tensors else None
    if store is None or (sizes := _sizes_of(_entries(store), target.architecture.sizes)) is None:
        raise UserError(
            f"{flag}: {path} is not a DFlash draft's config, and {folder / (file or '')} does not hold a draft's "
            f"tensors, such as fc.weight. {_EXPORTED}"
        )
    if (borrowed := _published_config(target.address)) is None:
        return StoredDraft(store, sizes)
    trained = {"num_hidden_layers": sizes.layers}  # That trainer changes these two in the published config.
    if isinstance(config, dict) and "block_size" in config:
        trained["block_size"] = config["block_size"]
    published = _read(flag, borrowed)
    if is_draft_config(published):
        published = published | {"dflash_config": (published.get("dflash_config") or {}) | trained}
    stored = _described(flag, store, borrowed, published, target)
    return StoredDraft(store, stored.sizes, stored.spec, stored.made_for_layers, borrowed)


def _described(flag: str, store: TensorStore, path: Path, config: Any, target: HFSource) -> StoredDraft:
    try:
        spec = spec_of(config, target.architecture.sizes)
    except UserError as error:
        raise UserError(f"{flag}: {path} {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{flag}: {path} is not a DFlash draft's config ({cause}). {_EXPORTED}") from None
    return StoredDraft(store, spec.sizes, spec, config.get("num_target_layers"))


def _read(flag: str, path: Path) -> Any:
    """Returns an empty config where there is no file."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise UserError(f"{flag}: {path} is not a DFlash draft's config ({error}). {_EXPORTED}") from None


def _entries(store: TensorStore) -> dict[str, Entry]:
    return {own_name(entry.key): entry for entry in store.entries}


def _sizes_of(entries: dict[str, Entry], target: DecoderSizes) -> DecoderSizes | None:
    """Returns the sizes that the tensors' shapes give, or None if they are not a draft's."""
    try:
        hidden, _ = entries["fc.weight"].shape
        names = ("mlp.up_proj", "self_attn.q_proj", "self_attn.k_proj", "self_attn.q_norm")
        inner, queries, keys, width = (entries[f"layers.0.{name}.weight"].shape[0] for name in names)
    except (LookupError, ValueError):
        return None
    layers = len({key.split(".")[1] for key in entries if key.startswith("layers.")})
    return DecoderSizes(layers, hidden, inner, queries // width, keys // width, width, target.vocabulary)
