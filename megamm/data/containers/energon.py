"""What the `.nv-meta` folder of an Energon dataset says about its shards."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from braceexpand import braceexpand

from megamm.errors import UserError

_META = ".nv-meta"
_PARTS = {"train": "train", "valid": "val", "test": "test"}


@dataclass(frozen=True)
class Shard:
    """A data file. Only Energon fills in the rest."""

    path: Path
    field_map: Mapping[str, str] = field(default_factory=dict)
    excluded: tuple[str, ...] = ()  # keys of samples


def is_energon(folder: Path) -> bool:
    return (folder.expanduser() / _META).is_dir()


def energon_shards(folder: Path, split: str) -> list[Shard]:
    dataset, splits = _load(folder / _META / "dataset.yaml"), _load(folder / _META / "split.yaml")
    if "sample_loader" in dataset:
        raise UserError(
            f"{folder / _META / 'dataset.yaml'} names a sample_loader, which is code that megamm does not run. "
            "Write a field_map, or give the tar files themselves."
        )
    try:
        names = _expanded(splits["split_parts"].get(_PARTS[split]))
        excluded = _expanded(splits.get("exclude"))
        field_map = {str(name): str(access) for name, access in (dataset.get("field_map") or {}).items()}
    except (KeyError, AttributeError, TypeError, ValueError):
        raise UserError(f"{folder / _META} has no valid split_parts or field_map. Run energon prepare again.") from None
    keys = {name: tuple(key[len(name) + 1 :] for key in excluded if key.startswith(f"{name}/")) for name in names}
    return [Shard(folder / name, field_map, keys[name]) for name in names if name not in excluded]


def _expanded(patterns: list[str] | None) -> list[str]:
    return [name for pattern in patterns or () for name in braceexpand(pattern)]


def _load(path: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(path.read_bytes()))
    except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
        raise UserError(f"{path} cannot be read ({error}). Run energon prepare again.") from None
