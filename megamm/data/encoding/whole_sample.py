"""Runs the model's processor on a whole sample, for a model that trains through its own `forward`."""

import inspect
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from megamm.data.encoding.alignment import places_among
from megamm.data.encoding.chat import Range
from megamm.data.encoding.encoder import EncodedSample, Encoder
from megamm.data.encoding.grounding.writing import write_objects
from megamm.data.encoding.tokenizing import overlapped
from megamm.data.media.kinds import READERS
from megamm.data.sample import KINDS, Media, Sample, Turn
from megamm.errors import BadSample

type ModelInputs = dict[str, Any]  # the arguments of the model's `forward`

TEXT = "text"  # the kind of a sample that has no media


@dataclass(frozen=True)
class Calling:
    """How a processor takes one kind of sample."""

    nested: bool = False  # A sample's images or videos are a list within the batch's list.
    options: Mapping[str, Any] = field(default_factory=dict)
    by_tokenizer: bool = False  # The processor takes no text without media.
    several: bool = True  # A sample may have more than one such item.


type Callings = Mapping[str, Calling | str]  # by kind of sample; a text says why the model does not take that kind


@dataclass(frozen=True)
class WholeSample(EncodedSample):
    """Its `media` is empty, since no rank encodes an item apart from its sample."""

    inserted: tuple[Range, ...] = ()  # the runs of tokens that the processor wrote for media

    @property
    def media_tokens(self) -> int:
        return sum(stop - start for start, stop in self.inserted)

    def cut(self, most: int) -> "WholeSample | None":
        """Returns None also where media would be cut off, since only the processor knows its part of the inputs."""
        cut = super().cut(most)
        if cut is None or any(stop > len(cut) for _, stop in self.inserted):
            return None
        return replace(self, input_ids=cut.input_ids, supervised=cut.supervised, is_partial=False)


def media_readers(processor: Any) -> dict[str, Any]:
    """Returns the part of the processor that reads each kind of media."""
    audio = getattr(processor, "feature_extractor", None) or getattr(processor, "audio_processor", None)
    parts = getattr(processor, "image_processor", None), getattr(processor, "video_processor", None), audio
    return {kind: part for kind, part in zip(KINDS, parts, strict=True) if part is not None}


class WholeSampleEncoder(Encoder):
    """It decodes a row's media to measure the row, and again for the row's step."""

    def __init__(self, encoder: tuple[Any, ...], callings: Callings, logits: int) -> None:
        """`encoder` are an `Encoder`'s arguments. The model has logits for the ids below `logits`."""
        super().__init__(*encoder)
        self.callings, self._logits = callings, logits
        readers = media_readers(self.processor)
        self._readers = SimpleNamespace(video_processor=readers.get("video"), feature_extractor=readers.get("audio"))
        tokens = (getattr(self.processor, f"{kind}_token", None) for kind in readers)
        self._media_tokens = [str(token) for token in tokens if token]
        self._takes_suffix = bool(readers) and _has_suffix(self.processor)

    def describe(self) -> list[Any]:
        return [*super().describe(), "whole samples"]

    def encode_whole(self, sample: Sample, as_prompt: bool = False) -> WholeSample:
        assert not as_prompt, "such a model's prompt is `prompt_inputs`"
        return self.process(sample)[0]

    def header(self, media: Media) -> Any:
        return READERS[media.kind].header(self._readers, media)

    def process(self, sample: Sample) -> tuple[WholeSample, ModelInputs]:
        self._check_media(sample)
        if sample.tokens is not None:
            encoded = self._encode_ids(sample.tokens)
            self._check_predictable(encoded.input_ids[1:].numpy())
            return WholeSample(**vars(encoded)), self.text_inputs(encoded.input_ids)
        sample, about_boxes = write_objects(sample, self.family.boxes, self.media.resized)
        text, spans, notice = self._render(sample)
        # Of a text that is far too long, only the start is encoded. The processor needs every placeholder.
        ends = [stop for _, stop in self._placeholders_in(text, sample.media)] if sample.media else []
        length = max([self._length_to_encode(text, ()), *ends])
        text, is_partial = text[:length], length < len(text)
        # Such a processor's `text` attends both ways, so the replies must be apart from it.
        prompt_end = min(spans[0][0], length) if self._takes_suffix and spans else length
        inputs = self._call(sample, text[:prompt_end], text[prompt_end:])
        inputs |= self._for_other_readers(text[: spans[0][0] if spans else length], inputs)
        input_ids = inputs["input_ids"][0]

        plain, offsets = self._tokenized(text, prompt_end)
        is_text = overlapped(offsets, self._placeholders_in(text, sample.media)) < 0
        wanted = (overlapped(offsets, spans) >= 0) & is_text
        self._ids.check_embedded(plain[is_text])
        self._check_predictable(plain[wanted])
        places = places_among(plain, input_ids.numpy())
        if (places[wanted] < 0).any():
            raise BadSample("has a reply that the processor rewrites, so its tokens cannot be found. Remove the row.")
        supervised = np.zeros(len(input_ids), dtype=bool)
        supervised[places[wanted]] = True
        supervised[:1] = False

        inserted = np.full(len(input_ids), bool(sample.media))
        inserted[places[is_text & (places >= 0)]] = False
        inserted[places.max() + 1 :] = False  # A processor may close the text with tokens of its own.
        edges = np.flatnonzero(np.diff(inserted, prepend=False, append=False)).reshape(-1, 2).tolist()
        notice = "; ".join(filter(None, (notice or self._tokenize.notice(text, plain, offsets), about_boxes)))
        marks = torch.from_numpy(supervised)
        runs = tuple((start, stop) for start, stop in edges)
        return WholeSample(input_ids, marks, notice=notice, is_partial=is_partial, inserted=runs), inputs

    def prompt_inputs(self, question: Sample) -> ModelInputs:
        """Returns the arguments with which the model's own `generate` writes the next reply."""
        self._check_media(question)
        text, _ = self.template.prompt(self.grounded(question))
        return self._call(question, text, "")

    def text_inputs(self, input_ids: torch.Tensor) -> ModelInputs:
        """Returns what the processor would make of a document that has these tokens and no media."""
        example, inputs = self.process(Sample((Turn("document", ("Some words of text.",)),)))
        for name, value in inputs.items():
            if name != "input_ids" and isinstance(value, torch.Tensor) and value.shape[:2] == (1, len(example)):
                if not value[:, -1].equal(value[:, -2]):
                    raise BadSample(f"needs the processor's {name}, which it makes only of a whole text.")
                inputs[name] = value[:, -1:].repeat_interleave(len(input_ids), 1)
        return inputs | {"input_ids": input_ids[None]}

    def _check_media(self, sample: Sample) -> None:
        for kind, count in (Counter(item.kind for item in sample.media) or {TEXT: 1}).items():
            calling = self.callings.get(kind, "its processor reads none")
            if isinstance(calling, str):
                what = "text alone" if kind == TEXT else kind
                raise BadSample(
                    f"has {what}, which this model does not take: {calling}. Remove the row, or change the model."
                )
            if count > 1 and not calling.several:
                raise BadSample(f"has {count} {kind} items, and this model takes one. Split or remove the row.")
        for part in (part for turn in sample.turns for part in turn.parts if isinstance(part, str)):
            if token := next((token for token in self._media_tokens if token in part), None):
                raise BadSample(f"has the model's {token} token in its text. Remove that token.")

    def _call(self, sample: Sample, text: str, suffix: str) -> ModelInputs:
        arguments: dict[str, Any] = {"text": [text], "return_tensors": "pt"}
        bos, is_bare = self._tokenizer.bos_token, not media_readers(self.processor)
        if (bos and text.startswith(bos)) or (
            is_bare and not sample.is_document
        ):  # as transformers' apply_chat_template
            arguments["add_special_tokens"] = False
        if suffix:  # The processor ends it itself.
            arguments["suffix"] = [suffix.rstrip().removesuffix(self._tokenizer.eos_token or "")]
        call = self.processor
        for kind in dict.fromkeys(item.kind for item in sample.media) or [TEXT]:
            calling = self.callings[kind]
            assert isinstance(calling, Calling)
            arguments |= self._content([item for item in sample.media if item.kind == kind], calling.nested)
            arguments |= calling.options
            call = self._tokenizer if calling.by_tokenizer else call
        try:
            output = call(**arguments)
        except Exception as error:  # Which one depends on the processor, and the row is the user's.
            raise BadSample(f"is rejected by the processor ({type(error).__name__}: {error}). Remove it.") from None
        return {name: value for name, value in output.items() if name not in ("labels", "video_metadata")}

    def _for_other_readers(self, prompt: str, inputs: ModelInputs) -> ModelInputs:
        """A module with a tokenizer of its own, such as a Q-Former, reads both ways, and so gets only the prompt."""
        replaced: ModelInputs = {}
        for reader in (name.removesuffix("_input_ids") for name in inputs if name.endswith("_input_ids")):
            if tokenizer := getattr(self.processor, f"{reader}_tokenizer", None):
                tokens = tokenizer([prompt], truncation=True, return_tensors="pt")
                replaced |= {f"{reader}_{name}": x for name, x in tokens.items() if f"{reader}_{name}" in inputs}
        return replaced

    def _content(self, items: Sequence[Media], nested: bool) -> dict[str, Any]:
        """Returns the processor's arguments for items of one kind."""
        joined: dict[str, Any] = {}
        for item in items:
            for name, value in READERS[item.kind].content(item, self.header(item)).items():
                value = value[0] if name == "videos" else value
                joined[name] = [*joined.get(name, ()), *value] if isinstance(value, list) else value
        return {name: [value] if nested and name in ("images", "videos") else value for name, value in joined.items()}

    def _tokenized(self, text: str, prompt_end: int) -> tuple[np.ndarray, np.ndarray]:
        ids, offsets = self._tokenize(text[:prompt_end], False)
        if prompt_end == len(text):
            return ids, offsets
        more_ids, more_offsets = self._tokenize(text[prompt_end:], False)
        return np.concatenate([ids, more_ids]), np.concatenate([offsets, more_offsets + prompt_end])

    def _placeholders_in(self, text: str, media: Sequence[Media]) -> list[Range]:
        written = {self.template.media_text(item.kind).strip() for item in media} | set(self._media_tokens)
        pattern = "|".join(map(re.escape, sorted(written - {""}, key=len, reverse=True)))
        return [match.span() for match in re.finditer(pattern or "(?!)", text)]

    def _check_predictable(self, ids: np.ndarray) -> None:
        for index in ids[ids >= self._logits].tolist():
            token = self._tokenizer.convert_ids_to_tokens(index)
            raise BadSample(f"has the token {token} in a reply, and the model has no logit for it. Remove it.")


def _has_suffix(processor: Any) -> bool:
    """transformers 5.17 declares it among the options for text, and not as an argument."""
    for_text = processor.valid_processor_kwargs.__annotations__.get("text_kwargs")
    return "suffix" in {*inspect.signature(processor).parameters, *getattr(for_text, "__annotations__", ())}
