"""The weights that a run starts from: which stored key is which tensor of the stock model, and the rest."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key, revert_weight_conversion

from megamm.checkpoint.weights.converted import ConvertedStore
from megamm.checkpoint.weights.placement import Placement, place
from megamm.checkpoint.weights.random_init import random_tensor
from megamm.errors import UserError
from megamm.hf.added_tokens import GrownStore
from megamm.hf.safetensors_folder import SINGLE_FILE, in_shards
from megamm.hf.store import DTYPE_NAMES, DTYPES, Entry, TensorStore
from megamm.models.architecture import Architecture
from megamm.parallel.pieces import Piece

# Published files hold these beside the model: extra heads, speech output, and buffers of older releases.
_UNMODELLED = [r"(^|\.)mtp\.", r"^(talker|token2wav|code2wav)\.", r"\.position_ids$", r"rotary_emb\.inv_freq$"]
_HEAD = r"(^|\.)lm_head\.weight$"


class Weights:
    def __init__(
        self, store: TensorStore | None, architecture: Architecture, seed: int, fresh_rows: Collection[int] = ()
    ) -> None:
        """What `store` lacks is initialised from `seed`, and exported in the config's dtype.

        `fresh_rows` are the ids of added tokens that the stored weights have never seen.
        """
        self._architecture, self._seed = architecture, seed
        self._tensors = tensors = architecture.skeleton.state_dict(keep_vars=True)
        self._names, self._to_name = _first_names(tensors), renaming(architecture.skeleton, tensors)
        if store:
            store = ConvertedStore(store, architecture.skeleton, lambda x: bool(self._place(x.key, x.shape)))
        if store and architecture.added_rows:
            store = GrownStore(store, self._keys_to_grow(store), architecture.sizes.vocabulary, fresh_rows)
        self._store = store
        stored = store.entries if store else []
        if architecture.hf_class and not architecture.has_language_head:
            stored = [entry for entry in stored if not re.search(_HEAD, entry.key)]
        # By key. Tied tensors have the same placement. A key that the model lacks has none.
        self.placements = {e.key: where for e in stored if (where := self._place(e.key, e.shape))}
        found, dtype = {where.name for where in self.placements.values()}, architecture.config.dtype or torch.float32
        self._missing = {
            name: tensors[name].to(dtype) if tensors[name].is_floating_point() else tensors[name]
            for name in self._names.values()
            if name not in found
        }
        entries = [*stored, *self._entries_for_missing(stored)]
        self.entries = with_additions_apart(list(map(self._marked, entries)), architecture)
        self._keys: dict[str, dict[Placement, str]] = {}
        for key, where in self.placements.items():
            self._keys.setdefault(where.name, {})[where] = key

    def by_key(self, pieces: Mapping[str, Sequence[Piece]]) -> dict[str, list[Piece]]:
        """Returns pieces of the model's tensors as views that are pieces of the stored ones."""
        return {
            key: parts
            for name, held in pieces.items()
            for where, key in self._keys[name].items()
            if (parts := [part for piece in held for part in where.part_of(piece)])
        }

    to_load = by_key

    def saved_as(self, key: str) -> str:
        """Returns the key that `by_key` uses for this tensor, which has several if it is tied."""
        where = self.placements[key]
        return self._keys[where.name][where]

    def trained_keys(self, frozen: Collection[str]) -> list[str]:
        names = set(self._architecture.trained(frozen))
        return [key for key, where in self.placements.items() if where.name in names]

    def check(self, allow_missing: bool = False, allow_unexpected: bool = False) -> None:
        if self._store is None:
            return
        folder, architecture = self._store.folder, self._architecture
        if (missing := [name for name in self._missing if not architecture.is_added(name)]) and not allow_missing:
            raise UserError(
                f"{folder} lacks {_listing(missing)} of the model's. Check that the config belongs to "
                "the weights, or pass --allow-missing-tensors to initialise them."
            )
        ignored = architecture.skeleton._keys_to_ignore_on_load_unexpected or ()
        known = "|".join([*_UNMODELLED, *ignored])
        if not architecture.has_language_head:
            known += f"|{_HEAD}"
        if (extra := [key for key in self.unmodelled if not re.search(known, key)]) and not allow_unexpected:
            raise UserError(
                f"{folder} has {_listing(extra)} that the model has no place for. Check that the config belongs to "
                "the weights, or pass --allow-unexpected-tensors to carry them along untrained."
            )
        for entry in self._store.entries:
            if entry.key in self.placements:
                self._check_entry(self._store, entry)
        for name, keys in self._keys.items():
            if sum(where.of(self._tensors[name]).numel() for where in keys) != self._tensors[name].numel():
                raise UserError(f"{folder} has only some of the experts in {name}. Download or copy it again.")

    def _check_entry(self, store: TensorStore, entry: Entry) -> None:
        where = self.placements[entry.key]
        if entry.shape != (shape := tuple(where.of(self._tensors[where.name]).shape)):
            raise UserError(
                f"{store.folder}: {entry.key} has shape {entry.shape}, but the config gives {shape}. "
                "Use the config that belongs to the weights."
            )
        twin, rows = self.saved_as(entry.key), tuple(slice(0, min(64, size)) for size in entry.shape)
        if twin != entry.key and not torch.equal(store.read(entry.key, rows), store.read(twin, rows)):
            raise UserError(
                f"{store.folder}: the config ties {entry.key} to {twin}, but their values differ. "
                "Set tie_word_embeddings to false there."
            )

    @property
    def missing(self) -> list[str]:
        return list(self._missing)

    @property
    def unmodelled(self) -> list[str]:
        return [entry.key for entry in self.entries if entry.key not in self.placements]

    @functools.cached_property
    def carried(self) -> dict[str, torch.Tensor]:
        """The unmodelled tensors. Kept in memory, since the checkpoint that held them may be pruned."""
        store, entries = self._store, (entry for entry in self.entries if entry.key not in self.placements)
        return {e.key: store.read(e.key).to(DTYPES[e.dtype], copy=True) for e in entries} if store else {}

    def read(self, key: str, box: tuple[slice, ...]) -> torch.Tensor:
        where = self.placements[key]
        if self._store is None or where.name in self._missing:
            return where.of(self._initialise(where.name))[box]
        return self._store.read(key, box)

    def read_by_name(self, name: str, box: tuple[slice, ...]) -> torch.Tensor:
        """Reads a tensor of the model that is stored whole, as all but experts are."""
        return self.read(self._keys[name][Placement(name)], box)

    def _marked(self, entry: Entry) -> Entry:
        where = self.placements.get(entry.key)
        is_buffer = where is not None and not isinstance(self._tensors[where.name], torch.nn.Parameter)
        return dataclasses.replace(entry, is_buffer=is_buffer)

    def _keys_to_grow(self, store: TensorStore) -> list[str]:
        """Returns the embedding's and the head's keys. `check` refuses one that lacks more than the added rows."""
        architecture, size, keys = self._architecture, self._architecture.sizes.vocabulary, []
        tables = {f"{path}.weight" for path in architecture.token_tables}
        for entry in (entry for entry in store.entries if len(entry.shape) == 2):
            where, rows = self._place(entry.key, entry.shape), entry.shape[0]
            is_table = re.search(_HEAD, entry.key) or (where and where.name in tables)
            if is_table and rows <= size and set(range(rows, size)) <= set(architecture.added_rows):
                keys.append(entry.key)
        return keys

    def _place(self, key: str, shape: tuple[int, ...]) -> Placement | None:
        spellings = (self._to_name(key), key)
        return next(filter(None, (place(one, shape, self._names, self._tensors) for one in spellings)), None)

    @functools.cached_property
    def _initialise(self) -> Callable[[str], torch.Tensor]:
        skeleton, seed, missing = self._architecture.build(), self._seed, self._missing
        return functools.lru_cache(1)(lambda name: random_tensor(skeleton, seed, name).to(missing[name].dtype))

    def _entries_for_missing(self, stored: Sequence[Entry]) -> list[Entry]:
        """Returns entries for the tensors that the store lacks, under the keys that `save_pretrained` would use."""
        if not self._missing:
            return []
        added = {name: tensor for name, tensor in self._missing.items() if self._architecture.is_added(name)}
        stock = {name: tensor for name, tensor in self._missing.items() if name not in added}
        by_key = revert_weight_conversion(self._architecture.skeleton, stock) | added
        whole = {id(tensor): Placement(name) for name, tensor in self._missing.items()}
        for key, tensor in by_key.items():
            if (where := whole.get(id(tensor)) or self._place(key, tuple(tensor.shape))) is None:
                raise UserError(f"transformers stores {key} in a layout that megamm cannot write. Use another model.")
            self.placements[key] = where
        file = stored[-1].file if stored else SINGLE_FILE
        entries = [Entry(key, file, tuple(tensor.shape), DTYPE_NAMES[tensor.dtype]) for key, tensor in by_key.items()]
        return entries if stored else in_shards(entries)


def with_additions_apart(entries: list[Entry], architecture: Architecture) -> list[Entry]:
    """Moves the tensors of each added module that has a file of its own there, unless the class expects their keys."""
    expected = architecture.skeleton._keys_to_ignore_on_load_unexpected or ()
    for addition in architecture.additions:
        own = [entry for entry in entries if entry.key.startswith(f"{addition.path}.")]
        if addition.file and not any(re.search(pattern, entry.key) for pattern in expected for entry in own):
            others = [entry for entry in entries if not entry.key.startswith(f"{addition.path}.")]
            entries = [dataclasses.replace(entry, file=addition.file) for entry in own] + others
    return entries


def _listing(names: list[str]) -> str:
    return f"{len(names)} tensor(s) ({', '.join(names[:3])}{', ...' if len(names) > 3 else ''})"


def _first_names(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}


def renaming(skeleton: Any, tensors: dict[str, torch.Tensor]) -> Callable[[str], str]:
    """Returns the map from a stored key to the class's name. Published files use older names than the classes."""
    rules = [rule for rule in get_model_conversion_mapping(skeleton) if isinstance(rule, WeightRenaming)]
    return lambda key: rename_source_key(key, rules, [], skeleton.base_model_prefix, tensors)[0]
