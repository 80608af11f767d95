"""The data workers' jobs for the held-out rows, and the order in which a replica takes them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megamm.data.loader.workers import Workers
from megamm.data.sample import Sample
from megamm.data.setup import DataSetup
from megamm.errors import BadSample, UserError
from megamm.parallel.layout import Layout
from megamm.replies.engine import replica_of
from megamm.replies.prompts import Prompt, encode_question, make_prompt, question_and_reference

_ROWS_A_TASK = 16


class Question(NamedTuple):
    row: int
    length: int = 0  # of its prompt
    references: tuple[str, ...] = ()  # its reply, then any other answers that it accepts
    fault: str = ""  # why it gets no reply


def measure(workers: Workers, name: str, rows: Sequence[int]) -> list[Question]:
    tasks = [workers.submit(_measure, name, part) for part in itertools.batched(rows, _ROWS_A_TASK)]
    return [question for task in tasks for question in task.result()]


def own_prompts(workers: Workers, name: str, questions: Sequence[Question], layout: Layout) -> Iterator[Prompt]:
    """Returns this replica's share. The longest come first, so that rows of like length run together."""
    replica, ordered = replica_of(layout), sorted(questions, key=lambda question: -question.length)
    tasks = (workers.submit(_prompt, name, question, layout) for question in ordered[replica.rank :: replica.size])
    return workers.results(tasks)


def _read(setup: DataSetup, name: str, row: int) -> tuple[Sample, str]:
    return question_and_reference(setup.encoder, setup.encoder.read(setup.datasets[name], row)[0])


def _measure(setup: DataSetup, name: str, rows: Sequence[int]) -> list[Question]:
    questions = []
    for row in rows:
        try:
            question, reference = _read(setup, name, row)
            questions.append(Question(row, len(encode_question(setup, question)), (reference, *question.other_answers)))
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
