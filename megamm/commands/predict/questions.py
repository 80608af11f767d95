"""The data workers' jobs: a row as a question with its references, and as what the model takes."""

import dataclasses
import hashlib
import io
from typing import Any, NamedTuple

from PIL import Image

from megamm.data.cache import name_for
from megamm.data.encoding.whole_sample import WholeSampleEncoder
from megamm.data.findings import Finding, Kind
from megamm.data.media.access import open_media
from megamm.data.sample import Media, Sample
from megamm.data.setup import DataSetup
from megamm.errors import BadSample
from megamm.objectives.preference.pairs import parse_pair
from megamm.parallel.layout import Layout
from megamm.replies.prompts import make_prompt, question_and_reference
from megamm.replies.rows import Row
from megamm.replies.stock.inputs import encode_prompt, model_inputs

SET = "input"  # the one set's name in the `DataSetup`
_BLOCK, _BLOCKS = 2**16, 8  # Of a larger media file, only so many blocks are in a row's digest.


class Question(NamedTuple):
    row: int
    digest: str  # of the row's text and media, whatever the model. It is empty if they cannot be read.
    references: tuple[str, ...] = ()  # its reply, if it has one, then any other answers that it accepts
    notices: tuple[str, ...] = ()
    fault: Finding | None = None  # why it gets no reply


def read_sample(setup: DataSetup, row: int, in_pairs: bool) -> Sample:
    dataset = setup.datasets[SET]
    return parse_pair(*dataset.unparsed(row))[0] if in_pairs else dataset[row]


def split_sample(setup: DataSetup, sample: Sample) -> tuple[Sample, tuple[str, ...]]:
    """Returns the question and its references. A row that does not end with a reply is all question."""
    *asked, last = sample.turns
    if not any(turn.role == "user" for turn in sample.turns):
        raise BadSample("has no user message to reply to. Add one, pass --prompt, or remove the row.")
    if last.role != "assistant":
        return setup.encoder.grounded(sample), ()
    if not any(turn.role == "assistant" and turn.trained for turn in sample.turns):
        sample = dataclasses.replace(sample, turns=(*asked, dataclasses.replace(last, trained=True)))
    question, reference = question_and_reference(setup.encoder, sample)
    return question, (reference, *question.other_answers)


def prepare(setup: DataSetup, row: int, in_pairs: bool, layout: Layout | None) -> tuple[Question, Any]:
    """Returns the row's `Prompt` too, or without a `layout` the stock model's inputs. It is None after a fault."""
    digest = ""
    kind: Kind = "bad"
    inputs: Any
    try:
        digest = _digest(sample := read_sample(setup, row, in_pairs))
        notices = tuple(setup.encoder.notices(sample))
        question, references = split_sample(setup, sample)
        if isinstance(setup.encoder, WholeSampleEncoder):
            inputs = setup.encoder.prompt_inputs(question)
            length = inputs["input_ids"].shape[1]
        else:
            inputs, length = None, len(setup.encoder.encode_whole(question, as_prompt=True))
        if length > setup.seq_length:
            kind, remedies = "long", "Raise --seq-length, lower --max-pixels, or shorten the row"
            raise BadSample(f"has a prompt of more than {setup.seq_length} tokens. {remedies}.")
        if inputs is None:
            inputs = make_prompt(setup, row, question, layout) if layout else _stock_inputs(setup, row, question)
    except BadSample as error:
        return Question(row, digest, fault=setup.finding(SET, row, kind, error)), None
    return Question(row, digest, references, notices), inputs


def digests(setup: DataSetup, rows: tuple[int, ...], in_pairs: bool) -> list[str]:
    found = []
    for row in rows:
        try:
            found.append(_digest(read_sample(setup, row, in_pairs)))
        except BadSample:
            found.append("")
    return found


def _stock_inputs(setup: DataSetup, number: int, question: Sample) -> dict[str, Any]:
    _, inputs = model_inputs(setup.encoder, [encode_prompt(setup.encoder, row := Row(number), question)], "left")
    if row.fault:
        raise BadSample(row.fault[1])
    return inputs


def _digest(sample: Sample) -> str:
    turns = [
        (
            turn.role,
            [x if isinstance(x, str) else _facts(x) for x in turn.parts],
            turn.trained,
            turn.tool_calls,
            turn.extras,
        )
        for turn in sample.turns
    ]
    objects = sample.objects and dataclasses.astuple(sample.objects)
    return name_for(turns, sample.tools, dict(sample.template_kwargs), objects, sample.other_answers)[:16]


def _facts(media: Media) -> list[Any]:
    """Returns what the item is, wherever it is stored."""
    digest = hashlib.sha256()
    if isinstance(media.source, tuple):
        digest.update(name_for(*map(_facts, media.source)).encode())
    elif isinstance(media.source, Image.Image):
        digest.update(str(media.source.size).encode() + media.source.tobytes())
    else:
        with open_media(media) as file:
            digest.update(str(size := file.seek(0, io.SEEK_END)).encode())
            for start in range(0, size, max(_BLOCK, size // _BLOCKS)):
                file.seek(start)
                digest.update(file.read(_BLOCK))
    return [media.kind, digest.hexdigest(), media.fps, media.start, media.end]
