"""Turns a `Sample` into tokens and labels from its text and its media's headers, and media into tensors."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from megamm.data.chat import ChatTemplate
from megamm.data.images import decode_image, read_header
from megamm.data.sample import Media, Sample
from megamm.errors import BadSample
from megamm.families.family import Family, MediaPlan


@dataclass(frozen=True)
class PlacedMedia:
    media: Media
    plan: MediaPlan
    tokens: torch.Tensor  # the places in the sample that its features fill


@dataclass(frozen=True)
class EncodedSample:
    input_ids: torch.Tensor  # [n]
    supervised: torch.Tensor  # [n] bool: the tokens that the model must generate
    media: tuple[PlacedMedia, ...] = ()

    def __len__(self) -> int:
        return len(self.input_ids)


class Encoder:
    def __init__(self, processor: Any, family: Family, skeleton: Any) -> None:
        self.processor, self.family = processor, family
        self.template = ChatTemplate(processor)
        self._backbone = skeleton.get_submodule(family.backbone)
        self._tokenizer = processor.tokenizer
        self._placeholders = {kind: getattr(processor, m.token) for kind, m in family.modalities.items()}
        self._any_placeholder = re.compile("|".join(map(re.escape, self._placeholders.values())))

    def encode(self, sample: Sample) -> EncodedSample:
        text, replies = self.template.render(sample.turns)
        media = sample.media
        plans = [self._plan(item) for item in media]
        text, replies = self._expand(text, replies, media, plans)
        input_ids, offsets = self._tokenize(text)

        supervised = np.zeros(len(input_ids), dtype=bool)
        for start, stop in replies:  # Any overlap counts: a reply's first space may merge with the header.
            supervised |= (offsets[:, 1] > start) & (offsets[:, 0] < stop)
        placed = self._place(input_ids, media, plans)
        for item in placed:
            supervised[item.tokens.numpy()] = False
        supervised[0] = False
        if not supervised.any():
            raise BadSample("has no assistant reply to learn from. Add one or remove the row.")
        return EncodedSample(input_ids, torch.from_numpy(supervised), placed)

    def positions(self, sample: EncodedSample) -> torch.Tensor:
        return self.family.positions(self._backbone, sample.input_ids, [item.plan for item in sample.media])

    def tower_inputs(self, media: Media) -> dict[str, torch.Tensor]:
        """Decodes the media and runs the processor, which must do what the plan said it would."""
        plan, image = self._plan(media), decode_image(media)
        try:
            output = self.processor(
                text=self._placeholders[media.kind],
                images=[image],
                add_special_tokens=False,
                return_tensors="pt",
            )
        except (ValueError, RuntimeError) as error:
            raise BadSample(f"{media} is rejected by the processor ({error}). Remove the row.") from None
        planned = self._tokenizer(plan.text, add_special_tokens=False)["input_ids"]
        if output["input_ids"][0].tolist() != planned or not all(
            torch.equal(output[name], value) for name, value in plan.geometry.items()
        ):
            raise BadSample(f"{media} decodes to another size than its header gives. Save it again.")
        return {name: output[name] for name in self.family.modalities[media.kind].inputs}

    def blank(self, kind: str) -> Media:
        return Media(kind, Image.new("RGB", (56, 56), "white"))

    def _plan(self, media: Media) -> MediaPlan:
        header = read_header(media)
        try:
            return self.family.modalities[media.kind].plan(self.processor, self._backbone.config, header)
        except ValueError as error:
            raise BadSample(f"{media} is rejected by the processor ({error}). Remove the row.") from None

    def _expand(
        self, text: str, replies: list[tuple[int, int]], media: list[Media], plans: list[MediaPlan]
    ) -> tuple[str, list[tuple[int, int]]]:
        found = list(self._any_placeholder.finditer(text))
        if [match.group() for match in found] != [self._placeholders[item.kind] for item in media]:
            token = found[0].group() if found else self._placeholders[media[0].kind]
            raise BadSample(
                f"has {len(media)} media item(s), but its rendered text has {len(found)} of the model's "
                f"{token} token. Remove that token from the text, and put media in user turns."
            )

        def moved(offset: int) -> int:
            growth = (len(p.text) - len(m.group()) for m, p in zip(found, plans, strict=True) if m.end() <= offset)
            return offset + sum(growth)

        remaining = iter(plans)
        expanded = self._any_placeholder.sub(lambda match: next(remaining).text, text)
        return expanded, [(moved(start), moved(stop)) for start, stop in replies]

    def _tokenize(self, text: str) -> tuple[torch.Tensor, np.ndarray]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadSample("has half of a surrogate pair, such as a cut-off emoji. Remove it.") from None
        bos = self._tokenizer.bos_token  # As in the processor: a template that writes it gets no second one.
        tokens = self._tokenizer(
            text,
            add_special_tokens=not (bos and text.startswith(bos)),
            return_offsets_mapping=True,
            verbose=False,
        )
        return torch.tensor(tokens["input_ids"]), np.array(tokens["offset_mapping"])

    def _place(self, input_ids: torch.Tensor, media: list[Media], plans: list[MediaPlan]) -> tuple[PlacedMedia, ...]:
        token_ids = self._tokenizer.convert_tokens_to_ids(list(self._placeholders.values()))
        places = torch.isin(input_ids, torch.tensor(token_ids)).nonzero()[:, 0]
        counts = [len(self._any_placeholder.findall(plan.text)) for plan in plans]
        return tuple(map(PlacedMedia, media, plans, places.split(counts) if media else ()))
