"""A micro-batch of samples that are all alike, which the meta device can run."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from megamm.data.encoding.encoder import EncodedSample
from megamm.data.encoding.group import Group
from megamm.data.encoding.placeholders import PlacedMedia
from megamm.families.family import MediaPlan

SHORTEST_SAMPLE = 3  # a token of prompt, and two of reply


class MicroBatch(NamedTuple):
    """Samples that are all alike: one token of prompt, an image, any further prompt, and the reply."""

    samples: int
    length: int
    media: int  # of a sample's tokens
    group: int = 1  # so many samples are of one row, and share its image
    prompt: int = 0  # further tokens

    @property
    def rows(self) -> int:
        return self.samples // self.group

    @property
    def tokens(self) -> int:
        return self.samples * self.length

    @property
    def reply(self) -> int:
        return self.length - 1 - self.media - self.prompt

    def row(self) -> Group:
        image: Any = SimpleNamespace(kind="image")
        places = torch.arange(1, 1 + self.media)
        media = (PlacedMedia(image, MediaPlan("", 0, 0), places, range(1, 1 + self.media)),) if self.media else ()
        supervised = torch.arange(self.length) > self.media + self.prompt
        return Group((EncodedSample(torch.zeros(self.length, dtype=torch.long), supervised, media),) * self.group)
