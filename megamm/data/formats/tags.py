"""Puts a row's listed media where its `<image>`, `<video>` and `<audio>` tags or its bare parts say."""

import re
from collections.abc import Mapping, Sequence

from megamm.data.formats.messages import Draft, Slot
from megamm.data.sample import KINDS, Media
from megamm.errors import BadSample

# LLaVA's files set the tag off with a newline. That is the file's layout: the template adds its own.
_TAGS = {kind: re.compile(rf"\r?\n<{kind}>\Z|<{kind}>(?:\r?\n)?") for kind in KINDS}


def place_media(drafts: Sequence[Draft], listed: Mapping[str, list[Media]]) -> None:
    prompts = [draft for draft in drafts if draft.role != "assistant"]  # In a reply, a tag is text.
    has = {kind: bool(listed[kind]) or any(_places(draft, kind) for draft in drafts) for kind in KINDS}
    tags = {kind: kind for kind in KINDS}
    if has["video"] and not has["image"] and not any("<video>" in text for text in _texts(prompts)):
        tags = {"video": "image", "audio": "audio"}  # as in LLaVA-Video
    for kind, tag in tags.items():
        # The other two are HTML elements as well, so in a row without such media they are mostly just text.
        meant = has[kind] or kind == "image" or any(text.startswith(f"<{tag}>") for text in _texts(prompts))
        for draft in prompts if meant else ():
            _split_at_tags(draft, kind, tag)
    for kind in reversed(KINDS):
        _fill(drafts, kind, listed[kind])


def _texts(drafts: Sequence[Draft]) -> list[str]:
    return [part for draft in drafts for part in draft.parts if isinstance(part, str)]


def _places(draft: Draft, kind: str) -> list[int]:
    return [place for place, part in enumerate(draft.parts) if not isinstance(part, str) and part.kind == kind]


def _split_at_tags(draft: Draft, kind: str, tag: str) -> None:
    tags, given = sum(text.count(f"<{tag}>") for text in _texts([draft])), len(_places(draft, kind))
    if not tags:
        return
    if given and tags != given:
        raise BadSample(f"has a message with {tags} <{tag}> tag(s) and {given} {kind} part(s). Remove the tags.")
    parts: list[str | Media | Slot] = []
    for part in draft.parts:
        if not isinstance(part, str):
            parts.append(part)
        elif given:  # A tag beside a part means the same item.
            parts.append(_TAGS[tag].sub("", part))
        else:
            first, *rest = _TAGS[tag].split(part)
            parts.append(first)
            for piece in rest:
                parts += [Slot(kind), piece]
    draft.parts = [part for part in parts if part != ""]


def _fill(drafts: Sequence[Draft], kind: str, media: list[Media]) -> None:
    places = [(draft, place) for draft in drafts for place in _places(draft, kind)]
    slots = [(draft, place) for draft, place in places if isinstance(draft.parts[place], Slot)]
    if media and not places:
        first = next((draft for draft in drafts if draft.role in ("user", "document")), None)
        if first is None:
            raise BadSample(f"has {kind}s but no user turn to put them in. Add one.")
        first.parts[:0] = media
        return
    if len(media) == len(places):  # Tables and tars hold the content of what the parts name by path.
        slots = places
    if len(media) != len(slots):
        count = len(slots) or len(places)
        raise BadSample(f"has {count} <{kind}> tag(s) and {len(media)} {kind}(s). Give one tag for each.")
    for (draft, place), item in zip(slots, media, strict=True):
        draft.parts[place] = item
