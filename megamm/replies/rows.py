"""A row on its way through the model, and the prompt that it gives."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tqdm import tqdm

from megamm.data.encoding.grounding.tags import with_used_objects
from megamm.data.findings import Finding, Kind
from megamm.data.loader.skipped_rows import SkippedRows
from megamm.data.sample import Sample, Turn
from megamm.data.sources.dataset import Dataset, File
from megamm.data.sources.formats.unread import row_notices
from megamm.errors import BadSample


@dataclass
class Row:
    number: int
    sample: Sample | None = None  # None once it has failed
    fault: tuple[Kind, str] | None = None
    line: str = ""  # of the replies file
    record: Any = None  # a teacher's likeliest tokens, as they are stored
    is_unended: bool = False  # the reply ran into --max-new-tokens
    notices: tuple[str, ...] = ()  # about its unread fields

    def read(self, dataset: Dataset) -> Sample:
        sample = dataset[self.number]
        self.notices = tuple(row_notices(sample, reads_label=True))  # A file of replies keeps the label.
        return sample

    def fail(self, cause: str, kind: Kind = "bad") -> None:
        self.sample, self.line, self.fault = None, "", (kind, cause)

    @contextlib.contextmanager
    def failing(self) -> Iterator[None]:
        """Records a `BadSample` from the block as this row's fault."""
        try:
            yield
        except BadSample as error:
            self.fail(str(error))


def prompt_of(sample: Sample, system: str | None) -> Sample:
    """Returns everything before the last reply."""
    turns = list(sample.turns)
    while turns and turns[-1].role == "assistant":
        turns.pop()
    if not any(turn.role == "user" for turn in turns):
        raise BadSample("has no user message to reply to. Add one, pass --prompt, or remove the row.")
    if system and not any(turn.role == "system" for turn in turns):
        turns.insert(0, Turn("system", (system,)))
    return with_used_objects(replace(sample, turns=tuple(turns)))


def with_reply(prompt: Sample, reply: str) -> Sample:
    return replace(prompt, turns=(*prompt.turns, Turn("assistant", (reply,))))


def as_prompts(dataset: Dataset) -> Dataset:
    """Returns the same rows, of which one with a question needs no answer."""

    def relaxed(file: File) -> File:
        return replace(file, columns=replace(file.columns, needs_answer=False))

    return Dataset([replace(source, files=tuple(map(relaxed, source.files))) for source in dataset.sources])


def say(text: str) -> None:
    """Prints above any progress bar."""
    tqdm.write(text, sys.stderr)


def apply_policy(skipped_rows: SkippedRows, dataset: Dataset, rows: Sequence[Row]) -> list[Finding]:
    """Reports the rows' notices and faults as training does, and returns the faults that it may skip."""
    for row in rows:
        for notice in row.notices:
            skipped_rows.notice(Finding(row.number, "notice", dataset.where(row.number), notice))
    faults = [Finding(row.number, row.fault[0], dataset.where(row.number), row.fault[1]) for row in rows if row.fault]
    skipped_rows.refuse(faults)
    skipped_rows.add_step(len(rows), faults, is_empty=False)
    return faults
