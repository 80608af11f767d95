"""`--task classification`: a sample's last token predicts its row's `label`."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from megamm.data.encode import EncodedSample, Encoder
from megamm.data.sample import Sample
from megamm.errors import BadSample
from megamm.families.family import Family


@dataclass(frozen=True)
class LabelledSample(EncodedSample):
    """`supervised` marks the one token that the head reads."""

    label: int = 0
    padding: int = -1

    def predictions(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.supervised, torch.full_like(self.input_ids, self.label)

    def cut(self, most: int) -> "LabelledSample | None":
        """Never inside media."""
        stop = most
        for item in reversed(self.media):
            stop = min(stop, int(item.tokens[0])) if item.tokens[-1] >= stop else stop
        # Hugging Face's classifiers read the last token that is not padding.
        candidates = (self.input_ids[:stop] != self.padding).nonzero()
        if not len(candidates):
            return None
        input_ids, media = self.input_ids[:stop], tuple(item for item in self.media if item.tokens[-1] < stop)
        read = torch.arange(len(input_ids)) == candidates[-1]
        return dataclasses.replace(self, input_ids=input_ids, supervised=read, media=media)


class LabelEncoder(Encoder):
    def __init__(self, processor: Any, family: Family, skeleton: Any, labels: tuple[str, ...]) -> None:
        super().__init__(processor, family, skeleton)
        self.labels = labels
        self._numbers = {key: n for names in (map(str, range(len(labels))), labels) for n, key in enumerate(names)}
        padding = getattr(skeleton.config.get_text_config(), "pad_token_id", None)
        self._padding = -1 if padding is None else padding

    def encode(self, sample: Sample) -> EncodedSample:
        label = self._number(sample.label)
        turns = tuple(dataclasses.replace(turn, trained=False) for turn in sample.turns)
        plain = self.encode_whole(dataclasses.replace(sample, turns=turns))
        # A document is given an end token to learn, which nobody appends to a text that is to be classified.
        ended = turns[0].role == "document" and self.processor.tokenizer.eos_token is not None
        encoded = LabelledSample(**vars(plain), label=label, padding=self._padding).cut(len(plain) - ended)
        if encoded is None:
            raise BadSample("has no text to classify. Remove the row.")
        return encoded

    def _number(self, label: Any) -> int:
        if label is None:
            raise BadSample("has no `label`, which --task classification needs. Add one, or remove the row.")
        if isinstance(label, int | float) and label in range(len(self.labels)):
            return int(label)
        if isinstance(label, str) and label.strip() in self._numbers:
            return self._numbers[label.strip()]
        raise BadSample(
            f"has the label {label!r}, which is neither a number from 0 to {len(self.labels) - 1} nor one of "
            "--label-names. Fix the row, or the flags."
        )
