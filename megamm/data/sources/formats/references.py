"""Reads the media that a row's columns and parts refer to, with their rates and clips."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from megamm.data.sample import KINDS, Media
from megamm.data.sources.formats import names
from megamm.data.sources.formats.fields import Fields, Reading, as_list, is_blank, normal
from megamm.data.sources.formats.locate import Locator, kind_of
from megamm.data.sources.formats.partial_turn import MediaTiming, PartialTurn
from megamm.data.sources.json_text import parse_field
from megamm.errors import BadSample
from megamm.storage import AnyPath

_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):(\d\d(?:\.\d+)?)")
_FILE_NAME = re.compile(r"(?:^|_)file_names?$")  # the media columns of an imagefolder's metadata
# They only describe the file, which is read anyway.
_DESCRIPTIONS = ("format", "media_type", "mime_type", "image_wh", "origin_fps", "origin_video_length")


def read_media(kind: str, given: Any, reading: Reading) -> Media:
    """Reads one item, given as a path, a URL, content, a video's frames, or an object around one of those."""
    if isinstance(given, Mapping):  # a table's {bytes, path}; OpenAI's {url} and {data}; Anthropic's source
        with Fields(given, reading, f"{kind}.") as fields:
            name = fields.filled("data", "bytes", "path", "url", kind, "frames")
            if name is None or isinstance(fields.peek(name), Mapping):
                raise BadSample(f"has its {kind} given as an object without `path`, `url` or `bytes`. Give a path.")
            value = fields.take(name)
            if name == "data" and isinstance(value, str):
                value = "data:," + value.rpartition(",")[2]
            if name in ("data", "bytes"):
                fields.drop(["path"])
            fields.drop(["type"])
            return read_timing(kind, fields).applied(read_media(kind, value, reading))
    if kind == "video" and isinstance(given, list | tuple) and given:
        return Media(kind, tuple(read_media("image", frame, reading) for frame in reading.items(given)))
    return reading.locator.media(kind, given)


def read_timing(kind: str, fields: Fields) -> MediaTiming:
    """Reads the rate and the clip from a part, or from the object that names its media."""
    fields.drop(_DESCRIPTIONS)
    if normal(fields.peek("detail")) == "auto":
        fields.drop(["detail"])
    rate = fields.take("sample_fps", "fps", "video_fps", "processed_fps") if kind == "video" else None
    return _clip(kind, fields)._replace(fps=as_rate(rate))


def as_rate(given: Any) -> float | None:
    if is_blank(given):
        return None
    if not 0 < (rate := _number(given)) < math.inf:
        raise BadSample(f"has fps {str(given)[:40]}. Give a number above 0.")
    return rate


def listed_media(
    row: Fields, declared: Mapping[str, str], turns: Sequence[PartialTurn], has_question: bool
) -> dict[str, list[Media]]:
    """Returns each kind's media in the row's columns. `declared` has those that their container knows as media."""
    in_parts = {part.kind for turn in turns for part in turn.parts if isinstance(part, Media)}
    listed = {}
    for kind in KINDS:
        given = _items(row, names.MEDIA[kind])
        if not given:
            columns = [name for name, field in row.left().items() if declared.get(field.name) == kind]
            given = [item for column in columns for item in _items(row, [column])]
        if not given and kind not in in_parts:
            given = _other_items(row, kind)
        if kind == "image" and "image_id" in row and _is_key(row.reading.locator, given, has_question):
            listed[kind] = [row.reading.locator.by_id(row.take("image_id"), row.take("source"))]
            continue
        if kind == "video" and len(given) > 1 and all(map(_is_frame, given)):
            given = [given]
        listed[kind] = [read_media(kind, item, row.reading) for item in given]
    return listed


def time_media(row: Fields, turns: Sequence[PartialTurn], fps: float | None) -> None:
    """Gives the row's clip and `fps`, the rate of its `chat_template_kwargs`, to media that has none of its own."""
    for kind in ("video", "audio"):
        places = [
            (turn, place, part)
            for turn in turns
            for place, part in enumerate(turn.parts)
            if isinstance(part, Media) and part.kind == kind
        ]
        if not places:
            continue
        timing = _clip(kind, row)._replace(fps=fps if kind == "video" else None)
        # Beside a video file, an `fps` column is mostly the file's own rate, and not one to sample it at.
        frames_fps = as_rate(row.take("fps")) if any(_has_frames(media) for _, _, media in places) else None
        for turn, place, media in places:
            start, end = (timing.start, timing.end) if media.start is None and media.end is None else (None, None)
            rate = media.fps or timing.fps or (frames_fps if _has_frames(media) else None)
            turn.parts[place] = MediaTiming(rate, start, end).applied(media)


def _has_frames(video: Media) -> bool:
    """Returns whether it is a list or a folder of frames. Nothing is opened, so a folder is told by its name."""
    is_folder = isinstance(video.source, AnyPath) and kind_of(video.source.name) is None
    return video.kind == "video" and (is_folder or isinstance(video.source, tuple))


def _items(row: Fields, columns: Sequence[str]) -> list[Any]:
    """Reads the first of the columns that lists anything."""
    while name := row.filled(*columns):
        value = row.take(name)
        if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
            value = parse_field(f"`{name}`", value)
        if items := [item for item in row.reading.items(value) if not is_blank(item)]:
            return items
    return []


def _other_items(row: Fields, kind: str) -> list[Any]:
    """Reads the columns that hold media under a less common name."""
    if kind == "image" and row.filled("img_path_sh"):
        row.drop(["img_path_cq"])  # HunyuanOCR's second copy of the same image
    if items := _items(row, names.OTHER_MEDIA[kind]):
        return items
    columns = [
        name
        for name, field in row.left().items()
        if _FILE_NAME.search(name) and all(isinstance(x, str) and kind_of(x) == kind for x in as_list(field.value))
    ]
    return [item for column in columns for item in _items(row, [column])]


def _is_key(locator: Locator, images: list[Any], has_question: bool) -> bool:
    """Returns whether an `image_id` is HunyuanOCR's key into an LMDB. Elsewhere it is just a column, such as COCO's."""
    if locator.lmdb is None:
        return has_question and not images
    return not images or (has_question and all(isinstance(item, str) for item in images))


def _is_frame(item: Any) -> bool:
    return isinstance(item, str) and kind_of(item) == "image" and not item.lower().endswith(".gif")


def _clip(kind: str, fields: Fields) -> MediaTiming:
    if kind == "image":
        return MediaTiming()
    clip = fields.peek("clip")
    if kind == "video" and isinstance(clip, list) and len(clip) == 2 and not fields.first("video_start", "video_end"):
        return MediaTiming(None, *(_seconds("clip", time) for time in fields.take("clip")))  # InternVL's
    return MediaTiming(None, *(_seconds(name, fields.take(name)) for name in (f"{kind}_start", f"{kind}_end")))


def _seconds(name: str, given: Any) -> float | None:
    if is_blank(given):
        return None
    if isinstance(given, str) and (clock := _CLOCK.fullmatch(given.strip())):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
    if not 0 <= (seconds := _number(given)) < math.inf:
        raise BadSample(f"has a `{name}` of {str(given)[:40]}. Give seconds from the start, or a time like 1:30.")
    return seconds


def _number(given: Any) -> float:
    try:
        return math.nan if isinstance(given, bool) else float(given)
    except (TypeError, ValueError, OverflowError):
        return math.nan
