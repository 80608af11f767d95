"""The weights that a run starts from: which stored key is which tensor of the stock model, and the rest."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key, revert_weight_conversion

from megamm.checkpoint.random_init import RandomInit
from megamm.checkpoint.safetensors_folder import SINGLE_FILE, in_shards
from megamm.checkpoint.store import DTYPE_NAMES, Entry, TensorStore
from megamm.errors import UserError

# Published files hold these beside the model: extra heads, speech output, and buffers of older releases.
_UNMODELLED = [r"(^|\.)mtp\.", r"^(talker|token2wav|code2wav)\.", r"\.position_ids$", r"rotary_emb\.inv_freq$"]


class Weights:
    def __init__(self, store: TensorStore | None, skeleton: Any, dtype: torch.dtype, seed: int) -> None:
        """What `store` lacks is initialised from `seed`, and exported as `dtype`."""
        self._store, self._skeleton, self._seed = store, skeleton, seed
        tensors = skeleton.state_dict(keep_vars=True)
        names, stored = _first_names(tensors), store.entries if store else []
        to_name = _renaming(skeleton, tensors)
        # Key -> name. Tied tensors share a name. A key that the model class lacks has none.
        self.names = {e.key: name for e in stored if (name := names.get(to_name(e.key)) or names.get(e.key))}
        found = set(self.names.values())
        self._missing = {
            name: tensors[name].to(dtype) if tensors[name].is_floating_point() else tensors[name]
            for name in names.values()
            if name not in found
        }
        self.entries = [*stored, *self._entries_for_missing(stored)]
        self.keys = {name: key for key, name in self.names.items()}

    def check(self, allow_missing: bool = False, allow_unexpected: bool = False) -> None:
        if self._store is None:
            return
        folder, tensors = self._store.folder, self._skeleton.state_dict()
        if self._missing and not allow_missing:
            raise UserError(
                f"{folder} lacks {_listing(list(self._missing))} of the model's. Check that the config belongs to "
                "the weights, or pass --allow-missing-tensors to initialise them."
            )
        known = "|".join([*_UNMODELLED, *(self._skeleton._keys_to_ignore_on_load_unexpected or ())])
        if (extra := [key for key in self.unmodelled if not re.search(known, key)]) and not allow_unexpected:
            raise UserError(
                f"{folder} has {_listing(extra)} that the model has no place for. Check that the config belongs to "
                "the weights, or pass --allow-unexpected-tensors to carry them along untrained."
            )
        for entry in self._store.entries:
            if (name := self.names.get(entry.key)) is None:
                continue
            if entry.shape != (shape := tuple(tensors[name].shape)):
                raise UserError(
                    f"{folder}: {entry.key} has shape {entry.shape}, but the config gives {shape}. "
                    "Use the config that belongs to the weights."
                )
            twin, rows = self.keys[name], tuple(slice(0, min(64, size)) for size in entry.shape)
            if twin != entry.key and not torch.equal(self._store.read(entry.key, rows), self._store.read(twin, rows)):
                raise UserError(
                    f"{folder}: the config ties {entry.key} to {twin}, but their values differ. "
                    "Set tie_word_embeddings to false there."
                )

    @property
    def unmodelled(self) -> list[str]:
        return [entry.key for entry in self.entries if entry.key not in self.names]

    @functools.cached_property
    def carried(self) -> dict[str, torch.Tensor]:
        """The unmodelled tensors. Kept in memory, since the checkpoint that held them may be pruned."""
        store = self._store
        return {key: store.read(key).clone() for key in self.unmodelled} if store else {}

    def read(self, name: str, box: tuple[slice, ...]) -> torch.Tensor:
        if self._store is None or name in self._missing:
            return self._initialise(name)[box]
        return self._store.read(self.keys[name], box)

    @functools.cached_property
    def _initialise(self) -> Callable[[str], torch.Tensor]:
        random, dtypes = RandomInit(self._skeleton.config, self._seed), self._missing
        return functools.lru_cache(1)(lambda name: random(name).to(dtypes[name].dtype))

    def _entries_for_missing(self, stored: Sequence[Entry]) -> list[Entry]:
        """Under the keys that `save_pretrained` would use."""
        if not self._missing:
            return []
        by_key = revert_weight_conversion(self._skeleton, dict(self._missing))
        name_of = {id(tensor): name for name, tensor in self._missing.items()}
        self.names |= {key: name_of[id(tensor)] for key, tensor in by_key.items()}
        file = stored[-1].file if stored else SINGLE_FILE
        entries = [Entry(key, file, tuple(tensor.shape), DTYPE_NAMES[tensor.dtype]) for key, tensor in by_key.items()]
        return entries if stored else in_shards(entries)


def _listing(names: list[str]) -> str:
    return f"{len(names)} tensor(s) ({', '.join(names[:3])}{', ...' if len(names) > 3 else ''})"


def _first_names(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}


def _renaming(skeleton: Any, tensors: dict[str, torch.Tensor]) -> Callable[[str], str]:
    """Published files use older names than the classes do. transformers knows the difference."""
    rules = [rule for rule in get_model_conversion_mapping(skeleton) if isinstance(rule, WeightRenaming)]
    return lambda key: rename_source_key(key, rules, [], skeleton.base_model_prefix, tensors)[0]
