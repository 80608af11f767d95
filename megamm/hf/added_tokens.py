"""`--add-tokens`: the grown tokenizer and config, and the first values of the embedding's and the head's new rows."""

import copy
import dataclasses
import functools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AddedToken, AutoTokenizer

from megamm.hf.store import DTYPES, Entry, TensorStore

_ROWS_AT_ONCE = 4096


def add_to_tokenizer(tokenizer: Any, tokens: Sequence[str]) -> list[int]:
    """Returns their ids. They are not special, so decoding keeps them. One that it has already stays as it is."""
    known = tokenizer.get_added_vocab()
    for token in tokens:  # one by one, so that ids follow the given order
        if token not in known:
            tokenizer.add_tokens(AddedToken(token, normalized=False, special=False))
    return [tokenizer.convert_tokens_to_ids(token) for token in tokens]


def with_vocabulary(config: Any, size: int) -> Any:
    """Returns a copy of the config, whose tables of tokens have `size` rows."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for name in vocabulary_fields(text):
        setattr(text, name, size)
    if vars(config).get("vocab_size"):
        config.vocab_size = size
    return config


def vocabulary_fields(text_config: Any) -> list[str]:
    """Returns the fields that count the tokens. Embeddings for each layer have one of their own."""
    names = ("vocab_size", "vocab_size_per_layer_input")
    return [name for name in names if getattr(text_config, name, None) == text_config.vocab_size]


def vocabulary_in(folder: Path, trust_remote_code: bool) -> dict[str, int]:
    """Returns the vocabulary of the tokenizer that lies beside some weights. It is empty if there is none."""
    if not any(folder.glob("tokenizer*")):
        return {}
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code).get_vocab()


class GrownStore:
    """A `TensorStore` whose tables have a row for each added token. A new row is the mean of the rows before them all.

    That depends on no seed and no layout, and changes the old tokens' probabilities little.
    """

    def __init__(self, store: TensorStore, keys: Collection[str], size: int, fresh: Collection[int]) -> None:
        """The tables under `keys` get `size` rows. Those beyond the stored ones are new, and so are the `fresh`."""
        self.folder, self._store, self._size, self._fresh = store.folder, store, size, set(fresh)
        self._tables = {entry.key: entry for entry in store.entries if entry.key in keys}
        self.entries = [
            dataclasses.replace(entry, shape=(size, *entry.shape[1:])) if entry.key in keys else entry
            for entry in store.entries
        ]
        self._mean = functools.cache(self._find_mean)

    def read(self, key: str, box: tuple[slice, ...] = ()) -> torch.Tensor:
        if key not in self._tables:
            return self._store.read(key, box)
        table = self._tables[key]
        rows, columns = box or (slice(0, self._size), slice(0, table.shape[1]))
        new = [row - rows.start for row in self._new_rows(table) if rows.start <= row < rows.stop]
        if not new:
            return self._store.read(key, box)
        mean, kept = self._mean(table)[columns], min(rows.stop, table.shape[0])
        if kept <= rows.start:
            return mean.repeat(rows.stop - rows.start, 1)
        stored = self._store.read(key, (slice(rows.start, kept), columns))
        values = torch.cat([stored, stored.new_empty(rows.stop - kept, stored.shape[1])])
        values[new] = mean.to(values.dtype)
        return values

    def _new_rows(self, table: Entry) -> list[int]:
        return sorted(self._fresh.union(range(table.shape[0], self._size)))

    def _find_mean(self, table: Entry) -> torch.Tensor:
        old, columns = self._new_rows(table)[0], slice(0, table.shape[1])
        total = torch.zeros(table.shape[1], dtype=torch.float64)
        for start in range(0, old, _ROWS_AT_ONCE):
            rows = slice(start, min(start + _ROWS_AT_ONCE, old))
            total += self._store.read(table.key, (rows, columns)).double().sum(0)
        return (total / old).to(DTYPES[table.dtype])
