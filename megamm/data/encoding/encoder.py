"""Turns a `Sample` into tokens and labels from its text and its media's headers."""

import copy
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from megamm.data.encoding.chat import ChatTemplate, Range
from megamm.data.encoding.grounding.writing import write_objects
from megamm.data.encoding.media_encoder import MediaEncoder
from megamm.data.encoding.placeholders import PlacedMedia, Placeholders
from megamm.data.encoding.token_ids import IdCheck
from megamm.data.encoding.tokenizing import Tokenizing, overlapped, within
from megamm.data.sample import MaskedText, Media, Sample, TokenIds
from megamm.data.sources.dataset import Dataset
from megamm.data.sources.formats.unread import row_notices
from megamm.errors import BadSample
from megamm.families.conventions import steady_length
from megamm.families.family import Family


@dataclass(frozen=True)
class EncodedSample:
    input_ids: torch.Tensor  # [n]
    supervised: torch.Tensor  # [n] bool: the tokens that the model must generate
    media: tuple[PlacedMedia, ...] = ()
    notice: str = ""
    is_partial: bool = False  # only the start of a sample that is far too long
    position_ids: torch.Tensor | None = None  # [n] or [axes, n], once it is on its way to a batch

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def media_tokens(self) -> int:
        return sum(len(item.tokens) for item in self.media)

    @property
    def size(self) -> str:
        """Returns the sample's length, for messages."""
        return f"{'over ' if self.is_partial else ''}{len(self)} tokens ({self.media_tokens} for media)"

    def predictions(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns which tokens predict, and what. The last would predict the first, which is never supervised."""
        return self.supervised.roll(-1), self.input_ids.roll(-1)

    def cut(self, most: int) -> "EncodedSample | None":
        """Ends at the last supervised token that fits, and so never inside media. None if there is none."""
        kept = self.supervised[:most].nonzero()
        if not len(kept):
            return None
        stop = int(kept[-1]) + 1
        media = tuple(item for item in self.media if item.tokens[-1] < stop)
        return EncodedSample(self.input_ids[:stop], self.supervised[:stop], media, self.notice)


class Encoder:
    def __init__(
        self,
        processor: Any,
        family: Family,
        skeleton: Any,
        seq_length: int | None = None,
        train_on_prompt: bool = False,
        role: str = "model",
    ) -> None:
        """Of a text that is far longer than `seq_length` tokens, only the start is encoded.

        `role` is what messages call the model.
        """
        self.processor, self.family, self.role = processor, family, role
        self.seq_length, self.train_on_prompt = seq_length, train_on_prompt
        self._tokenize = Tokenizing(processor.tokenizer)
        self.template = ChatTemplate(processor, family.closing, family.empty_system)
        self._backbone = skeleton.get_submodule(family.backbone)
        self._tokenizer, self.steady_length = processor.tokenizer, steady_length(skeleton.config)
        self._context_length = getattr(skeleton.config.get_text_config(), "max_position_embeddings", None)
        rows = skeleton.config.get_text_config().vocab_size
        self.media = MediaEncoder(processor, family, self._backbone)
        self._placeholders = Placeholders(processor, family)
        self._ids = IdCheck(self._tokenizer, rows, self._placeholders.feature_ids.values(), role)

    @property
    def media_tokens(self) -> list[str]:
        """The tokens that only media may put in a sample's text."""
        return self._placeholders.tokens

    def describe(self) -> list[Any]:
        """Returns the settings, besides the processor's, on which a row's tokens and its soundness depend."""
        return [self.train_on_prompt]

    def unlimited(self) -> Self:
        """Returns an encoder that encodes all of a text, however long."""
        encoder = copy.copy(self)
        encoder.seq_length = sys.maxsize
        return encoder

    def read(self, dataset: Dataset, row: int) -> tuple[Sample, ...]:
        """Returns a sample for each sequence that the row trains."""
        return (dataset[row],)

    def notices(self, sample: Sample) -> list[str]:
        return row_notices(sample, reads_label=False)

    def encode(self, sample: Sample) -> EncodedSample:
        encoded = self.encode_whole(sample)
        if not (encoded.supervised.any() or encoded.is_partial):
            raise BadSample("has no assistant reply to learn from. Add one or remove the row.")
        return encoded

    def encode_whole(self, sample: Sample, as_prompt: bool = False) -> EncodedSample:
        """Encodes a sample, whether or not it has a reply. `as_prompt` asks for one more, and supervises nothing."""
        if sample.tokens is not None:
            return self._encode_ids(sample.tokens)
        self._check_kinds(sample)
        sample, about_boxes = write_objects(sample, self.family.boxes, self.media.resized)
        sample, tracks = self.media.with_tracks(sample)
        text, spans, notice = (self.template.prompt(sample)[0], [], "") if as_prompt else self._render(sample)
        planned = [self.media.expansion(item) for item in tracks]
        shortened = [self._placeholders.shortened(written) for written, _ in planned]
        short_texts = [short for short, _ in shortened]
        expanded, spans, expansions = self._placeholders.expand(text, spans, sample.media, short_texts)
        self._placeholders.check_openers(text, sample.media)
        frames = self._frames(expanded, sample, expansions) if spans else []

        length = self._length_to_encode(expanded, expansions)
        expansions = [(start, stop) for start, stop in expansions if stop <= length]
        input_ids, offsets = self._tokenize(expanded[:length], self.adds_special_tokens(sample, expanded))
        self._ids.check_embedded(input_ids)
        notice = notice or self._tokenize.notice(expanded, input_ids, offsets)
        notice = "; ".join(filter(None, (notice, about_boxes)))
        repeats, starts = np.ones(len(input_ids), dtype=np.int64), np.maximum.accumulate(offsets[:, 0])
        for (_, runs), (start, _) in zip(shortened, expansions, strict=False):
            for place, count in runs.items():
                repeats[starts.searchsorted(start + place)] = count
        input_ids, offsets = input_ids.repeat(repeats), offsets.repeat(repeats, axis=0)

        # Any overlap counts: a reply's first space may merge with the header.
        supervised = (overlapped(offsets, spans) >= 0) & ~within(offsets, frames)
        supervised[:1] = False
        owners = overlapped(offsets, expansions)
        placed = tuple(self._placeholders.placed(input_ids, owners, planned[: len(expansions)]))
        for track in placed:
            supervised[track.tokens.numpy()] = False
        ids, marks = torch.from_numpy(input_ids), torch.from_numpy(supervised)
        return EncodedSample(ids, marks, placed, notice, is_partial=length < len(expanded))

    def grounded(self, sample: Sample) -> Sample:
        """Returns the sample with its names and boxes as this model's text, which a chat template needs."""
        return write_objects(sample, self.family.boxes, self.media.resized)[0] if sample.objects else sample

    def check_positions(self, sample: EncodedSample) -> None:
        """Refuses a reference model's sample that is too long for it, since --seq-length does not bound those."""
        if self.steady_length and len(sample) > self.steady_length:
            raise BadSample(
                f"has {sample.size}. Beyond {self.steady_length}, the {self.role} changes its positions with the "
                f"longest sample beside them. Shorten the row, or give the {self.role} smaller images."
            )

    def adds_special_tokens(self, sample: Sample, text: str) -> bool:
        """As transformers does: no second BOS, and nothing around what a bare tokenizer's template writes."""
        is_bare = self.family.bare_template or not self.family.modalities
        bos, complete = self._tokenizer.bos_token, is_bare and not sample.is_document
        return not (complete or (bos and text.startswith(bos)))

    def positions(self, sample: EncodedSample) -> torch.Tensor:
        return self.family.positions(self._backbone, sample.input_ids, [item.plan for item in sample.media])

    def _encode_ids(self, tokens: TokenIds) -> EncodedSample:
        """Takes the ids as they are, as Megatron does: with no BOS or end token that they lack."""
        ids = tokens.array()
        return EncodedSample(torch.from_numpy(ids), torch.arange(len(ids)) > 0, notice=self._ids.check_document(ids))

    def _check_kinds(self, sample: Sample) -> None:
        kinds = self.family.modalities
        for item in sample.media:
            if item.kind not in kinds:
                takes = " and ".join(kinds) or "text"
                other = "add --own-forward" if self.family.inferred and kinds else "change the model"
                raise BadSample(f"has {item}, and this model takes only {takes}. Remove the row, or {other}.")

    def _render(self, sample: Sample) -> tuple[str, list[Range], str]:
        """Returns the text, the ranges of it that are supervised but for media, and a notice."""
        text, spans, notice = self.template.render(sample)
        replies = [turn for turn in sample.turns if turn.role in ("assistant", "document")]
        if self.train_on_prompt and (spans or any(turn.role == "assistant" for turn in replies)):
            spans = [(0, len(text))]
            if any(not turn.trained or MaskedText in map(type, turn.parts) for turn in replies):
                notice = notice or "--train-on-prompt also trains the replies and the text that rows mark as untrained"
        return text, [(start, stop) for start, stop in spans if start < stop], notice

    def _frames(self, text: str, sample: Sample, expansions: Sequence[Range]) -> list[Range]:
        """Returns each expansion, with what the template writes around it where supervised text may be beside it."""
        roles = [turn.role for turn in sample.turns for part in turn.parts if isinstance(part, Media)]
        frames = []
        for item, role, (start, stop) in zip(sample.media, roles, expansions, strict=True):
            if role in ("assistant", "document"):
                written = self.template.media_text(item.kind)
            else:  # A line break after an image is text of the prompt.
                written = self.template.media_text(item.kind).strip() if self.train_on_prompt else ""
            before, _, after = written.partition(self._placeholders.by_kind[item.kind])
            left = start - len(before) if text.endswith(before, 0, start) else start
            frames.append((left, stop + len(after) if text.startswith(after, stop) else stop))
        return frames

    def _length_to_encode(self, text: str, expansions: Sequence[Range]) -> int:
        """Returns how many characters are encoded, which never ends inside media."""
        most = self.seq_length or self._context_length
        length = self._tokenize.characters_for(text, most) if most else len(text)
        if length < len(text) and not self.seq_length:
            raise BadSample(f"has far more than the {most} tokens that the model takes. Shorten or remove the row.")
        return max([length, *(stop for start, stop in expansions if start < length)])
