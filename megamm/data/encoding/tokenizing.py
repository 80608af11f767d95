"""Runs the tokenizer on a rendered sample, and sees to it that no text is lost on the way."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from megamm.data.encoding.chat import Range
from megamm.errors import BadSample, UserError

# A tokenizer takes some hundred bytes of memory a character, so a longer text is first tried in part.
_CHARACTERS_AT_ONCE = 2**18
_CHARACTERS_A_TOKEN = 8  # more than most text has
_SPARE_TOKENS = 1024  # The last tokens of a part may not be those of the whole.
_STRETCH, _OVERLAP = 2**20, 2**13  # characters of the parts in which a still longer text is tokenised


def has_vocabulary(tokenizer: Any) -> bool:
    """Returns False for the tokenizer of special tokens that transformers makes up where its files are missing."""
    core, added = tokenizer.backend_tokenizer, tokenizer.get_added_vocab()
    is_large = core.get_vocab_size(with_added_tokens=False) > len(added) + 1
    has_added_words = any(token.isalnum() for token in added)  # A vocabulary may be made of those alone.
    return is_large or has_added_words or len(core.get_vocab(with_added_tokens=False).keys() - added.keys()) > 1


class Tokenizing:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._kept: set[str] = set()  # characters that are known to give a token
        if not has_vocabulary(tokenizer):
            raise UserError(
                f"{tokenizer.name_or_path}: its tokenizer has no vocabulary, and would drop all text. "
                "Put the model's tokenizer.json, or its other tokenizer files, beside it."
            )

    def __call__(self, text: str, add_special_tokens: bool) -> tuple[np.ndarray, np.ndarray]:
        """Token ids [n], and the characters that each stands for [n, 2]."""
        self._check_characters(text)
        stitched = self._in_stretches(text, add_special_tokens) if len(text) > _STRETCH else None
        return stitched or self._at_once(text, add_special_tokens)

    def _in_stretches(self, text: str, add_special_tokens: bool) -> tuple[np.ndarray, np.ndarray] | None:
        """Joins overlapping stretches where both give the same tokens. Returns None if some pair does not."""
        done, stop = [], _STRETCH
        left = np.column_stack(self._at_once(text[:stop], add_special_tokens))  # [n, id or start or stop]
        while stop < len(text):
            start = int(left[_first_from(left, stop - _OVERLAP) - 1, 1])
            if start < stop - 2 * _OVERLAP:
                return None
            middle, stop = (stop - 2 * _OVERLAP // 3, stop - _OVERLAP // 3), start + _STRETCH
            right = np.column_stack(self._at_once(text[start:stop], add_special_tokens))
            right[right[:, 2] > 0, 1:] += start  # A token that the tokenizer adds stands for no character.
            ours, theirs = (slice(*(_first_from(side, place) for place in middle)) for side in (left, right))
            if not len(left[ours]) or not np.array_equal(left[ours], right[theirs]):
                return None
            done.append(left[: ours.start])
            left = right[theirs.start :]
        whole = np.concatenate([*done, left])
        return whole[:, 0].copy(), whole[:, 1:]

    def _at_once(self, text: str, add_special_tokens: bool) -> tuple[np.ndarray, np.ndarray]:
        tokens = self._tokenizer(
            text,
            add_special_tokens=add_special_tokens,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        offsets = np.fromiter(itertools.chain.from_iterable(tokens["offset_mapping"]), np.int64)
        return np.array(tokens["input_ids"], dtype=np.int64), offsets.reshape(-1, 2)

    def characters_for(self, text: str, tokens: int) -> int:
        """The length of a start of `text` that has well over so many tokens, or else that of `text`."""
        length = max(_CHARACTERS_AT_ONCE, _CHARACTERS_A_TOKEN * tokens)
        while length < len(text) and len(self(text[:length], False)[0]) <= tokens + _SPARE_TOKENS:
            length *= 2
        return min(length, len(text))

    def notice(self, text: str, input_ids: np.ndarray, offsets: np.ndarray) -> str:
        unknown = self._tokenizer.unk_token_id
        for start, stop in offsets[input_ids == unknown].tolist() if unknown is not None else ():
            if text[start:stop].strip() not in ("", self._tokenizer.unk_token):
                return f"the tokenizer writes {self._tokenizer.unk_token} for text that it has no token for"
        return ""

    def _check_characters(self, text: str) -> None:
        """A tokenizer without byte tokens or a token for the unknown leaves out what its vocabulary lacks."""
        core = self._tokenizer.backend_tokenizer
        for character in sorted(set(text) - self._kept):
            if "\ud800" <= character <= "\udfff":
                raise BadSample("has half of a surrogate pair, such as a cut-off emoji. Remove it.")
            is_visible = character.isprintable() and not character.isspace()
            if not is_visible or core.encode(character, add_special_tokens=False).ids:
                self._kept.add(character)
            elif character in self._outside_added_tokens(text):
                raise BadSample(
                    f"has the character {character!r}, which the tokenizer drops. Remove it, check the model's "
                    "tokenizer files, or give it a token with --add-tokens."
                )

    def _outside_added_tokens(self, text: str) -> str:
        """An added token is matched whole, so its characters need no tokens of their own."""
        longest_first = sorted(self._tokenizer.get_added_vocab(), key=len, reverse=True)
        return re.sub("|".join(map(re.escape, longest_first)), "", text)


def _first_from(tokens: np.ndarray, character: int) -> int:
    return int(np.maximum.accumulate(tokens[:, 1]).searchsorted(character))


def overlapped(offsets: np.ndarray, ranges: Sequence[Range]) -> np.ndarray:
    """For each token, the number of the first range that it overlaps, or -1. The ranges are in order and apart."""
    starts, stops = np.array([*ranges, (np.iinfo(np.int64).max, np.iinfo(np.int64).max)]).T
    first = stops.searchsorted(offsets[:, 0], side="right")
    return np.where(starts[first] < offsets[:, 1], first, -1)


def within(offsets: np.ndarray, ranges: Sequence[Range]) -> np.ndarray:
    """Which tokens lie wholly in the ranges, which are in order and may touch."""
    joined: list[Range] = []
    for start, stop in ranges:
        joined.append((joined.pop()[0] if joined and start <= joined[-1][1] else start, stop))
    numbers = overlapped(offsets, joined)
    starts, stops = np.array([*joined, (0, 0)])[numbers].T
    return (numbers >= 0) & (offsets[:, 0] >= starts) & (offsets[:, 1] <= stops)
