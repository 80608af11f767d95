"""Tells a row's format from its fields, and makes a `Sample` of it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from megamm.data import limits
from megamm.data.encoding.grounding.objects import declares_objects, with_objects
from megamm.data.sample import KINDS, Media, Sample, TokenIds, Turn
from megamm.data.sources.formats import names
from megamm.data.sources.formats.calls import parse_tools
from megamm.data.sources.formats.columns import Columns, DescribedRow
from megamm.data.sources.formats.documents import read_interleaved, read_text
from megamm.data.sources.formats.fields import Field, Fields, Reading, as_list, is_blank, is_null, normal
from megamm.data.sources.formats.locate import Locator
from megamm.data.sources.formats.messages import parse_messages, records, turn_of
from megamm.data.sources.formats.partial_turn import PartialTurn, merge_replies
from megamm.data.sources.formats.questions import read_answer, read_question
from megamm.data.sources.formats.references import as_rate, listed_media, time_media
from megamm.data.sources.formats.signs import holds_media
from megamm.data.sources.formats.tags import NoMedia, place_media
from megamm.data.sources.formats.unread import bad_label, check_unread, refuse_preference
from megamm.data.sources.json_text import parse_field
from megamm.errors import BadSample

_AS_NAMED = Columns()
# ms-swift hands these of a row's `chat_template_kwargs` to the processor, whose settings here hold for all rows.
_PROCESSOR_OPTIONS = ("_pixels", "_frames", "nframes", "resized_height", "resized_width", "_token_num")


def parse_row(row: Any, locator: Locator, columns: Columns = _AS_NAMED) -> Sample:
    """Returns the row's sample. Every field is read, is harmless, is named in its `unread`, or has the row refused."""
    if isinstance(row, TokenIds):
        return Sample((Turn("document", ()),), tokens=row)
    described = row if isinstance(row, DescribedRow) else DescribedRow(_as_object(row))
    reading = Reading(locator, frozenset(map(normal, columns.ignored)))
    with Fields(described, reading) as fields:
        missing = columns.rename(fields)
        described.name_classes(fields)
        sample = _read(fields, described, columns, is_array=isinstance(row, list | tuple))
        sample = _ground(fields, sample)
    _check_size(len(sample.turns), len(sample.media))
    lacking = set(missing).difference(map(normal, described))  # A null is no sign of a misspelt name.
    return dataclasses.replace(
        sample, unread=check_unread(reading, sample, described.media), lacking=tuple(sorted(lacking))
    )


def _ground(row: Fields, sample: Sample) -> Sample:
    objects = row.peek("objects")
    if isinstance(objects, str) and objects.lstrip().startswith("{"):
        objects = parse_field("`objects`", objects)
    if not declares_objects(objects):
        return sample
    row.drop(["objects"])
    return with_objects(sample, objects)


def _check_size(messages: int, media: int) -> None:
    if messages > limits.MESSAGES or media > limits.MEDIA_ITEMS:
        raise BadSample(f"has more than {limits.MESSAGES} messages or {limits.MEDIA_ITEMS} media items. Split it.")


def _as_object(row: Any) -> Mapping[str, Any]:
    if isinstance(row, list | tuple):  # EasyDistill's two forms
        is_pair = len(row) == 2 and all(isinstance(item, str) for item in row)
        return {"question": row[0], "image": row[1]} if is_pair else {"messages": row}
    if not isinstance(row, Mapping):
        raise BadSample(f"is a {type(row).__name__}, not an object with `messages` or `conversations`.")
    return row


def _read(row: Fields, described: DescribedRow, columns: Columns, is_array: bool) -> Sample:
    refuse_preference(list(row.left().values()))
    needs_answer = columns.needs_answer and "label" not in row
    has_question = "question" in row
    turns = _turns(row, columns, needs_answer, is_array)
    if not turns and not row.filled(*names.QUESTIONS) and (turns := read_interleaved(row)):
        return Sample((turns[0].finished(),), label=row.take("label"))  # Its media are in place, and tags are text.
    listed = listed_media(row, described.media, turns, has_question)
    if not turns:
        if needs_answer or not any(listed.values()):
            raise BadSample(_no_format(described))
        turns = [PartialTurn("user", [""])]
    _check_size(len(turns), sum(map(len, listed.values())))
    _add_system(row, turns)
    try:
        place_media(turns, listed, row.reading.locator)
    except NoMedia as error:
        strays = [f"`{field.path}`" for field in row.left().values() if holds_media(field)]
        holder = " or ".join(strays[:5]) or "a column"
        raise BadSample(f"{error} If {holder} holds the media, say so with --data-columns.") from None
    if columns.prompt is not None:
        _ask(row, turns, columns.prompt)

    is_document = turns[0].role == "document"
    template_kwargs, fps = _template_kwargs(row, is_document)
    time_media(row, turns, fps)
    tools = () if is_document else parse_tools(row.take("tools", "functions"), row.reading)
    label = row.take("label")
    if label is False and any(turn.role == "assistant" for turn in turns):
        raise BadSample(bad_label(label))
    return Sample(
        tuple(turn.finished() for turn in turns), tools, label, template_kwargs, other_answers=row.reading.other_answers
    )


def _turns(row: Fields, columns: Columns, needs_answer: bool, is_array: bool) -> list[PartialTurn]:
    """Returns the turns of the first format that fits, with their media not yet in place."""
    turns = _conversation(row) or read_question(row, needs_answer)
    if not turns and not row.filled(*names.QUESTIONS):
        turns = read_text(row)
        if not turns and columns.prompt is not None and (name := row.first(*names.ANSWERS)):
            turns = [PartialTurn("user", [""]), *read_answer(row, name, needs_answer)]
    # EasyDistill adds its teacher's reply after any that the row had, as a turn of its own that its logits are for.
    turns = merge_replies(turns, only_calls=is_array)
    if len(turns) > 1 and any(turn.role == "document" for turn in turns):
        raise BadSample("has a `pretrain` message among others. Give it a row of its own.")
    if len(turns) == 1 and turns[0].role == "assistant" and not (turns[0].tool_calls or turns[0].reasoning):
        turns[0].role = "document"
    if columns.prompt is not None and any(turn.role == "assistant" for turn in turns):
        first = next(place for place, turn in enumerate(turns) if turn.role != "system")
        if turns[first].role == "assistant":
            turns.insert(first, PartialTurn("user", [""]))
    return turns


def _conversation(row: Fields) -> list[PartialTurn]:
    name = row.filled(*names.CONVERSATIONS)
    if name is None:  # The Cauldron's `texts` are exchanges, and OBELICS' are strings.
        texts = as_list(row.peek("texts"))
        are_exchanges = texts and all(isinstance(text, Mapping) for text in texts)
        return parse_messages(row.take("texts"), row.reading) if are_exchanges else []
    messages = records(parse_field("its messages", row.peek(name)), row.reading)
    if name == "conv" and messages and all(isinstance(item, Mapping) and "question" in item for item in messages):
        messages = [row.take_first_item(name, messages)]  # as HunyuanOCR's trainer does
    row.drop([name])
    return parse_messages(messages, row.reading)


def _no_format(row: Mapping[Any, Any]) -> str:
    columns = ", ".join(str(name) for name, value in row.items() if not is_null(value))
    return (
        "needs a list under `messages` or `conversations`, a question and its answer, or a `text`. "
        f"It has: {columns[:200] or 'nothing'}. Say which is which with --data-columns, as in "
        """'{"question": "q", "answer": "a"}', or give the question with --prompt."""
    )


def _add_system(row: Fields, turns: list[PartialTurn]) -> None:
    if turns[0].role == "document" or not row.filled(*names.SYSTEM):
        return
    if any(turn.role == "system" for turn in turns):  # The messages' own wins, in ms-swift and LLaMA-Factory too.
        row.pass_over(names.SYSTEM)
    else:
        turns[:0] = turn_of("system", row.take(*names.SYSTEM), row.reading)


def _ask(row: Fields, turns: list[PartialTurn], prompt: str) -> None:
    """Makes `prompt` the question of a row that has none. Text with media within it stays a document."""
    if turns[0].role == "document":
        parts = turns[0].parts
        start = next((place for place, part in enumerate(parts) if isinstance(part, str)), len(parts))
        if not all(isinstance(part, str) for part in parts[start:]):
            return
        turns[:] = [PartialTurn("user", parts[:start]), PartialTurn("assistant", parts[start:], turns[0].trained)]
        _add_system(row, turns)
    question = next((turn for turn in turns if turn.role == "user"), None)
    if question is None or not all(map(is_blank, question.texts)):
        return
    media = [part for part in question.parts if isinstance(part, Media)]
    question.parts = [prompt]
    listed = {kind: [item for item in media if item.kind == kind] for kind in KINDS}
    place_media([question], listed, row.reading.locator)


def _template_kwargs(row: Fields, is_document: bool) -> tuple[dict[str, Any], float | None]:
    """Returns the row's options for the chat template, and the `fps` among them."""
    given = row.take("chat_template_kwargs")
    given = {} if is_blank(given) else parse_field("`chat_template_kwargs`", given)
    if not isinstance(given, Mapping):
        raise BadSample('has `chat_template_kwargs` that is not an object. Write it like {"enable_thinking": false}.')
    options, place = {}, "chat_template_kwargs."
    for name, value in given.items():
        if is_null(value) or place + normal(name) in row.reading.ignored:
            continue
        if name != "fps" and (is_document or str(name).endswith(_PROCESSOR_OPTIONS)):
            row.reading.passed_over.append(Field(place, str(name), value))
        else:
            options[str(name)] = value
    fps = as_rate(options.pop("fps", None))
    return options, fps
