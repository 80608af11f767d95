"""One sample as the page shows it: its tokens, and thumbnails of its decoded media."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream

from megamm.commands.thumbnails import some_frames, thumbnail
from megamm.data.encoding.encoder import EncodedSample
from megamm.data.encoding.grounding.regions import ImageRegion, regions_of
from megamm.data.encoding.placeholders import PlacedMedia
from megamm.data.encoding.rows import encode_groups
from megamm.data.encoding.whole_sample import WholeSample
from megamm.data.findings import Finding
from megamm.data.media.images import decode_image
from megamm.data.media.kinds import READERS
from megamm.data.sample import Media, Sample
from megamm.data.segments import row_of, segment_of
from megamm.data.setup import DataSetup
from megamm.errors import BadSample


class Token(NamedTuple):
    text: str
    style: str  # prompt, supervised or media
    repeats: int = 1  # in a run of media tokens


class MediaView(NamedTuple):
    caption: str
    thumbnails: list[str]  # base64 JPEG


class SampleView(NamedTuple):
    where: str
    length: int
    supervised: int
    tokens: list[Token]
    media: list[MediaView]


def view_row(setup: DataSetup, name: str, key: int, titles: Sequence[str]) -> list[SampleView] | Finding:
    """Returns a view of each of the sequences of a row or a segment, which `titles` name."""
    groups, findings = encode_groups(setup, name, row_of(key))
    if not groups:
        return findings[-1]
    group = groups[max(segment_of(key) - 1, 0)]
    dataset, processor = setup.datasets[name], setup.encoder.processor
    try:
        parts = zip(titles, group.samples, group.sequences, strict=True)
        view = functools.partial(_view_sample, processor, first_item=group.first_item)
        return [view(f"{dataset.where(key)} {title}".rstrip(), x, y) for title, x, y in parts]
    except BadSample as error:
        return setup.finding(name, row_of(key), "bad", error)


def _view_sample(processor: Any, where: str, parsed: Sample, sample: EncodedSample, first_item: int) -> SampleView:
    earlier_images = sum(item.kind == "image" for item in parsed.media[:first_item])
    regions, numbers, media = regions_of(parsed), itertools.count(earlier_images), []
    for item in sample.media:
        number = next(numbers) if item.media.kind == "image" else None
        media.append(_view_media(processor, item, [region for region in regions if region.image == number]))
    if isinstance(sample, WholeSample):  # Only the processor knows which tokens are whose.
        media = [MediaView(str(item), _thumbnails_of(item)) for item in parsed.media]
    tokens = _tokens(processor.tokenizer.backend_tokenizer, sample)
    return SampleView(where, len(sample), int(sample.supervised.sum()), tokens, media)


def _tokens(tokenizer: Any, sample: EncodedSample) -> list[Token]:
    """A character that takes several tokens appears at the last of them."""
    styles = ["supervised" if supervised else "prompt" for supervised in sample.supervised.tolist()]
    for place in itertools.chain.from_iterable(item.tokens.tolist() for item in sample.media):
        styles[place] = "media"
    for start, stop in sample.inserted if isinstance(sample, WholeSample) else ():
        styles[start:stop] = ["media"] * (stop - start)
    stream = DecodeStream(skip_special_tokens=False)
    texts = (stream.step(tokenizer, token) or "" for token in sample.input_ids.tolist())
    tokens: list[Token] = []
    for style, run in itertools.groupby(map(Token, texts, styles), lambda token: token.style):
        members = list(run)
        tokens += [members[-1]._replace(repeats=len(members))] if style == "media" else members
    return tokens


def _view_media(processor: Any, item: PlacedMedia, regions: Sequence[ImageRegion]) -> MediaView:
    reader = READERS[item.media.kind]
    header = reader.header(processor, item.media)
    content, facts = reader.content(item.media, header), [str(item.media)]
    images = content.get("images", [])
    if "videos" in content:
        frames = content["videos"][0][0]
        images = list((chosen := some_frames(frames)).values())
        times = ", ".join(f"{header.timestamps[index]:.1f}" for index in chosen)
        facts.append(f"{len(frames)} frames at {header.sampled_fps:.3g} fps, shown at {times} s")
    if images:
        facts.append(f"{header.width} x {header.height}")
    if regions:
        facts.append(f"boxes and points: {len(regions):,}")
    thumbnails = [thumbnail(image, regions) for image in images]
    return MediaView("; ".join([*facts, f"{len(item.tokens):,} tokens"]), thumbnails)


def _thumbnails_of(media: Media) -> list[str]:
    return [thumbnail(decode_image(media))] if media.kind == "image" else []
