"""Turns a `Sample` into tokens and labels from its text and its media's headers, and media into tensors."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from megamm.data.chat import ChatTemplate, Range
from megamm.data.media.audio import sound_track
from megamm.data.media.kinds import READERS
from megamm.data.sample import Media, Sample
from megamm.errors import BadSample
from megamm.families.family import Family, MediaPlan, Modality
from megamm.families.host_geometry import Tensors, made_ahead, names_on_host


@dataclass(frozen=True)
class PlacedMedia:
    media: Media
    plan: MediaPlan
    tokens: torch.Tensor  # the places in the sample that its features fill
    extent: range  # those, and the tokens around them that the model expects beside them


@dataclass(frozen=True)
class EncodedSample:
    input_ids: torch.Tensor  # [n]
    supervised: torch.Tensor  # [n] bool: the tokens that the model must generate
    media: tuple[PlacedMedia, ...] = ()
    notice: str = ""

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def media_tokens(self) -> int:
        return sum(len(item.tokens) for item in self.media)

    def predictions(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Which tokens predict something, and what. The last would predict the first, which is never supervised."""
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
    labels: tuple[str, ...] = ()  # a classifier's

    def __init__(self, processor: Any, family: Family, skeleton: Any) -> None:
        self.processor, self.family = processor, family
        self.template = ChatTemplate(processor, family.closing)
        self._backbone = skeleton.get_submodule(family.backbone)
        self._tokenizer = processor.tokenizer
        self._placeholders = {kind: m.placeholder(processor) for kind, m in family.modalities.items()}
        self._filled = {kind: m.feature_token(processor) for kind, m in family.modalities.items()}
        self._filled_ids = {kind: self._tokenizer.convert_tokens_to_ids(token) for kind, token in self._filled.items()}
        self._runs = re.compile(f"({'|'.join(map(re.escape, self._filled.values()))})\\1{{3,}}")
        self._openers = {kind: getattr(processor, m.opens) for kind, m in family.modalities.items() if m.opens}
        self._planned_ids = functools.lru_cache(1024)(  # Many items expand to the same text.
            lambda text: self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        )

    def encode(self, sample: Sample) -> EncodedSample:
        encoded = self.encode_whole(sample)
        if not encoded.supervised.any():
            raise BadSample("has no assistant reply to learn from. Add one or remove the row.")
        return encoded

    def encode_whole(self, sample: Sample) -> EncodedSample:
        """Whether or not it has a reply."""
        media = sample.media
        for item in media:
            if item.kind not in self._placeholders:
                takes = " and ".join(self._placeholders) or "text"
                raise BadSample(f"has {item}, and this model takes only {takes}. Remove the row, or change the model.")
        text, replies, notice = self.template.render(sample)
        planned = [self._planned(self._among(item, media)) for item in media]
        shortened = [self._shortened(written) for written, _ in planned]
        expanded, replies, expansions = self._expand(text, replies, media, [short for short, _ in shortened])
        self._check_openers(text, media)
        input_ids, offsets = self._tokenize(expanded, self.adds_special_tokens(sample, expanded))
        repeats = np.ones(len(input_ids), dtype=np.int64)
        for (_, runs), (start, _) in zip(shortened, expansions, strict=True):
            for place, count in runs.items():
                repeats[(offsets[:, 0] == start + place).argmax()] = count
        input_ids, offsets = input_ids.repeat(repeats), offsets.repeat(repeats, axis=0)

        supervised = np.zeros(len(input_ids), dtype=bool)
        for start, stop in replies:  # Any overlap counts: a reply's first space may merge with the header.
            supervised |= (offsets[:, 1] > start) & (offsets[:, 0] < stop) & (start < stop)
        placed = []
        for (_, tracks), (start, stop) in zip(planned, expansions, strict=True):
            inside = (offsets[:, 1] > start) & (offsets[:, 0] < stop)
            supervised &= ~(inside & (offsets[:, 0] >= start) & (offsets[:, 1] <= stop))
            places, framed = np.flatnonzero(inside), tracks[0][0].kind in self._openers
            for item, plan in tracks:
                features = inside & (input_ids == self._filled_ids[item.kind])
                if not features.any():
                    raise BadSample(f"{item} is too small to give a token. Remove the row.")
                supervised &= ~features
                extent = range(places[0] - framed, places[-1] + 1 + framed)
                placed.append(PlacedMedia(item, plan, torch.from_numpy(np.flatnonzero(features)), extent))
        supervised[:1] = False
        return EncodedSample(torch.from_numpy(input_ids), torch.from_numpy(supervised), tuple(placed), notice)

    def adds_special_tokens(self, sample: Sample, text: str) -> bool:
        """As transformers does: no second BOS, and nothing around what a bare tokenizer's template writes."""
        bos, complete = self._tokenizer.bos_token, not self._placeholders and sample.turns[0].role != "document"
        return not (complete or (bos and text.startswith(bos)))

    def positions(self, sample: EncodedSample) -> torch.Tensor:
        return self.family.positions(self._backbone, sample.input_ids, [item.plan for item in sample.media])

    def tracks(self, sample: Sample) -> list[Media]:
        """The media of the encoded sample, found without encoding it."""
        return [track for item in sample.media for track in self._with_sound(self._among(item, sample.media))]

    def tower_inputs(self, media: Media, patches: int | None = None) -> dict[str, torch.Tensor]:
        """Decodes the media and runs the processor, which must do what the plan said, now and when it had `patches`."""
        header, plan = self._plan(media)
        if patches not in (None, plan.patches):
            raise BadSample(f"{media} has another size than when it was measured. Start the run again.")
        modality = self._modality(media)
        content = READERS[media.kind].content(media, header) | modality.options(self.processor, header)
        with _rejecting(media):
            text = self._placeholders[media.kind]
            arguments = {"text": text, **content, "add_special_tokens": False, "return_tensors": "pt"}
            output = modality.process(self.processor, arguments)
        if output["input_ids"][0].tolist() != self._planned_ids(plan.text) or not all(
            torch.equal(torch.as_tensor(output[name]), value) for name, value in plan.geometry.items() if name in output
        ):
            raise BadSample(f"{media} is processed to another size than its header gives. Save it again, or cut it.")
        known = {**plan.geometry, **output}  # A tower may take an input that only some processors make.
        return {name: known[name] for name in modality.inputs if name in known}

    def placed_inputs(self, inputs: Tensors, ahead: bool) -> tuple[Tensors, Tensors]:
        """A tower's inputs for the device, and for the host. With `ahead`, it adds what it can make of their sizes."""
        names = names_on_host(self._backbone, self.family.inferred)
        if names and ahead:
            inputs = inputs | made_ahead(self._backbone, inputs)
        return {k: x for k, x in inputs.items() if k not in names}, {k: x for k, x in inputs.items() if k in names}

    def blank(self, kind: str) -> Media:
        return READERS[kind].blank

    def _among(self, item: Media, media: Sequence[Media]) -> Media:
        differs = self.family.modalities[item.kind].among_others
        return replace(item, alone=False) if differs and sum(other.kind == item.kind for other in media) > 1 else item

    def _modality(self, media: Media) -> Modality:
        modality = self.family.modalities[media.kind]
        return modality if media.alone else modality.among_others or modality

    def _plan(self, media: Media) -> tuple[Any, MediaPlan]:
        with _rejecting(media):
            header = READERS[media.kind].header(self.processor, media)
            return header, self._modality(media).plan(self.processor, self._backbone.config, header)

    def _with_sound(self, media: Media) -> list[Media]:
        """The item, and a video's sound if that is heard."""
        heard = self.family.modalities[media.kind].interleave and self.processor.video_processor.use_audio_in_video
        return [media, sound] if heard and (sound := sound_track(media)) else [media]

    def _planned(self, media: Media) -> tuple[str, list[tuple[Media, MediaPlan]]]:
        """What its placeholder expands to, and the tracks that fill that."""
        tracks = [(track, self._plan(track)[1]) for track in self._with_sound(media)]
        (_, plan), interleave = tracks[0], self.family.modalities[media.kind].interleave
        return interleave(self.processor, plan, tracks[1][1]) if interleave and tracks[1:] else plan.text, tracks

    def _shortened(self, text: str) -> tuple[str, dict[int, int]]:
        """With each run of a feature token cut to three, which spares the tokenizer most of a sample's tokens.

        Also says where each run's middle token is, and how many it stands for.
        """
        short, runs, done = "", {}, 0
        for run in self._runs.finditer(text):
            token = run.group(1)
            short += text[done : run.start()] + 3 * token
            runs[len(short) - 2 * len(token)], done = len(run.group()) // len(token) - 2, run.end()
        return short + text[done:], runs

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
        """The text with its placeholders written out, and where the replies and the media are in it."""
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

        def moved(offset: int) -> int:
            growth = (len(t) - len(m.group()) for m, t in zip(found, texts, strict=True) if m.end() <= offset)
            return offset + sum(growth)

        expanded, expansions, done = "", [], 0
        for match, expansion in zip(found, texts, strict=True):
            expanded += text[done : match.start()] + expansion
            expansions.append((len(expanded) - len(expansion), len(expanded)))
            done = match.end()
        return expanded + text[done:], [(moved(start), moved(stop)) for start, stop in replies], expansions

    def _tokenize(self, text: str, add_special_tokens: bool) -> tuple[np.ndarray, np.ndarray]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadSample("has half of a surrogate pair, such as a cut-off emoji. Remove it.") from None
        tokens = self._tokenizer(
            text,
            add_special_tokens=add_special_tokens,
            return_offsets_mapping=True,
            verbose=False,
        )
        offsets = np.fromiter(itertools.chain.from_iterable(tokens["offset_mapping"]), np.int64)
        return np.array(tokens["input_ids"], dtype=np.int64), offsets.reshape(-1, 2)


@contextlib.contextmanager
def _rejecting(media: Media) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        raise BadSample(f"{media} is rejected by the processor ({error}). Remove the row.") from None
