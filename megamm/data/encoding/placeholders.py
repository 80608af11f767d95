"""Writes out the tokens that stand for media in a text, and finds the places that the features fill."""

import bisect
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from megamm.data.encoding.chat import Range
from megamm.data.encoding.media_encoder import Expansion
from megamm.data.sample import Media
from megamm.errors import BadSample
from megamm.families.family import Family, MediaPlan


@dataclass(frozen=True)
class PlacedMedia:
    media: Media
    plan: MediaPlan
    tokens: torch.Tensor  # the places in the sample that its features fill
    extent: range  # those, and the tokens around them that the model expects beside them
    parts: tuple[int, ...] = ()  # the features of each, if it is a video that several ranks encode


class Placeholders:
    def __init__(self, processor: Any, family: Family) -> None:
        modalities = family.modalities
        self.by_kind = {kind: m.placeholder(processor) for kind, m in modalities.items()}
        self._filled = {kind: m.feature_token(processor) for kind, m in modalities.items()}
        self.feature_ids = {kind: processor.tokenizer.convert_tokens_to_ids(x) for kind, x in self._filled.items()}
        self._runs = re.compile(f"({'|'.join(map(re.escape, self._filled.values()))})\\1{{3,}}")
        self._openers = {kind: getattr(processor, m.opens) for kind, m in modalities.items() if m.opens}

    @property
    def tokens(self) -> list[str]:
        return sorted({*self.by_kind.values(), *self._filled.values(), *self._openers.values()})

    def shortened(self, text: str) -> tuple[str, dict[int, int]]:
        """Cuts each run of a feature token to three, which spares the tokenizer most of a sample's tokens.

        Also says where each run's middle token is, and how many it stands for.
        """
        short, runs, done = "", {}, 0
        for run in self._runs.finditer(text):
            token = run.group(1)
            short += text[done : run.start()] + 3 * token
            runs[len(short) - 2 * len(token)], done = len(run.group()) // len(token) - 2, run.end()
        return short + text[done:], runs

    def check_openers(self, text: str, media: Sequence[Media]) -> None:
        for kind, opener in self._openers.items():
            items = sum(self._openers.get(item.kind) == opener for item in media)
            placeholder = self.by_kind[kind]
            if text.count(opener) != items or text.count(opener + placeholder) != text.count(placeholder):
                raise BadSample(
                    f"needs the model's {opener} token before each such media item and nowhere else. "
                    "Remove that token from the text, or fix the chat template."
                )

    def expand(
        self, text: str, replies: list[Range], media: Sequence[Media], texts: Sequence[str]
    ) -> tuple[str, list[Range], list[Range]]:
        """Returns the text with its placeholders written out, and where the replies and the media are in it."""
        expected = [self.by_kind[item.kind] for item in media]
        found = list(re.finditer("|".join(map(re.escape, {*expected, *self._filled.values()})) or "(?!)", text))
        written = [match.group() for match in found]
        if written != expected:
            token = next((t for t in (*written, *expected) if written.count(t) != expected.count(t)), None)
            if token is None:
                raise BadSample("has media that the chat template reorders. Give each kind its own message.")
            raise BadSample(
                f"has {expected.count(token)} media item(s), but its rendered text has {written.count(token)} of "
                f"the model's {token} token. Remove that token from the text, and put media in user turns."
            )

        ends = [match.end() for match in found]
        growths = (len(expansion) - len(match.group()) for match, expansion in zip(found, texts, strict=True))
        grown = list(itertools.accumulate(growths, initial=0))

        def moved(offset: int) -> int:
            return offset + grown[bisect.bisect(ends, offset)]

        segments, done = [], 0
        for match, expansion in zip(found, texts, strict=True):
            segments += [text[done : match.start()], expansion]
            done = match.end()
        expansions = [(moved(match.start()), moved(match.end())) for match in found]
        return "".join([*segments, text[done:]]), [(moved(start), moved(stop)) for start, stop in replies], expansions

    def placed(self, input_ids: np.ndarray, owners: np.ndarray, planned: Sequence[Expansion]) -> Iterator[PlacedMedia]:
        """`owners` gives each token the number of the item whose expansion it is part of, or -1."""
        owned = np.flatnonzero(owners >= 0)
        bounds = owners[owned].searchsorted(np.arange(len(planned) + 1))
        for (_, tracks), (first, last) in zip(planned, itertools.pairwise(bounds), strict=True):
            places, framed = owned[first:last], tracks[0][0].kind in self._openers
            for item, plan in tracks:
                features = places[input_ids[places] == self.feature_ids[item.kind]]
                if not len(features):
                    raise BadSample(f"{item} is too small to give a token. Remove the row.")
                extent = range(places[0] - framed, places[-1] + 1 + framed)
                yield PlacedMedia(item, plan, torch.from_numpy(features), extent)
