"""Turns a `Sample` into tokens and labels from its text and its media's headers, and media into tensors."""

import bisect
import contextlib
import copy
import functools
import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from megamm.data.encoding.chat import ChatTemplate, Range
from megamm.data.encoding.grounding.writing import write_objects
from megamm.data.encoding.token_ids import IdCheck
from megamm.data.encoding.tokenizing import Tokenizing, overlapped, within
from megamm.data.media.audio import sound_track
from megamm.data.media.kinds import READERS
from megamm.data.media.reduction import reduction_for
from megamm.data.media.video import part_of
from megamm.data.sample import MaskedText, Media, Sample, TokenIds
from megamm.data.sources.dataset import Dataset
from megamm.data.sources.formats.unread import row_notices
from megamm.errors import BadSample
from megamm.families.conventions import steady_length
from megamm.families.family import Family, MediaPlan, Modality
from megamm.families.host_geometry import Tensors, made_ahead, names_on_host
from megamm.families.patches import StillPatches, can_cut, cut_patches, joined_patches

type Decoded = Mapping[str, torch.Tensor | StillPatches]
# What an item's placeholder expands to, and the tracks that fill that.
_Planned = tuple[str, list[tuple[Media, MediaPlan]]]


@dataclass(frozen=True)
class PlacedMedia:
    media: Media
    plan: MediaPlan
    tokens: torch.Tensor  # the places in the sample that its features fill
    extent: range  # those, and the tokens around them that the model expects beside them
    parts: tuple[int, ...] = ()  # the features of each, if it is a video that several ranks encode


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
        self._embedding_rows = skeleton.config.get_text_config().vocab_size
        self._placeholders = {kind: m.placeholder(processor) for kind, m in family.modalities.items()}
        self._filled = {kind: m.feature_token(processor) for kind, m in family.modalities.items()}
        self._filled_ids = {kind: self._tokenizer.convert_tokens_to_ids(token) for kind, token in self._filled.items()}
        self._check_ids = IdCheck(self._tokenizer, self._embedding_rows, self._filled_ids.values(), role)
        self._runs = re.compile(f"({'|'.join(map(re.escape, self._filled.values()))})\\1{{3,}}")
        self._openers = {kind: getattr(processor, m.opens) for kind, m in family.modalities.items() if m.opens}
        self._image_plans = functools.lru_cache(4096)(  # An image is planned twice, and many have the same size.
            lambda plan, header: plan(processor, self._backbone.config, header)
        )
        self._planned_ids = functools.lru_cache(1024)(  # Many items expand to the same text.
            lambda text: self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        )

    @property
    def media_tokens(self) -> list[str]:
        """The tokens that only media may put in a sample's text."""
        return sorted({*self._placeholders.values(), *self._filled.values(), *self._openers.values()})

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
        for item in sample.media:
            if item.kind not in self._placeholders:
                takes = " and ".join(self._placeholders) or "text"
                other = "add --own-forward" if self.family.inferred and self._placeholders else "change the model"
                raise BadSample(f"has {item}, and this model takes only {takes}. Remove the row, or {other}.")
        sample, about_boxes = write_objects(sample, self.family.boxes, self._resized)
        sample, tracks = self._with_tracks(sample)
        text, spans, notice = (self.template.prompt(sample)[0], [], "") if as_prompt else self._render(sample)
        planned = [self._planned(item) for item in tracks]
        shortened = [self._shortened(written) for written, _ in planned]
        expanded, spans, expansions = self._expand(text, spans, sample.media, [short for short, _ in shortened])
        self._check_openers(text, sample.media)
        frames = self._frames(expanded, sample, expansions) if spans else []

        length = self._length_to_encode(expanded, expansions)
        expansions = [(start, stop) for start, stop in expansions if stop <= length]
        input_ids, offsets = self._tokenize(expanded[:length], self.adds_special_tokens(sample, expanded))
        self._check_embedded(input_ids)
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
        placed = tuple(self._placed(input_ids, overlapped(offsets, expansions), planned[: len(expansions)]))
        for track in placed:
            supervised[track.tokens.numpy()] = False
        ids, marks = torch.from_numpy(input_ids), torch.from_numpy(supervised)
        return EncodedSample(ids, marks, placed, notice, is_partial=length < len(expanded))

    def grounded(self, sample: Sample) -> Sample:
        """Returns the sample with its names and boxes as this model's text, which a chat template needs."""
        return write_objects(sample, self.family.boxes, self._resized)[0] if sample.objects else sample

    def check_positions(self, sample: EncodedSample) -> None:
        """Refuses a reference model's sample that is too long for it, since --seq-length does not bound those."""
        if self.steady_length and len(sample) > self.steady_length:
            raise BadSample(
                f"has {sample.size}. Beyond {self.steady_length}, the {self.role} changes its positions with the "
                f"longest sample beside them. Shorten the row, or give the {self.role} smaller images."
            )

    def adds_special_tokens(self, sample: Sample, text: str) -> bool:
        """As transformers does: no second BOS, and nothing around what a bare tokenizer's template writes."""
        is_bare = self.family.bare_template or not self._placeholders
        bos, complete = self._tokenizer.bos_token, is_bare and sample.turns[0].role != "document"
        return not (complete or (bos and text.startswith(bos)))

    def positions(self, sample: EncodedSample) -> torch.Tensor:
        return self.family.positions(self._backbone, sample.input_ids, [item.plan for item in sample.media])

    def tracks(self, sample: Sample) -> list[Media]:
        """Returns the media of the encoded sample, found without encoding it."""
        return [track for tracks in self._with_tracks(sample)[1] for track in tracks]

    def plan(self, media: Media) -> tuple[Any, MediaPlan]:
        """Returns the media's header, and what the processor will make of it."""
        with _rejecting(media):
            header = READERS[media.kind].header(self.processor, media)
            if media.kind == "image":
                return header, self._image_plans(self._modality(media).plan, header)
            return header, self._modality(media).plan(self.processor, self._backbone.config, header)

    def tower_inputs(self, media: Media, dtype: torch.dtype | None = None, planned: Any = None) -> Tensors:
        """Decodes the media and runs the processor, which must do what `plan` said. `planned` is its result."""
        inputs = self.decoded(media, dtype, planned)
        return {name: joined_patches([x]) if isinstance(x, StillPatches) else x for name, x in inputs.items()}

    def decoded(self, media: Media, dtype: torch.dtype | None, planned: Any = None, reduces: bool = False) -> Decoded:
        """Returns `tower_inputs` in the form in which a worker sends them. `reduces` is --reduced-decoding."""
        header, plan = planned or self.plan(media)
        reduction = self._reduction(media, header, plan) if reduces else 1
        content = READERS[media.kind].content(media, header, reduction)
        if media.kind == "image" and self._cuts_patches:
            (image,), grid = content["images"], plan.geometry["image_grid_thw"]
            if image.size in (header, (header.width // reduction, header.height // reduction)):
                with _rejecting(media):
                    patches = cut_patches(self.processor.image_processor, image, grid, dtype)
                return {"pixel_values": patches, "image_grid_thw": grid}
        return self._processed(media, content, header, plan, dtype)

    def part_inputs(
        self, video: Media, slices: range, dtype: torch.dtype | None, planned: Any, reduces: bool = False
    ) -> Tensors:
        """Returns `tower_inputs` for those slices of a video, and decodes only their frames."""
        (header, plan), modality = planned, self._modality(video)
        depth = modality.cut.frames_a_slice(self.processor)
        part = part_of(header, slices.start * depth, slices.stop * depth)
        content = READERS[video.kind].content(video, part, self._reduction(video, header, plan) if reduces else 1)
        with _rejecting(video):
            arguments = self._arguments(video, content, header)
            output = modality.cut.process(self.processor, arguments, header, plan, slices.stop == plan.slices)
        return _taken(modality, output, dtype)

    def placed_inputs(self, inputs: Tensors, ahead: bool) -> tuple[Tensors, Tensors]:
        """Splits a tower's inputs between device and host. With `ahead`, it adds what follows from their sizes."""
        names = names_on_host(self._backbone, self.family.inferred)
        if names and ahead:
            inputs = inputs | made_ahead(self._backbone, inputs)
        return {k: x for k, x in inputs.items() if k not in names}, {k: x for k, x in inputs.items() if k in names}

    def _encode_ids(self, tokens: TokenIds) -> EncodedSample:
        """Takes the ids as they are, as Megatron does: with no BOS or end token that they lack."""
        ids = tokens.array()
        return EncodedSample(torch.from_numpy(ids), torch.arange(len(ids)) > 0, notice=self._check_ids(ids))

    def _arguments(self, media: Media, content: dict[str, Any], header: Any) -> dict[str, Any]:
        content, text = content | self._modality(media).options(self.processor, header), self._placeholders[media.kind]
        return {"text": text, **content, "add_special_tokens": False, "return_tensors": "pt"}

    def _processed(
        self, media: Media, content: dict[str, Any], header: Any, plan: MediaPlan, dtype: torch.dtype | None
    ) -> Tensors:
        modality = self._modality(media)
        with _rejecting(media):
            output = modality.process(self.processor, self._arguments(media, content, header))
        if output["input_ids"][0].tolist() != self._planned_ids(plan.text) or not all(
            torch.equal(torch.as_tensor(output[name]), value) for name, value in plan.geometry.items() if name in output
        ):
            raise BadSample(f"{media} is processed to another size than its header gives. Save it again, or cut it.")
        return _taken(modality, {**plan.geometry, **output}, dtype)  # Only some processors make all that it takes.

    @functools.cached_property
    def _cuts_patches(self) -> bool:
        """Says whether `cut_patches` gives every bit that this processor gives, with its settings, on a trial image."""
        resizer, inputs = self.processor.image_processor, self.family.modalities["image"].inputs
        if inputs != ("pixel_values", "image_grid_thw") or self.family.inferred or not can_cut(resizer):
            return False
        noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(131, 203, 3), dtype=np.uint8))
        try:
            header, plan = self.plan(media := Media("image", noise))
            stock = self._processed(media, {"images": [noise]}, header, plan, None)["pixel_values"]
        except BadSample:  # The message should name an image of the user's.
            return False
        ours = joined_patches([cut_patches(resizer, noise, plan.geometry["image_grid_thw"], None)])
        return ours.dtype == stock.dtype and torch.equal(ours, stock)

    def _reduction(self, media: Media, header: Any, plan: MediaPlan) -> int:
        # An inferred plan may not count patches, and a model that is told an image's size must be told the true one.
        if media.kind == "audio" or self.family.inferred or "image_sizes" in self._modality(media).inputs:
            return 1
        config = self._backbone.config
        patch_size = int(np.max(config.vision_config.patch_size))  # Some configs give it for each side.
        plan_of = functools.partial(self._modality(media).plan, self.processor, config)
        return reduction_for(header, plan, patch_size, plan_of)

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
            before, _, after = written.partition(self._placeholders[item.kind])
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

    def _placed(self, input_ids: np.ndarray, owners: np.ndarray, planned: Sequence[_Planned]) -> Iterator[PlacedMedia]:
        """`owners` gives each token the number of the item whose expansion it is part of, or -1."""
        owned = np.flatnonzero(owners >= 0)
        bounds = owners[owned].searchsorted(np.arange(len(planned) + 1))
        for (_, tracks), (first, last) in zip(planned, itertools.pairwise(bounds), strict=True):
            places, framed = owned[first:last], tracks[0][0].kind in self._openers
            for item, plan in tracks:
                features = places[input_ids[places] == self._filled_ids[item.kind]]
                if not len(features):
                    raise BadSample(f"{item} is too small to give a token. Remove the row.")
                extent = range(places[0] - framed, places[-1] + 1 + framed)
                yield PlacedMedia(item, plan, torch.from_numpy(features), extent)

    def _with_tracks(self, sample: Sample) -> tuple[Sample, list[list[Media]]]:
        """Finds each item's tracks. Where videos are heard, a sound right after one is its track, and no item."""
        counts = Counter(item.kind for item in sample.media)
        turns, tracks = [], list[list[Media]]()
        for turn in sample.turns:
            parts, takes_sound = [], False
            for part in turn.parts:
                if not isinstance(part, Media):
                    takes_sound = takes_sound and not part.strip()
                elif takes_sound and part.kind == "audio":
                    video = tracks[-1][0]
                    tracks[-1].append(part if part.is_clip else replace(part, start=video.start, end=video.end))
                    takes_sound = False
                    continue
                else:
                    differs = self.family.modalities[part.kind].among_others and counts[part.kind] > 1
                    tracks.append([replace(part, alone=False) if differs else part])
                    takes_sound = self._is_heard(part)
                parts.append(part)
            turns.append(replace(turn, parts=tuple(parts)))
        for item in tracks:
            if len(item) == 1 and self._is_heard(item[0]) and (sound := sound_track(item[0])):
                item.append(sound)
        return replace(sample, turns=tuple(turns)), tracks

    def _is_heard(self, media: Media) -> bool:
        return bool(self.family.modalities[media.kind].interleave and self.processor.video_processor.use_audio_in_video)

    def _modality(self, media: Media) -> Modality:
        modality = self.family.modalities[media.kind]
        return modality if media.alone else modality.among_others or modality

    def _resized(self, image: Media) -> tuple[int, int]:
        _, rows, columns = self.plan(image)[1].geometry["image_grid_thw"][0].tolist()
        patch = self.processor.image_processor.patch_size
        return columns * patch, rows * patch

    def _planned(self, media: Sequence[Media]) -> _Planned:
        tracks = [(track, self.plan(track)[1]) for track in media]
        (_, plan), interleave = tracks[0], self.family.modalities[media[0].kind].interleave
        return interleave(self.processor, plan, tracks[1][1]) if interleave and tracks[1:] else plan.text, tracks

    def _shortened(self, text: str) -> tuple[str, dict[int, int]]:
        """Cuts each run of a feature token to three, which spares the tokenizer most of a sample's tokens.

        Also says where each run's middle token is, and how many it stands for.
        """
        short, runs, done = "", {}, 0
        for run in self._runs.finditer(text):
            token = run.group(1)
            short += text[done : run.start()] + 3 * token
            runs[len(short) - 2 * len(token)], done = len(run.group()) // len(token) - 2, run.end()
        return short + text[done:], runs

    def _check_embedded(self, input_ids: np.ndarray) -> None:
        """A tokenizer may have tokens that the embedding has no row for. Only those that features replace need none."""
        for index in input_ids[input_ids >= self._embedding_rows].tolist():
            if index not in self._filled_ids.values():
                token = self._tokenizer.convert_ids_to_tokens(index)
                raise BadSample(
                    f"has the token {token}, whose id {index} is beyond the embedding's {self._embedding_rows} rows. "
                    f"Give it a row with --add-tokens '{token}'."
                )

    def _check_openers(self, text: str, media: Sequence[Media]) -> None:
        for kind, opener in self._openers.items():
            items = sum(self._openers.get(item.kind) == opener for item in media)
            placeholder = self._placeholders[kind]
            if text.count(opener) != items or text.count(opener + placeholder) != text.count(placeholder):
                raise BadSample(
                    f"needs the model's {opener} token before each such media item and nowhere else. "
                    "Remove that token from the text, or fix the chat template."
                )

    def _expand(
        self, text: str, replies: list[Range], media: Sequence[Media], texts: Sequence[str]
    ) -> tuple[str, list[Range], list[Range]]:
        """Returns the text with its placeholders written out, and where the replies and the media are in it."""
        expected = [self._placeholders[item.kind] for item in media]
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


def _taken(modality: Modality, made: Mapping[str, torch.Tensor], dtype: torch.dtype | None) -> Tensors:
    """Returns what the tower takes of all that was `made`."""
    inputs = {name: made[name] for name in modality.inputs if name in made}
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}


@contextlib.contextmanager
def _rejecting(media: Media) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        raise BadSample(f"{media} is rejected by the processor ({error}). Remove the row.") from None
