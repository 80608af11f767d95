"""Checks documents that were tokenised beforehand. Their files do not say by which tokenizer."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from megamm.errors import BadSample

_REMEDY = "Tokenise the text again, with the tokenizer of --hf-model."


class IdCheck:
    def __init__(self, tokenizer: Any, embedding_rows: int, of_media: Iterable[int], role: str) -> None:
        """`of_media` are the ids that a tower's features replace, and `role` is what messages call the model."""
        self._tokenizer, self._embedding_rows = tokenizer, embedding_rows
        self._of_media, self._role = list(of_media), role

    def __call__(self, ids: np.ndarray) -> str:
        """Raises unless the model can train on the ids, and returns any notice."""
        if (unknown := ids[(ids < 0) | (ids >= self._count)]).size:
            raise BadSample(f"has the id {unknown[0]}, which is no token of the {self._role}'s. {_REMEDY}")
        if (placeholders := ids[np.isin(ids, self._of_media)]).size:
            token = self._tokenizer.convert_ids_to_tokens(int(placeholders[0]))
            raise BadSample(f"has the {self._role}'s {token} token. {_REMEDY}")
        if ids.size and int(ids[-1]) not in self._special:
            return "token ids do not end with a special token. They lack --append-eod, or are another tokenizer's"
        return ""

    @functools.cached_property
    def _count(self) -> int:
        return min(self._embedding_rows, max(self._tokenizer.get_vocab().values()) + 1)

    @functools.cached_property
    def _special(self) -> set[int]:
        return {*self._tokenizer.all_special_ids, *self._tokenizer.get_added_vocab().values()}
