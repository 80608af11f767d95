"""Checks that the model has a row for each of a sample's token ids."""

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

    def check_document(self, ids: np.ndarray) -> str:
        """Checks one that was tokenised beforehand, and returns any notice. Its file does not name the tokenizer."""
        if (unknown := ids[(ids < 0) | (ids >= self._count)]).size:
            raise BadSample(f"has the id {unknown[0]}, which is no token of the {self._role}'s. {_REMEDY}")
        if (placeholders := ids[np.isin(ids, self._of_media)]).size:
            token = self._tokenizer.convert_ids_to_tokens(int(placeholders[0]))
            raise BadSample(f"has the {self._role}'s {token} token. {_REMEDY}")
        if ids.size and int(ids[-1]) not in self._special:
            return "token ids do not end with a special token. They lack --append-eod, or are another tokenizer's"
        return ""

    def check_embedded(self, ids: np.ndarray) -> None:
        """A tokenizer may have tokens that the embedding has no row for. Only those that features replace need none."""
        for index in ids[ids >= self._embedding_rows].tolist():
            if index not in self._of_media:
                token = self._tokenizer.convert_ids_to_tokens(index)
                raise BadSample(
                    f"has the token {token}, whose id {index} is beyond the embedding's {self._embedding_rows} rows. "
                    f"Give it a row with --add-tokens '{token}'."
                )

    @functools.cached_property
    def _count(self) -> int:
        return min(self._embedding_rows, max(self._tokenizer.get_vocab().values()) + 1)

    @functools.cached_property
    def _special(self) -> set[int]:
        return {*self._tokenizer.all_special_ids, *self._tokenizer.get_added_vocab().values()}
