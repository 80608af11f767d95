"""Where each tensor of an assembled model comes from. One is in memory at a time."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from megamm.checkpoint.weights.random_init import random_tensor
from megamm.checkpoint.weights.whole import Weights
from megamm.errors import UserError
from megamm.families import family_for
from megamm.families.assembly.design import Design
from megamm.families.skeleton import build_skeleton
from megamm.hf.added_tokens import with_vocabulary
from megamm.hf.safetensors_folder import SINGLE_FILE, in_shards, write_safetensors
from megamm.hf.source import HFSource
from megamm.hf.store import DTYPE_NAMES, DTYPES, Entry, TensorStore
from megamm.parallel.pieces import Piece


class _Pending(NamedTuple):
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]


class Tensors:
    """What is carried over keeps its dtype. What is new has the config's."""

    def __init__(self, design: Design, seed: int) -> None:
        self._design, self._family, self._dtype = design, family_for(design.config), design.config.dtype
        skeleton = build_skeleton(design.config)
        self._shapes = {name: tensor.shape for name, tensor in skeleton.state_dict().items()}
        if design.config.tie_word_embeddings:
            del self._shapes[f"{self._family.head}.weight"]
        self._pending = {
            name: _Pending(self._dtype, functools.partial(random_tensor, skeleton, seed, name))
            for name in self._names_of("projector")
        }

    def take_tower(self, store: TensorStore) -> None:
        design, entries = self._design, {entry.key: entry for entry in store.entries}
        found = [key for key in entries if f".{key}".endswith(f".{design.landmark}")]
        if len(found) != 1:
            raise UserError(f"its weights have {len(found)} tensors named {design.landmark}. Use a model with one.")
        component = "audio" if "audio" in self._family.components else "vision"
        (path,) = self._family.components[component]

        def read(inner: str, key: str) -> torch.Tensor:
            return design.carry(inner, store.read(key))

        for name in self._names_of(component):
            inner = name.removeprefix(f"{path}.")
            key = found[0].removesuffix(design.landmark) + inner
            if key not in entries:
                raise UserError(f"its weights lack {key}. Use a complete model.")
            if design.carry(inner, torch.empty(entries[key].shape, device="meta")).shape != self._shapes[name]:
                raise UserError(f"{key} has shape {entries[key].shape}. Use the config that belongs to the weights.")
            self._pending[name] = _Pending(DTYPES[entries[key].dtype], functools.partial(read, inner, key))

    def take_language(self, source: HFSource, store: TensorStore) -> list[str]:
        """Returns the keys of the stored tensors that the language model's class has no place for."""
        size = self._design.config.text_config.vocab_size
        added = tuple(range(source.architecture.sizes.vocabulary, size))
        grown = dataclasses.replace(source.architecture, config=with_vocabulary(source.config, size), added_rows=added)
        weights = Weights(store, grown, seed=0)
        dtypes = {
            weights.placements[e.key].name: DTYPES[e.dtype] for e in weights.entries if e.key in weights.placements
        }
        if weights.missing:
            raise UserError(f"its weights lack {min(weights.missing)}. Use a complete model.")
        weights.check(allow_unexpected=True)

        for name in self._names_of("language"):
            old, shape = source.family.decoder + name.removeprefix(self._family.decoder), self._shapes[name]
            if name == f"{self._family.head}.weight":
                old = f"{source.family.head}.weight"
            if old not in dtypes and name.endswith(self._design.zeros):
                self._pending[name] = _Pending(self._dtype, functools.partial(torch.zeros, shape))
            else:
                self._pending[name] = _Pending(dtypes[old], functools.partial(_whole, weights, old, shape, dtypes[old]))
        return weights.unmodelled

    def write(self, folder: Path) -> None:
        entries = []
        for name, shape in self._shapes.items():
            stored = (shape[0], shape[2], shape[1]) if self._is_transposed(name) else tuple(shape)
            entries.append(Entry(name, SINGLE_FILE, stored, DTYPE_NAMES[self._pending[name].dtype]))
        write_safetensors(folder, in_shards(entries), map(self._stored, self._shapes))

    def _stored(self, name: str) -> torch.Tensor:
        tensor = self._pending[name].read()
        return tensor.mT if self._is_transposed(name) else tensor

    def _is_transposed(self, name: str) -> bool:
        """transformers tells the two layouts of experts apart by their shape, so it takes square ones as they are."""
        shape = self._shapes[name]
        return self._design.transposes_experts and ".experts." in name and shape[1] != shape[2]

    def _names_of(self, component: str) -> list[str]:
        return [name for name in self._shapes if self._family.component_of(name) == component]


def _whole(weights: Weights, name: str, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """Reads a tensor as the model holds it, also where the files hold its experts one by one."""
    whole = Piece(torch.empty(shape, dtype=dtype), tuple(slice(0, size) for size in shape), tuple(shape))
    for key, (piece,) in weights.by_key({name: [whole]}).items():
        piece.data.copy_(weights.read(key, piece.box))
    return whole.data
