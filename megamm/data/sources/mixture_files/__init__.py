"""Files in which other trainers list their data, read with the meaning that each trainer gives them."""

import itertools
from collections.abc import Iterator

from megamm.data import limits
from megamm.data.sources.mixture_files.internvl import load_meta, read_internvl
from megamm.data.sources.mixture_files.llava import read_llava
from megamm.data.sources.mixture_files.metadataset import read_metadataset
from megamm.data.sources.mixture_files.part import MixtureFile, Part
from megamm.data.sources.mixture_files.veomni import read_veomni
from megamm.data.sources.yaml_text import load_mapping
from megamm.storage import AnyPath


def read_mixture(path: AnyPath, split: str, media_root: AnyPath | None, notices: list[str]) -> list[Part] | None:
    """Returns the parts that give rows: None if the path is no mixture file, and none if it lacks the split."""
    file = MixtureFile(path, notices)
    if not path.is_file() or (reading := _reading(file, split, media_root)) is None:
        return None
    parts = list(itertools.islice(reading, limits.MIXTURE_PARTS + 1))
    if len(parts) > limits.MIXTURE_PARTS:
        raise file.error(f"it has more than {limits.MIXTURE_PARTS:,} parts. Join some into folders.")
    used = [part for part in parts if part.weight != 0 and part.repeats != 0]
    if parts and not used:
        raise file.error("each of its parts has a weight or repeats of 0. Raise one.")
    return used


def is_metadataset(path: AnyPath) -> bool:
    """Returns whether the file is a mixture of Energon's, the only kind that has splits of its own."""
    return path.is_file() and _is_yaml(path) and "splits" in load_mapping(path)


def _reading(file: MixtureFile, split: str, media_root: AnyPath | None) -> Iterator[Part] | None:
    if not _is_yaml(file.path):
        meta = load_meta(file.path)
        return None if meta is None else read_internvl(file, meta, split, media_root)
    content = load_mapping(file.path)
    if "splits" in content:
        return read_metadataset(file, content, split)
    if "datasets" in content:
        return read_llava(file, content, split, media_root)
    if "sources" in content:
        return read_veomni(file, content, split)
    raise file.error(
        "it is no mixture of LLaVA-OneVision (`datasets`), VeOmni (`sources`) or Energon (`splits`). "
        "Give a file of flags with --config."
    )


def _is_yaml(path: AnyPath) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")
