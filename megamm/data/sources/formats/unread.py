"""The rule for a field that nothing read: it is harmless, or gets a notice, or the row is refused.

A row is refused if the field would change what is trained: media, a prompt, a weight, a rejected reply, boxes, or a
flag that masks a turn or marks a reply as bad. Names and values only suggest that, so a refusal can be overruled.
"""

import functools
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from megamm.data import limits
from megamm.data.sample import Sample
from megamm.data.sources.formats import signs
from megamm.data.sources.formats.fields import Field, Reading, as_flag, is_blank, normal
from megamm.data.sources.formats.locate import file_name
from megamm.errors import BadSample

_MOST_NAMES = 100  # that one row reports
_MOST_SEARCHED = 2**26  # characters, to see whether a field only repeats the turns

_HARMLESS = re.compile(
    r"id|uid|uuid|idx|index|(width|height)(_list)?|image_wh|num_tokens|__(key|url|index_level_\d+)__"
)
_NAMELESS = re.compile(r"(unnamed: \d+)?")  # pandas' row numbers
_ORIGIN_NAME = re.compile(
    r"((image|img|video|audio|file|original|source)_?)*(path|file|name|filename|key|id|source)s?|(.*_)?(url|link)s?"
)
_PROMPT_REMEDY = "Make it part of the question, name the right columns with --data-columns"


class _WhatWasRead:
    """A sample, as unread fields are compared with it. Nothing is worked out twice, as a row may have many."""

    def __init__(self, sample: Sample) -> None:
        self._sample, self._searched = sample, 0
        self.is_document = sample.turns[0].role == "document"

    @functools.cached_property
    def uncut_kind(self) -> str | None:
        """Returns the kind of a video or sound that is taken whole. One within a row has been cut already."""
        timed = (item for item in self._sample.media if item.kind != "image" and not isinstance(item.source, bytes))
        return next((item.kind for item in timed if item.start is None or item.end is None), None)

    def has_the_text_of(self, field: Field) -> bool:
        """Returns whether the turns contain the field's text. Many sets repeat the question in a column."""
        if field.place:
            return False
        leaves = list(signs.leaves_of(field.value))
        self._searched += len(leaves) * len(self._text)
        if self._searched > _MOST_SEARCHED:
            return False
        return all(re.sub(r"<(image|video|audio)>\n?", "", str(leaf)).strip() in self._text for leaf in leaves)

    def has_the_media_of(self, field: Field) -> bool:
        """Returns whether the field repeats media that was read, or only says where that came from."""
        leaves = [leaf for leaf in signs.leaves_of(field.value) if isinstance(leaf, str | Path | bytes | Image.Image)]
        if not self._kinds or not leaves:
            return False
        if all((leaf if isinstance(leaf, bytes) else str(leaf).removeprefix("./")) in self._media for leaf in leaves):
            return True
        if not _ORIGIN_NAME.fullmatch(normal(field.name)) or not all(isinstance(leaf, str) for leaf in leaves):
            return False
        # Content has no name to compare with, and a downloaded file need not have its URL's.
        return all(
            signs.file_kind(leaf) in (None, *self._kinds)
            and (not self._paths or "://" in str(leaf) or file_name(str(leaf)) in self._media)
            for leaf in leaves
        )

    @functools.cached_property
    def _text(self) -> str:
        return "".join(part for turn in self._sample.turns for part in turn.parts if isinstance(part, str))

    @functools.cached_property
    def _kinds(self) -> set[str]:
        return {item.kind for item in self._sample.media}

    @functools.cached_property
    def _paths(self) -> list[str]:
        return [item.reference for item in self._sample.media if item.reference]

    @functools.cached_property
    def _media(self) -> set[str | bytes]:
        """Returns each item's content, its path from any of the last few folders, or its name without the suffix."""
        endings = {"/".join(path.split("/")[-depth:]) for path in self._paths for depth in range(9)}
        endings |= {Path(path).stem for path in self._paths}
        return {*endings, *(item.source for item in self._sample.media if isinstance(item.source, bytes))}


def check_unread(reading: Reading, sample: Sample, media_columns: Collection[str]) -> tuple[str, ...]:
    """Returns the names of the unread fields that need a notice. Raises for one that would change what is trained."""
    if len(reading.unread) > limits.PARTS:
        raise BadSample(f"has more than {limits.PARTS:,} fields that are not read. Remove them.")
    read = _WhatWasRead(sample)
    noticed = [field.path for field in reading.passed_over if _counts(field, reading)]
    for field in reading.unread:
        if _counts(field, reading) and not _is_harmless(field):
            _refuse_if_it_matters(field, read, field.path in media_columns or signs.holds_media(field))
            noticed.append(field.path)
    return tuple(dict.fromkeys(noticed))[:_MOST_NAMES]


def refuse_preference(fields: Sequence[Field]) -> None:
    """Refuses a preference pair. Such a row may have no reply at all, so this comes before its format is looked for."""
    for field in fields:
        if normal(field.name).startswith("rejected") and not is_blank(field.value) and as_flag(field.value) is None:
            raise BadSample(
                f"is a preference pair (`{field.path}`), which only --task preference learns from. To train on the "
                f"chosen reply alone, pass --ignore-columns {field.path}; --data-columns can name it as the answer."
            )


def row_notices(sample: Sample, reads_label: bool) -> list[str]:
    """Returns what a command tells its user about a row. A `label` is checked here, as only a classifier reads one."""
    unread = list(sample.unread)
    if not reads_label and not is_blank(sample.label) and sample.label is not True:
        replies = [turn for turn in sample.turns if turn.role == "assistant"]
        said = (normal(part).rstrip(".") for turn in replies for part in turn.parts if isinstance(part, str))
        is_the_answer = isinstance(sample.label, str) and normal(sample.label) in said  # as POPE's yes or no is
        if signs.is_bad_verdict(sample.label) and replies and not is_the_answer:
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


def _is_harmless(field: Field) -> bool:
    if _NAMELESS.fullmatch(name := normal(field.name)):
        return isinstance(field.value, int | str) and str(field.value).isdigit()
    return bool(_HARMLESS.fullmatch(name)) and isinstance(field.value, int | float | str | list)


def _refuse_if_it_matters(field: Field, read: _WhatWasRead, is_media: bool) -> None:
    if is_media and not read.has_the_media_of(field):
        what = "media that is not read"
        remedy = "Give it as a content part" if field.place else _mapping(signs.kind_in(field), field)
    elif signs.is_prompt(field, read.is_document) and not read.has_the_text_of(field):
        what = "text of the prompt that is not read"
        remedy = "Put it in the message's content" if field.place else _PROMPT_REMEDY
    elif (side := signs.side_of_clip(field)) and (kind := read.uncut_kind):
        what = f"a time in the {kind} that is not read"
        remedy = f"Call it `{kind}_{side}`" if field.place else _mapping(f"{kind}_{side}", field)
    elif signs.is_other_reply(field):
        what, remedy = "part of a preference pair", "Remove it"
    elif signs.holds_boxes(field):
        what, remedy = "boxes or points that are not read", "Declare them in the row's `objects`, as `ref` and `bbox`"
    elif signs.changes_the_loss(field):
        what, remedy = "a weight or a flag that is not read", "Write it as a `loss` of 0 or 1 on the reply"
    else:
        return
    raise BadSample(f"has `{field.path}`: {what}. {remedy}, or pass --ignore-columns {field.path}.")


def _mapping(name: str, field: Field) -> str:
    return f"""Read it with --data-columns '{{"{name}": "{field.path}"}}'"""
