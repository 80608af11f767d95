"""A row on its way through the model, and the prompt that it gives."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from megamm.data.containers import Rows
from megamm.data.dataset import Dataset
from megamm.data.findings import Kind
from megamm.data.formats.messages import present
from megamm.data.sample import Sample, Turn
from megamm.data.teacher.folder import Record
from megamm.errors import BadSample

_ANSWERS = {"instruction": "output", "query": "response", "question": "answer", "prompt": "completion"}


class LongSample(BadSample):
    """One that --on-long-sample decides about."""


@dataclass
class Row:
    number: int
    sample: Sample | None = None  # None once it has failed
    fault: tuple[Kind, str] | None = None
    line: str = ""  # of the replies file
    record: Record | None = None
    is_unended: bool = False  # the reply ran into --max-new-tokens

    @contextlib.contextmanager
    def failing(self) -> Iterator[None]:
        try:
            yield
        except BadSample as error:
            self.sample, self.line = None, ""
            self.fault = "long" if isinstance(error, LongSample) else "bad", str(error)


def prompt_of(sample: Sample, system: str | None) -> Sample:
    """Everything before the last reply."""
    turns = list(sample.turns)
    while turns and turns[-1].role == "assistant":
        turns.pop()
    if not any(turn.role == "user" for turn in turns):
        raise BadSample("has no user message to reply to. Add one or remove the row.")
    if system and not any(turn.role == "system" for turn in turns):
        turns.insert(0, Turn("system", (system,)))
    return dataclasses.replace(sample, turns=tuple(turns))


def with_reply(prompt: Sample, reply: str) -> Sample:
    return dataclasses.replace(prompt, turns=(*prompt.turns, Turn("assistant", (reply,))))


def with_blank_answers(dataset: Dataset) -> Dataset:
    """The formats of a question and its answer are known by both fields, and a prompt has only the first."""
    sources = []
    for source in dataset.sources:
        files = (dataclasses.replace(file, rows=_Answered(file.rows)) for file in source.files)
        sources.append(dataclasses.replace(source, files=tuple(files)))
    return Dataset(sources)


class _Answered:
    def __init__(self, rows: Rows) -> None:
        self._rows, self.name, self.digest = rows, rows.name, rows.digest

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        if not isinstance(row := self._rows[index], Mapping):
            return row
        row = present(row)
        return {answer: "" for question, answer in _ANSWERS.items() if question in row} | row

    def where(self, index: int) -> str:
        return self._rows.where(index)
