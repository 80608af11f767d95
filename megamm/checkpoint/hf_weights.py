"""The safetensors files of a Hugging Face folder, and which tensor of the stock model each key is."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from megamm.errors import UserError
from megamm.parallel.pieces import Piece

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"


@dataclass(frozen=True)
class StoredTensor:
    key: str  # its name in the file
    file: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    name: str | None  # its name in the model; None if the model class has no such tensor


class HFWeights:
    def __init__(self, folder: Path, skeleton: Any) -> None:
        self.folder = folder
        self._expected = model_tensors(skeleton)
        to_name = _renaming(skeleton)
        self.tensors = [
            StoredTensor(key, file, shape, dtype, to_name(key))
            for file in _files(folder)
            for key, shape, dtype in _read_header(folder / file)
        ]
        self._by_name = {tensor.name: tensor for tensor in self.tensors if tensor.name is not None}

    def check(self) -> None:
        if missing := [name for name in self._expected if name not in self._by_name]:
            raise UserError(
                f"{self.folder} lacks {len(missing)} of the model's tensors: {listing(missing)}. "
                "Check that its config.json belongs to its weights."
            )
        for tensor in self.tensors:
            if tensor.name is None:
                continue
            if tensor.shape != (shape := tuple(self._expected[tensor.name].shape)):
                raise UserError(
                    f"{self.folder / tensor.file}: {tensor.key} has shape {tensor.shape}, but config.json "
                    f"gives {shape}. Use the config that belongs to the weights."
                )
            self._check_tie(tensor, self._by_name[tensor.name])

    def load_into(self, pieces: Mapping[str, Piece]) -> None:
        """Reads only the boxes that `pieces` cover."""
        for name, piece in pieces.items():
            if piece.data.numel():
                piece.data.copy_(self.read(self._by_name[name], piece.box))

    def read(self, tensor: StoredTensor, box: tuple[slice, ...] = ()) -> torch.Tensor:
        # Opened per tensor: the pages of a file that stays mapped would add up in this process's memory.
        with safe_open(self.folder / tensor.file, framework="pt") as file:
            return file.get_slice(tensor.key)[box] if box else file.get_tensor(tensor.key)

    def _check_tie(self, tensor: StoredTensor, twin: StoredTensor) -> None:
        rows = (slice(0, 64),)
        if tensor is not twin and not torch.equal(self.read(tensor, rows), self.read(twin, rows)):
            raise UserError(
                f"{self.folder}: config.json ties {tensor.key} to {twin.key}, but their values differ. "
                "Set tie_word_embeddings to false there."
            )


def model_tensors(skeleton: Any) -> dict[str, torch.Tensor]:
    """The tensors that a checkpoint holds. Tied ones appear once, under their first name."""
    tensors = skeleton.state_dict(keep_vars=True)
    return {name: tensors[name] for name in _first_names(tensors).values()}


def listing(names: list[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")


def _first_names(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}


def _renaming(skeleton: Any) -> Any:
    """Published files use older names than the classes do. transformers knows the difference."""
    tensors = skeleton.state_dict(keep_vars=True)
    names = _first_names(tensors)
    rules = [rule for rule in get_model_conversion_mapping(skeleton) if isinstance(rule, WeightRenaming)]

    def to_name(key: str) -> str | None:
        renamed, _ = rename_source_key(key, rules, [], skeleton.base_model_prefix, tensors)
        return names.get(renamed) or names.get(key)

    return to_name


def _files(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).is_file():
        return [SINGLE_FILE]
    try:
        files = sorted(set(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values()))
    except FileNotFoundError:
        raise UserError(
            f"{folder} has no {SINGLE_FILE} and no {INDEX_FILE}. Save the model as safetensors: "
            "pickled weights are never read."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder / INDEX_FILE} is damaged ({error!r}). Restore it.") from None
    if outside := [file for file in files if Path(file).name != file]:
        raise UserError(f"{folder / INDEX_FILE} names {outside[0]}, which is outside its folder. Fix it.")
    return files


def _read_header(path: Path) -> list[tuple[str, tuple[int, ...], str]]:
    try:
        with safe_open(path, framework="pt") as file:
            slices = {key: file.get_slice(key) for key in file.offset_keys()}
            return [(key, tuple(part.get_shape()), part.get_dtype()) for key, part in slices.items()]
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} cannot be read ({error}). Download or copy it again.") from None
