"""Encodes a row for a classifier: its text, the token that the head reads, and its `label`."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

import torch

from megamm.data.encoding.encoder import EncodedSample, Encoder
from megamm.data.sample import Sample
from megamm.data.sources.formats.columns import ClassNumber
from megamm.data.sources.formats.unread import row_notices
from megamm.errors import BadSample
from megamm.families.family import Family


@dataclass(frozen=True)
class LabelledSample(EncodedSample):
    """A sample with its class. `supervised` marks the one token that the head reads."""

    label: int = 0
    padding: int = -1

    def predictions(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.supervised, torch.full_like(self.input_ids, self.label)

    def cut(self, most: int) -> "LabelledSample | None":
        """Shortens the sample to at most so many tokens, and never inside media."""
        stop = min([most, *(item.extent.start for item in self.media if most in item.extent)])
        # Hugging Face's classifiers read the last token that is not padding.
        candidates = (self.input_ids[:stop] != self.padding).nonzero()
        if not len(candidates):
            return None
        input_ids, media = self.input_ids[:stop], tuple(item for item in self.media if item.tokens[-1] < stop)
        read = torch.arange(len(input_ids)) == candidates[-1]
        return dataclasses.replace(self, input_ids=input_ids, supervised=read, media=media)


class LabelEncoder(Encoder):
    def __init__(
        self, processor: Any, family: Family, skeleton: Any, labels: tuple[str, ...], seq_length: int | None = None
    ) -> None:
        super().__init__(processor, family, skeleton, seq_length)
        self.labels, self._names = labels, frozenset(labels)
        self._numbers = {name: number for number, name in enumerate(labels)}
        if not any(re.fullmatch(r"-?\d+", name) for name in labels):  # or a number could mean two classes
            self._numbers |= {str(number): number for number in range(len(labels))}
        padding = getattr(skeleton.config.get_text_config(), "pad_token_id", None)
        self._padding = -1 if padding is None else padding

    def describe(self) -> list[Any]:
        return [self.labels]

    def notices(self, sample: Sample) -> list[str]:
        return row_notices(sample, reads_label=True)

    def encode(self, sample: Sample) -> EncodedSample:
        label = self._number(sample.label)
        turns = tuple(dataclasses.replace(turn, trained=False) for turn in sample.turns)
        plain = self.encode_whole(dataclasses.replace(sample, turns=turns))
        # A document is given an end token to learn, which nobody appends to a text that is to be classified.
        ended = sample.is_document and self.processor.tokenizer.eos_token is not None
        encoded = LabelledSample(**vars(plain), label=label, padding=self._padding).cut(len(plain) - ended)
        if encoded is None:
            raise BadSample("has no text to classify. Remove the row.")
        return encoded

    def _number(self, label: Any) -> int:
        if label is None:
            raise BadSample("has no `label`, which --task classification needs. Add one, or remove the row.")
        if isinstance(label, ClassNumber) and 0 <= label < len(label.names):
            # Another file, or --label-names, may have the same classes in another order.
            shares_names = label.names[label] in self._names or not self._names.isdisjoint(label.names)
            if not shares_names and label < len(self.labels):
                return int(label)
            label = label.names[label]
        is_whole = isinstance(label, int | float) and float(label).is_integer()
        name = str(int(label)) if is_whole else label.strip() if isinstance(label, str) else None
        name = label if isinstance(label, str) and label in self._names else name
        if name not in self._numbers:
            known = ", ".join(list(self._numbers)[:8]) + (", ..." if len(self._numbers) > 8 else "")
            raise BadSample(f"has the label {label!r}, and not one of {known}. Fix it, --num-labels or --label-names.")
        return self._numbers[name]
