"""The rule for a field that nothing read: it is harmless, or gets a notice, or the row is refused.

A row is refused if the field would change what is trained: media, a prompt, a weight, a rejected reply, boxes, or a
flag that masks a turn or marks a reply as bad. Names and values only suggest that, so a refusal can be overruled.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from megamm.data.formats import names
from megamm.data.formats.fields import Field, Reading, as_flag, as_list, is_blank, normal
from megamm.data.formats.locate import file_name, kind_of
from megamm.data.sample import Media, Sample, Url
from megamm.errors import BadSample

_MOST_NAMES = 100  # that one row reports
_MOST_SEARCHED = 2**26  # characters, to see whether a field only repeats the turns

_HARMLESS = re.compile(r"id|uid|uuid|idx|index|width|height|image_wh|num_tokens|__\w+__|unnamed: \d+|")
_NOTES = ("meta", "metadata", "extra_info", "info")  # By their names, what they hold is not for training.

_MEDIA_NAME = re.compile(
    r"(image|img|picture|photo|video|audio|frame)s?[_ ]?(path|file|filename|name|url|bytes|base64|data|list)?s?[_ ]?\d*"
)
_ORIGIN_NAME = re.compile(
    r"((image|img|video|audio|file|original|source)_?)*(path|file|name|filename|key|id|source)s?|(.*_)?(url|link)s?"
)
_MEDIA_CONTENT = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF|II\*\0|MM\0\*|ID3|fLaC|OggS|\x1aE\xdf\xa3|.{4}ftyp", re.S)
_INLINE_MEDIA = ("data:image/", "data:video/", "data:audio/", "iVBORw0KGgo", "/9j/")
_CLIP_NAME = re.compile(r"((video|audio|clip)_)?(start|begin|end)(_(time|sec|seconds|frame))?|offset")

_PROMPTS = frozenset((*names.CONVERSATIONS, *names.SYSTEM, *names.QUESTIONS)) | {
    *("questions", "prompts", "instructions", "context", "passage", "choices", "options", "history", "tools"),
    *("functions", "texts", "text_list", "user", "human", "user_prompt", "user_message", "system_message"),
    *("sys_prompt", "system_instruction", "conversation_timestamps"),
}
_PROMPT_REMEDY = "Make it part of the question, name the right columns with --data-columns"
_MESSAGE_CONTENT = ("content", "value", "text", "parts", "tool_calls", "function_call", "arguments")
_QUESTION_WORDS = {"q", "question", "prompt", "query", "instruction", "problem", "input"}

_REJECTED_NAME = re.compile(
    r"chosen|(.*_)?(rejected|dispreferred)|(negative|bad|wrong|incorrect)_?(response|answer|reply|output|message)"
)
_BOXES = {"bbox", "bboxes", "box", "boxes", "point", "points", "keypoints", "polygon", "polygons", "objects", "regions"}
_WEIGHTS = {"weight", "weights", "loss", "advantage"}
_MASKS = {"mask", "masks"}  # Trainers disagree on whether 1 keeps a turn or hides it.
_KEEPS = {
    *("train", "training", "trained", "trainable", "learn", "supervise", "supervised", "keep", "include", "use"),
    *("correct", "correctness", "valid", "accept", "accepted", "good", "desirable", "preferred", "kto", "passed"),
    *("success", "successful", "verified", "approved", "reward", "enabled", "chosen", "label"),
}
_DROPS = {
    *("masked", "skip", "skipped", "ignore", "ignored", "exclude", "excluded", "drop", "discard", "disabled", "bad"),
    *("incorrect", "wrong", "invalid", "negative", "undesirable", "reject", "failed", "hallucinated", "untrained"),
    "rejected",
}
_NEGATIONS = {"no", "not", "non", "dont"}


def judge(reading: Reading, sample: Sample, media_columns: Collection[str]) -> tuple[str, ...]:
    """The names of the unread fields that need a notice. Raises for one that would change what is trained."""
    noticed = [field.path for field in reading.passed_over if _counts(field, reading)]
    for field in reading.unread:
        if _counts(field, reading) and not _HARMLESS.fullmatch(normal(field.name)):
            _refuse_if_it_matters(field, sample, field.path in media_columns or holds_media(field))
            noticed.append(field.path)
    return tuple(dict.fromkeys(noticed))[:_MOST_NAMES]


def refuse_preference(fields: Sequence[Field]) -> None:
    """Such a row may have no reply at all, so this comes before its format is looked for."""
    for field in fields:
        if normal(field.name).startswith("rejected") and not is_blank(field.value) and as_flag(field.value) is None:
            raise BadSample(
                f"is a preference pair (`{field.path}`), which plain fine-tuning does not learn from. To train on the "
                f"chosen reply alone, pass --ignore-columns {field.path}; --data-columns can name it as the answer."
            )


def holds_media(field: Field) -> bool:
    name = normal(field.name)
    if name in _NOTES:
        return False
    is_named = bool(_MEDIA_NAME.fullmatch(name))
    return any(_is_media(leaf) or (is_named and isinstance(leaf, str | bytes)) for leaf in _leaves(field.value))


def row_notices(sample: Sample, reads_label: bool) -> list[str]:
    """What a command tells its user about a row. Only a classifier reads a `label`, so for others it is judged here."""
    unread = list(sample.unread)
    if not reads_label and not is_blank(sample.label) and sample.label is not True:
        if as_flag(sample.label) is False and any(turn.role == "assistant" for turn in sample.turns):
            raise BadSample(bad_label(sample.label))
        unread.append("label")
    notices = []
    for path in unread:
        column = path.removesuffix("[1:]")
        if column != path:
            notices.append(f"only the first item of `{column}` is read")
        else:
            remedy = "To" if "." in path else "Read it with --data-columns; or, to"
            notices.append(f"`{path}` is not read. {remedy} leave it out on purpose, pass --ignore-columns {path}")
    return notices + [f"--data-columns names `{column}`, which a row does not have" for column in sample.lacking]


def bad_label(label: Any) -> str:
    return (
        f"has `label: {normal(label)}`, which marks a reply to avoid. Remove the row, or pass --ignore-columns label."
    )


def _counts(field: Field, reading: Reading) -> bool:
    name = normal(field.name)
    is_ignored = name in reading.ignored or field.place + name in reading.ignored
    return not is_ignored and not is_blank(field.value)


def _refuse_if_it_matters(field: Field, sample: Sample, is_media: bool) -> None:
    name = normal(field.name)
    words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", field.name).lower()))
    remedy = "Remove it"
    if is_media and not _names_the_same_media(field, sample.media):
        what = "media that is not read"
        remedy = "Give it as a content part" if field.place else _mapping(_kind_in(field), field)
    elif _is_prompt(field, words, sample) and not _repeats_the_turns(field, sample):
        what = "text of the prompt that is not read"
        remedy = "Put it in the message's content" if field.place else _PROMPT_REMEDY
    elif _CLIP_NAME.fullmatch(name) and _is_clip(field.value) and (kind := _timed_kind(sample)):
        what = f"a time in the {kind} that is not read"
        wanted = f"{kind}_{'end' if 'end' in words else 'start'}"
        remedy = f"Call it `{wanted}`" if field.place else _mapping(wanted, field)
    elif _REJECTED_NAME.match(name) and as_flag(field.value) is None:
        what = "part of a preference pair"
    elif words & _BOXES and _is_structure(field.value):
        what, remedy = "boxes or points that are not read", "Declare them in the row's `objects`"
    elif _changes_the_loss(name, words, field.value):
        what, remedy = "a weight or a flag that is not read", "Write it as a `loss` of 0 or 1 on the reply"
    else:
        return
    raise BadSample(f"has `{field.path}`: {what}. {remedy}, or pass --ignore-columns {field.path}.")


def _mapping(name: str, field: Field) -> str:
    return f"""Read it with --data-columns '{{"{name}": "{field.path}"}}'"""


def _leaves(value: Any) -> Iterator[Any]:
    """What a value holds at any depth, but for the roles and types of messages."""
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, Mapping):
            waiting += [held for name, held in item.items() if name not in ("role", "from", "type")]
        elif isinstance(item, list | tuple):
            waiting += item
        elif not is_blank(item):
            yield item


def _is_media(leaf: Any) -> bool:
    if isinstance(leaf, bytes):
        return bool(_MEDIA_CONTENT.match(leaf))
    if isinstance(leaf, str) and leaf.startswith(_INLINE_MEDIA):
        return True
    return isinstance(leaf, Image.Image) or _file_kind(leaf) is not None


def _file_kind(leaf: Any) -> str | None:
    """A sentence may end with a file's name too, but has more words."""
    if not isinstance(leaf, str | Path) or len(text := str(leaf).strip("[]'\" ")) > 4096 or len(text.split()) > 5:
        return None
    return kind_of(name) if "." in (name := file_name(text))[1:] else None


def _kind_in(field: Field) -> str:
    named = (kind for kind in names.MEDIA if kind in field.name.lower())
    return next(filter(None, map(_file_kind, _leaves(field.value))), None) or next(named, "image")


def _names_the_same_media(field: Field, media: Sequence[Media]) -> bool:
    """Whether it repeats media that was read, or only says where that came from."""
    if not media:
        return False
    sources = [item.source for item in media]
    leaves = [leaf for leaf in _leaves(field.value) if isinstance(leaf, str | Path | bytes | Image.Image)]
    contents = {source for source in sources if isinstance(source, bytes)}
    paths = {str(source) for source in sources if isinstance(source, Path | Url)}
    endings = {"/".join(path.split("/")[-depth:]) for path in paths for depth in range(1, 9)} | paths
    if all(leaf in contents if isinstance(leaf, bytes) else str(leaf).removeprefix("./") in endings for leaf in leaves):
        return True
    if not _ORIGIN_NAME.fullmatch(normal(field.name)) or not all(isinstance(leaf, str) for leaf in leaves):
        return False
    kinds, known = {None, *(item.kind for item in media)}, set(map(file_name, paths))
    # Content has no name to compare with, and a downloaded file need not have its URL's.
    return all(
        _file_kind(leaf) in kinds and (not paths or "://" in str(leaf) or file_name(str(leaf)) in known)
        for leaf in leaves
    )


def _is_prompt(field: Field, words: set[str], sample: Sample) -> bool:
    name = normal(field.name).rstrip("0123456789_ ")
    if name not in _PROMPTS and not (field.place and name in _MESSAGE_CONTENT):
        asks_nothing = sample.turns[0].role == "document"
        if not (asks_nothing and words & _QUESTION_WORDS and not words & {"id", "type"}):
            return False
    return any(isinstance(leaf, str) for leaf in _leaves(field.value)) or name in ("choices", "options")


def _repeats_the_turns(field: Field, sample: Sample) -> bool:
    """Many sets keep the question in a column of its own, beside the messages that were made from it."""
    if field.place:
        return False
    text = "".join(part for turn in sample.turns for part in turn.parts if isinstance(part, str))
    leaves = list(_leaves(field.value))
    if len(leaves) * len(text) > _MOST_SEARCHED:
        return False
    return all(re.sub(r"<(image|video|audio)>\n?", "", str(leaf)).strip() in text for leaf in leaves)


def _is_clip(value: Any) -> bool:
    return isinstance(value, int | float | str) and as_flag(value) is not False


def _timed_kind(sample: Sample) -> str | None:
    """Media that a row holds itself has been cut already."""
    timed = (item for item in sample.media if item.kind != "image" and not isinstance(item.source, bytes))
    return next((item.kind for item in timed if item.start is None or item.end is None), None)


def _is_structure(value: Any) -> bool:
    if isinstance(value, str):
        return bool(re.match(r"\s*([\[({]\s*[^\s\])}]|-?[\d.]+[, ]+-?\d)", value))
    return isinstance(value, list | tuple | Mapping)


def _changes_the_loss(name: str, words: set[str], value: Any) -> bool:
    """A flag changes nothing while it keeps its turn, and a weight while it is 1."""
    flags = [as_flag(item) for item in as_list(value)]
    is_prose = isinstance(value, str) and flags == [None] and not re.fullmatch(r"\s*-?[\d.]+\s*", value)
    if is_prose:
        return name == "mask"
    if words & _MASKS:
        return True
    turns_off = bool(words & _DROPS) != bool(words & _NEGATIONS)
    if words & _WEIGHTS or (words & {"train", "training"} and words & {"detail", "details"}):
        return any(flag is not (not turns_off) for flag in flags)
    if not words & (_KEEPS | _DROPS) or words & {"id", "idx", "index", "count", "num", "answer", "option", "choice"}:
        return False
    is_negative = isinstance(value, int | float) and value < 0
    return is_negative or any(flag is turns_off for flag in flags)
