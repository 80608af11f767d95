"""What the `.nv-meta` folder of an Energon dataset says about its shards."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from megamm.data import limits
from megamm.data.sources.local_paths import count_names, expand_braces
from megamm.data.sources.yaml_text import load_mapping
from megamm.errors import UserError
from megamm.storage import AnyPath

_META = ".nv-meta"
PARTS = {"train": "train", "valid": "val", "test": "test"}  # Energon's names for the splits


@dataclass(frozen=True)
class Shard:
    """A data file. Only Energon fills in the rest."""

    path: AnyPath
    field_map: Mapping[str, str] = field(default_factory=dict)
    excluded: tuple[str, ...] = ()  # keys of samples


def is_energon(folder: AnyPath) -> bool:
    return (folder / _META).is_dir()


def energon_shards(folder: AnyPath, split: str, dataset_config: str, split_config: str) -> list[Shard]:
    """Returns the shards of `split`, which is one of megamm's three or any name in the split config."""
    dataset, splits = load_mapping(folder / _META / dataset_config), load_mapping(folder / _META / split_config)
    if "sample_loader" in dataset:
        raise UserError(
            f"{folder / _META / dataset_config} names a sample_loader, which is code that megamm does not run. "
            "Write a field_map, or give the tar files themselves."
        )
    try:
        names = _expanded(splits["split_parts"].get(PARTS.get(split, split)), folder / _META / split_config)
        excluded = _expanded(splits.get("exclude"), folder / _META / split_config)
        field_map = {str(name): str(access) for name, access in (dataset.get("field_map") or {}).items()}
    except (KeyError, AttributeError, TypeError, ValueError):
        raise UserError(f"{folder / _META} has no valid split_parts or field_map. Run energon prepare again.") from None
    keys: dict[str, list[str]] = {name: [] for name in names}
    for entry in excluded:  # a shard, or shard/key, and both may have slashes
        for cut in (place for place, letter in enumerate(entry) if letter == "/"):
            keys.get(entry[:cut], []).append(entry[cut + 1 :])
    left_out = set(excluded)
    return [Shard(folder / name, field_map, tuple(keys[name])) for name in names if name not in left_out]


def _expanded(patterns: list[str] | None, path: AnyPath) -> list[str]:
    if sum(map(count_names, patterns or ())) > limits.BRACE_NAMES:
        raise UserError(f"{path}: its braces stand for more than {limits.BRACE_NAMES:,} names. Narrow their range.")
    return [name for pattern in patterns or () for name in expand_braces(pattern)]
