"""Turns a row in the `messages` or LLaVA `conversations` format into a `Sample`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from megamm.data.sample import Media, Sample, Turn
from megamm.errors import BadSample

_ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
# LLaVA's files set the tag off with a newline. That is the file's layout: the template adds its own.
_TAG = re.compile(r"\n<image>\Z|<image>\n?")

_Part = str | Media | None  # None: the next image of the row's list


def parse_row(row: Any, media_root: Path) -> Sample:
    if not isinstance(row, Mapping):
        raise BadSample(f"is a {type(row).__name__}, not an object with `messages` or `conversations`.")
    messages = row.get("messages") or row.get("conversations")
    if not isinstance(messages, list):
        raise BadSample(f"needs a list under `messages` or `conversations`. It has: {', '.join(row)}.")
    for key in ("video", "videos", "audio", "audios"):
        if row.get(key):
            raise BadSample(f"has `{key}`, and only images are supported. Remove the row.")
    listed = row.get("images") or row.get("image") or []
    images = [_image(source, media_root) for source in (listed if isinstance(listed, list) else [listed])]
    return _place_images([_parse_message(message, media_root) for message in messages], images)


def _parse_message(message: Any, media_root: Path) -> tuple[str, list[_Part]]:
    if not isinstance(message, Mapping):
        raise BadSample('has a message that is not an object. Write {"role": ..., "content": ...}.')
    written = message.get("role") or message.get("from")
    role = _ROLES.get(str(written).strip().lower())
    if role is None:
        raise BadSample(f"has a message with role {written!r}. Use one of: {', '.join(_ROLES)}.")
    content = message.get("content", message.get("value"))
    if not isinstance(content, str | list):
        raise BadSample(f"has a {role} message whose content is {content!r}. Give a string or a list of parts.")
    parts = [_parse_part(part, media_root) for part in ([content] if isinstance(content, str) else content)]
    if role == "assistant" or not all(isinstance(part, str) for part in parts):
        return role, parts
    return role, [piece for part in parts for piece in _split_at_tags(str(part))]


def _parse_part(part: Any, media_root: Path) -> _Part:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return part["text"]
    if kind == "image":
        source = part.get("image") or part.get("path") or part.get("url")
        return None if source is None else _image(source, media_root)
    raise BadSample(f"has a content part that is neither text nor an image: {str(part)[:80]}. Fix or remove it.")


def _split_at_tags(text: str) -> list[_Part]:
    first, *rest = _TAG.split(text)
    parts: list[_Part] = [first]
    for piece in rest:
        parts += [None, piece]
    return [part for part in parts if part != ""] or [""]


def _image(source: Any, media_root: Path) -> Media:
    if isinstance(source, bytes | Image.Image):
        return Media("image", source)
    if not isinstance(source, str | Path):
        raise BadSample(f"has an image given as {type(source).__name__}. Give a path.")
    if re.match(r"(https?|data):", str(source)):
        raise BadSample("has an image given as a URL. Save it as a file and give its path.")
    return Media("image", media_root / str(source).removeprefix("file://").replace("\\", "/"))


def _place_images(turns: list[tuple[str, list[_Part]]], images: list[Media]) -> Sample:
    tags = sum(part is None for _, parts in turns for part in parts)
    if images and not tags:
        first_user = next((parts for role, parts in turns if role == "user"), None)
        if first_user is None:
            raise BadSample("has images but no user turn to put them in. Add one.")
        first_user[:0] = [None] * len(images)
    elif tags != len(images):
        raise BadSample(f"has {tags} <image> tag(s) and {len(images)} image(s). Give one tag an image.")
    remaining = iter(images)
    return Sample(
        tuple(Turn(role, tuple(next(remaining) if part is None else part for part in parts)) for role, parts in turns)
    )
