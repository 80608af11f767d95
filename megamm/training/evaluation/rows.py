"""The data workers' jobs for the held-out rows, and the order in which a replica takes them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megamm.data.loader.row_reader import RowReader
from megamm.data.sample import Sample
from megamm.data.setup import DataSetup
from megamm.errors import BadSample, UserError
from megamm.parallel.layout import Layout
from megamm.replies.engine import replica_of
from megamm.replies.prompts import Prompt, encode_question, make_prompt, question_and_reference
from megamm.storage import redact

_ROWS_A_TASK = 16


class Question(NamedTuple):
    row: int
    where: str = ""
    length: int = 0  # of its prompt
    references: tuple[str, ...] = ()  # its reply, then any other answers that it accepts
    fault: str = ""  # why it gets no reply


def measure(reader: RowReader, name: str, rows: Sequence[int]) -> list[Question]:
    """Of a streamed set, every rank must call it, each with its own rows."""
    reader.make_readable(rows)
    tasks = [reader.submit(part, _measure, name, part) for part in itertools.batched(rows, _ROWS_A_TASK)]
    return [question for task in tasks for question in task.result()]


def own_prompts(reader: RowReader, name: str, questions: Sequence[Question], layout: Layout) -> Iterator[Prompt]:
    """Gives this replica's share, the longest first, so that rows of like length run together. All ranks call it."""
    replica = replica_of(layout)
    share = sorted(questions, key=lambda question: -question.length)[replica.rank :: replica.size]
    reader.make_readable(question.row for question in share)
    return reader.workers.results(reader.submit([one.row], _prompt, name, one, layout) for one in share)


def _read(setup: DataSetup, name: str, row: int) -> tuple[Sample, str]:
    return question_and_reference(setup.encoder, setup.encoder.read(setup.datasets[name], row)[0])


def _measure(setup: DataSetup, name: str, rows: Sequence[int]) -> list[Question]:
    questions = []
    for row in rows:
        try:
            question, reference = _read(setup, name, row)
            where, length = redact(setup.datasets[name].where(row)), len(encode_question(setup, question))
            questions.append(Question(row, where, length, (reference, *question.other_answers)))
        except BadSample as error:
            questions.append(Question(row, fault=str(setup.finding(name, row, "bad", error))))
    return questions


def _prompt(setup: DataSetup, name: str, question: Question, layout: Layout) -> Prompt:
    try:
        prompt = make_prompt(setup, question.row, _read(setup, name, question.row)[0], layout)
        if len(prompt.encoded) != question.length:  # A replica's ranks might then differ.
            raise BadSample("changed while it was being read. Start the run again.")
    except BadSample as error:
        raise UserError(str(setup.finding(name, question.row, "bad", error))) from None
    return prompt
