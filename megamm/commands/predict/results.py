"""Rank 0's part: it takes all ranks' answers in the set's order, scores them, and adds them to the output."""

import contextlib
import itertools
import json
import pickle
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from tqdm import tqdm

from megamm.commands.predict.flags import PredictFlags
from megamm.commands.predict.output import Line, Output, read_lines, references_of
from megamm.commands.predict.questions import SET, digests
from megamm.commands.predict.replying import Answer
from megamm.data.findings import Finding
from megamm.data.loader.skipped_rows import Counts, SkippedRows
from megamm.data.loader.workers import Workers
from megamm.errors import UserError
from megamm.replies.figures import RowScores, score_row, set_figures, shown_scores, source_of
from megamm.replies.metrics import UNENDED, Metric, Score, figure
from megamm.replies.rows import say
from megamm.storage import redact

_ROWS_A_TASK = 64
_PAUSE_SECONDS = 0.05


class Results:
    def __init__(
        self,
        flags: PredictFlags,
        metrics: dict[str, Metric],
        workers: Workers,
        policy: SkippedRows,
        total: int,
        stack: contextlib.ExitStack,
    ) -> None:
        """Opens `--output` and `--compare`, and refuses lines that are of other rows than the set's first `total`."""
        self._flags, self._metrics, self._policy, self._total = flags, metrics, policy, total
        self._dataset = workers.setup.datasets[SET]
        self._output = Output(flags.output, stack)
        self.lines = self._output.lines
        if all("skipped" in line for line in self.lines):  # No reply binds the settings, which may be the cause.
            self.lines.clear()
        self.other = read_lines("--compare", flags.page.other)[:total] if flags.page.other else []
        if len(self.lines) > total:
            raise UserError(
                f"--output {flags.output} has {len(self.lines):,} rows, and this command reads {total:,}. Repeat the "
                "first command, or choose another file."
            )
        if flags.page.other and len(self.other) < total:
            raise UserError(
                f"--compare {flags.page.other} has {len(self.other):,} of these {total:,} rows. Finish it first."
            )
        self._check_rows(workers)
        self.skipped_before = [row for row, line in enumerate(self.lines) if "skipped" in line]
        before = [line["scores"] for line in self.lines]
        self._scores, self._other_scores = (
            [self._scored(*x) for x in enumerate(one)] for one in (self.lines, self.other)
        )
        self._was_rescored = before != [line["scores"] for line in self.lines]

    def begin(self, model: str, settings: dict[str, Any]) -> None:
        self._output.begin(model, json.loads(json.dumps(settings)))
        if self._was_rescored:
            say(f"notice: the lines of {self._flags.output} had other scores, and now have those of these metrics")
        self._policy.counts = Counts(read=len(self.lines) - len(self.skipped_before))

    def collect(self, rows: Sequence[int], store: dist.Store, own_work: Iterator[None]) -> None:
        """Takes the answers to `rows`, from `store` under their numbers, between this rank's replies."""
        due = deque(rows)
        with tqdm(desc="predicting", total=self._total, initial=self._total - len(rows), unit="row") as bar:

            def take() -> bool:
                while due and store.check([key := str(due[0])]):
                    self._add(pickle.loads(store.get(key)))  # from this job's own ranks
                    store.delete_key(key)
                    due.popleft()
                    bar.update()
                return not due

            for _ in own_work:
                take()
            while not take():
                time.sleep(_PAUSE_SECONDS)
        self._output.finish()

    def figures(self, of_other: bool = False) -> dict[str, float]:
        """Returns those that validation reports, which are NaN where no row counts."""
        lines, scores = (self.other, self._other_scores) if of_other else (self.lines, self._scores)
        unended = figure(Score(not line["ended"]) for line in lines if "skipped" not in line)
        return set_figures(self._dataset, self._metrics, dict(enumerate(scores))) | {UNENDED: unended}

    def _add(self, answer: Answer) -> None:
        (row, digest, references, notices, fault), text, has_ended = answer
        for notice in notices:
            self._policy.notice(Finding(row, "notice", self._dataset.where(row), notice))
        self._policy.add_step(1, [fault] if fault else [], is_empty=False)
        if self._policy.counts.skipped == self._total:
            raise UserError(f"all {self._total:,} rows were skipped. Mend the data. The last: {fault}")
        reference, *others = references or [None]
        line: Line = {
            "prediction": text,
            "reference": reference,
            "ended": has_ended,
            "scores": {},
            "row": "",
            "source": "",
        }
        line |= {"digest": digest} | ({"other_references": others} if others else {})
        if fault:
            line["skipped"] = fault.cause
        scores = self._scored(row, line)
        if row == len(self.lines):
            self._scores.append(scores)
            self._output.append(line)
        else:
            self._scores[row] = scores
            self._output.replace(row, line)
            if row == self.skipped_before[-1]:
                self._output.write_all()

    def _scored(self, row: int, line: Line) -> RowScores:
        """Returns the line's scores, and notes them there with the row's place, as the files may have moved."""
        where, references = redact(self._dataset.where(row)), references_of(line)
        is_scored = references and line["prediction"] is not None
        scores = score_row(self._metrics, line["prediction"], references, where) if is_scored else {}
        line.update(scores=shown_scores(scores), row=where, source=source_of(self._dataset, row).name)
        return scores

    def _check_rows(self, workers: Workers) -> None:
        flags, rows = self._flags, range(max(len(self.lines), len(self.other)))
        in_pairs = flags.data.task == "preference"
        tasks = (workers.submit(digests, part, in_pairs) for part in itertools.batched(rows, _ROWS_A_TASK))
        files: Sequence[tuple[str, list[Line]]] = (
            (f"--output {flags.output}", self.lines),
            (f"--compare {flags.page.other}", self.other),
        )
        found = itertools.chain.from_iterable(workers.results(tasks))
        for row, digest in enumerate(tqdm(found, "checking the rows", len(rows), unit="row", leave=False, delay=2)):
            for name, lines in files:
                if row < len(lines) and "skipped" not in lines[row] and lines[row]["digest"] != digest:
                    raise UserError(
                        f"{name} was made from other data: its line {row + 1} is not of {self._dataset.where(row)} as "
                        "that is read now. Give the same data, media and data flags, or another file."
                    )
