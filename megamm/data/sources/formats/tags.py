"""Puts a row's media where its tags or its bare parts say."""

import itertools
import re
from collections.abc import Mapping, Sequence

from megamm.data import limits
from megamm.data.sample import KINDS, MaskedText, Media
from megamm.data.sources.formats.locate import Locator, file_name, kind_of
from megamm.data.sources.formats.partial_turn import MediaTiming, PartialTurn, Placeholder
from megamm.errors import BadSample


class NoMedia(BadSample):
    """A row has tags of a kind, and no media of that kind."""


def _tag(pattern: str) -> re.Pattern[str]:
    """Compiles a tag with the newline that sets it off in LLaVA's files. The template adds its own."""
    return re.compile(rf"\r?\n(?:{pattern})\Z|(?:{pattern})(?:\r?\n)?")


_TAGS = {kind: _tag(f"<{kind}>") for kind in KINDS}
# XTuner's, DeepSeek-VL's and MiniGPT-4's. Unlike the plain tags, they also move the parts of their message.
_PLACING_TAGS = {
    "image": _tag("<img><IMG_CONTEXT></img>|<IMG_CONTEXT>|<image_placeholder>|<Img><ImageHere></Img>|<ImageHere>"),
    "video": _tag("<VIDEO_CONTEXT>"),
}
_NUMBERED = {kind: rf"<\|?{kind}[ _-]?\d{{1,4}}\|?>" for kind in KINDS}  # MMMU's <image 1>, Phi's <|image_1|>
_NAMING_TAG = re.compile(r"<(img|video|audio)>([^<>\n]{1,4096})</\1>(?:\r?\n)?")  # Qwen-VL's <img>a.png</img>


def place_media(turns: Sequence[PartialTurn], listed: Mapping[str, list[Media]], locator: Locator) -> None:
    prompts = [turn for turn in turns if turn.role != "assistant"]
    replies = [turn for turn in turns if turn.role == "assistant"]
    for turn in prompts:
        _read_naming_tags(turn, locator)
        for kind, tag in _PLACING_TAGS.items():
            _move_to_tags(turn, kind, tag)
    has = {kind: bool(listed[kind] or _count_places(turns, kind)) for kind in KINDS}
    tags = {kind: kind for kind in KINDS}
    if has["video"] and not has["image"] and not any("<video>" in text for text in _texts(prompts)):
        tags = {"video": "image", "audio": "audio"}  # as in LLaVA-Video
    for kind, name in tags.items():
        # The other two are HTML elements as well, so in a row without such media they are mostly just text.
        if has[kind] or kind == "image" or any(text.startswith(f"<{name}>") for text in _texts(prompts)):
            for turn in prompts:
                _split_at_tags(turn, kind, name)
    for kind in reversed(KINDS):
        if listed[kind] and not _count_places(turns, kind):
            _split_at_numbers(prompts, kind, len(listed[kind]))
        if _count_places(turns, kind) < len(listed[kind]):  # Otherwise a tag in a reply is text.
            for turn in replies:
                _split_at_tags(turn, kind, kind)
        _fill(turns, kind, listed[kind])


def _texts(turns: Sequence[PartialTurn]) -> list[str]:
    return [text for turn in turns for text in turn.texts]


def _places(turn: PartialTurn, kind: str) -> list[int]:
    return [place for place, part in enumerate(turn.parts) if not isinstance(part, str) and part.kind == kind]


def _count_places(turns: Sequence[PartialTurn], kind: str) -> int:
    return sum(len(_places(turn, kind)) for turn in turns)


def _count_tags(turn: PartialTurn, tag: re.Pattern[str]) -> int:
    tags = (match for text in turn.texts if "<" in text for match in tag.finditer(text))
    count = len(list(itertools.islice(tags, limits.MEDIA_ITEMS + 1)))
    if count > limits.MEDIA_ITEMS:
        raise BadSample(f"has tags for more than {limits.MEDIA_ITEMS} media items. Split it.")
    return count


def _like(part: str, text: str) -> str:
    """Returns a piece of a part's text, which is masked if the part is."""
    return MaskedText(text) if isinstance(part, MaskedText) else text


def _split(turn: PartialTurn, tag: re.Pattern[str], items: Sequence[Media | Placeholder | None]) -> None:
    """Replaces each tag by the next item. For None, the tag stays text."""
    coming = iter(items)
    parts: list[str | Media | Placeholder] = []
    for part in turn.parts:
        if not isinstance(part, str):
            parts.append(part)
            continue
        done = 0
        for match in tag.finditer(part):
            if (item := next(coming)) is not None:
                parts += [_like(part, part[done : match.start()]), item]
                done = match.end()
        parts.append(_like(part, part[done:]))
    turn.parts = [part for part in parts if part != ""]


def _read_naming_tags(turn: PartialTurn, locator: Locator) -> None:
    if not _count_tags(turn, _NAMING_TAG):
        return
    items: list[Media | None] = []
    for text in turn.texts:
        for element, name in _NAMING_TAG.findall(text):
            kind = "image" if element == "img" else element
            is_media = kind_of(file_name(name)) == kind or re.match(r"\s*https?://", name)
            items.append(locator.media(kind, name) if is_media else None)
    if any(items):
        _split(turn, _NAMING_TAG, items)


def _move_to_tags(turn: PartialTurn, kind: str, tag: re.Pattern[str]) -> None:
    if not (tags := _count_tags(turn, tag)):
        return
    given = [part for part in turn.parts if not isinstance(part, str) and part.kind == kind]
    if given and tags != len(given):
        raise BadSample(f"has a message with {tags} {kind} tag(s) and {len(given)} {kind} part(s). Give one for each.")
    turn.parts = [part for part in turn.parts if isinstance(part, str) or part.kind != kind]
    _split(turn, tag, given or [Placeholder(kind)] * tags)


def _split_at_tags(turn: PartialTurn, kind: str, name: str) -> None:
    tags, given = _count_tags(turn, _TAGS[name]), len(_places(turn, kind))
    if not tags:
        return
    if not given:
        _split(turn, _TAGS[name], [Placeholder(kind)] * tags)
    elif tags == given:  # A tag beside a part means the same item.
        parts = [_like(part, _TAGS[name].sub("", part)) if isinstance(part, str) else part for part in turn.parts]
        turn.parts = [part for part in parts if part != ""]
    else:
        raise BadSample(f"has a message with {tags} <{name}> tag(s) and {given} {kind} part(s). Remove the tags.")


def _split_at_numbers(prompts: Sequence[PartialTurn], kind: str, count: int) -> None:
    """Reads numbered tags, if they name each item once and in order. Otherwise they are references within the text."""
    tag = _tag(_NUMBERED[kind])
    counts = [_count_tags(turn, tag) for turn in prompts]
    if sum(counts) != count:
        return
    numbers = [int(re.sub(r"\D", "", found)) for text in _texts(prompts) for found in tag.findall(text)]
    if numbers in (list(range(count)), list(range(1, count + 1))):
        for turn, tags in zip(prompts, counts, strict=True):
            if tags:
                _split(turn, tag, [Placeholder(kind)] * tags)


def _fill(turns: Sequence[PartialTurn], kind: str, media: list[Media]) -> None:
    places = [(turn, place) for turn in turns for place in _places(turn, kind)]
    placeholders = [(turn, place) for turn, place in places if isinstance(turn.parts[place], Placeholder)]
    if media and not places:
        first = next((turn for turn in turns if turn.role in ("user", "document")), None)
        if first is None:
            raise BadSample(f"has {kind}s but no user turn to put them in. Add one, or pass --prompt.")
        first.parts[:0] = media
        return
    if len(media) == len(places):  # Tables and tars hold the content of what the parts name by path.
        placeholders = places
    if len(media) != len(placeholders):
        counts = f"has {len(placeholders) or len(places)} <{kind}> tag(s) and {len(media)} {kind}(s)."
        raise (BadSample if media else NoMedia)(f"{counts} Give one tag for each.")
    parts = [turn.parts[place] for turn, place in placeholders]
    numbers = [x.number if isinstance(x, Placeholder) and x.number is not None else n for n, x in enumerate(parts)]
    if sorted(numbers) != list(range(len(media))):
        raise BadSample(f"has {kind} parts whose `index` does not name each item once. Number them from 0.")
    for (turn, place), part, number in zip(placeholders, parts, numbers, strict=True):
        item = media[number]
        if isinstance(part, Placeholder):
            turn.parts[place] = part.timing.applied(item)
        elif isinstance(part, Media):
            _check_same(part, item)
            turn.parts[place] = MediaTiming(part.fps, part.start, part.end).applied(item)


def _check_same(part: Media, listed: Media) -> None:
    """Refuses a column's item in place of a part that names another file."""
    if part.source == listed.source:
        return
    if part.reference:
        name = file_name(part.reference)
        if kind_of(name) is None or not listed.reference or name == file_name(listed.reference):
            return
    raise BadSample(
        f"has {part} in a message, and {listed} in its place in a column such as `{part.kind}s`. Remove one, or "
        "pass --ignore-columns with that column."
    )
