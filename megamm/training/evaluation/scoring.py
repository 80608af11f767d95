"""Replies to the rows that an evaluation has just taken the loss of, and scores the replies."""

import contextlib
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist

from megamm.data.loader.loader import Loader
from megamm.data.loader.row_reader import RowReader
from megamm.data.loader.workers import Workers
from megamm.data.segments import row_of
from megamm.errors import UserError
from megamm.models.towers.kept import RandomState
from megamm.parallel.agreement import errors_shared, gather_lists, gather_objects
from megamm.replies.engine import Engine
from megamm.replies.figures import RowScores, score_row, set_figures, shown_scores, source_of
from megamm.replies.greedy import Greedy
from megamm.replies.metrics import UNENDED, Score, figure, load_metrics
from megamm.replies.settings import end_tokens
from megamm.training.evaluation.predictions import check_replaceable, prediction_files, write_predictions
from megamm.training.evaluation.refusals import FLAG
from megamm.training.evaluation.rows import Question, measure, own_prompts
from megamm.training.model_provider import ModelProvider
from megamm.training.ranks.job import Job
from megamm.training.setup.recipe import Recipe
from megamm.training.stopping import Stopping
from megamm.training.watching.trackers import Trackers

from megatron.training.callbacks import Callback, CallbackContext

_ROWS_TRIED = 16  # of each source, at start-up
_ROWS_SHOWN = 32  # in the trackers

type _Written = dict[int, tuple[str, bool]]  # by row: the reply's text, and whether it has ended


class ReplyScoring(Callback):
    def __init__(
        self,
        recipe: Recipe,
        job: Job,
        group: dist.ProcessGroup,
        models: ModelProvider,
        workers: Workers,
        loaders: dict[str, Loader],
        trackers: Trackers,
        stopping: Stopping,
    ) -> None:
        """Refuses what would otherwise fail only at the first evaluation. Every rank must call it."""
        self._job, self._group, self._models, self._workers, self._trackers = job, group, models, workers, trackers
        self._stopping = stopping
        self._flags, encoder = recipe.config.generation, workers.setup.encoder
        self._loaders = {name: loader for name, loader in loaders.items() if name != "train"}
        self._metrics, self._greedy = load_metrics(FLAG, self._flags.metrics), Greedy(recipe.start.source, FLAG)
        self._tokenizer = encoder.processor.tokenizer
        self._end_tokens = end_tokens(recipe.start.source, encoder)
        self._files = prediction_files(recipe.config, self._loaders)
        self._rows: set[int] = set()  # this replica's, of the evaluation that is under way
        self._readers: list[RowReader] = []  # of its steps
        for loader in self._loaders.values():
            loader.keeps_rows = True
        with errors_shared(group):
            if not self._loaders:
                raise UserError(f"{FLAG} needs held-out data. Give --valid-data-path, or a share in --split.")
            if job.rank == 0:
                for path in self._files.values():
                    check_replaceable(path, recipe.config)
                for name in () if recipe.config.data.streaming else self._loaders:  # No rank has those rows yet.
                    self._check_has_questions(name)

    def on_eval_step_end(self, context: CallbackContext) -> None:
        self._note_rows("valid")

    def on_test_step_end(self, context: CallbackContext) -> None:
        self._note_rows("test")

    def figures(self, name: str, iteration: int) -> dict[str, float]:
        """Returns the set's figures, which are NaN where no row counts. Every rank must call it."""
        with self._keeping_random_state():
            reader, self._readers = RowReader.joined(self._workers, self._readers), []
            questions = self._questions(reader, name)
            with self._stopping.cutting_short():
                written = self._generate(reader, name, questions)
            report = None
            with errors_shared(self._group):
                if self._job.rank == 0:
                    report = self._score(name, iteration, questions, written)
            report = gather_objects(report, self._group)[0]
            assert report is not None
            figures, shown = report
            self._trackers.log_table(f"{name}_predictions", shown, iteration)
        return figures

    def _check_has_questions(self, name: str) -> None:
        rows = [row for rows in self._loaders[name].dataset.ranges for row in rows[:_ROWS_TRIED]]
        if all(faults := [question.fault for question in measure(RowReader(self._workers), name, rows)]):
            raise UserError(f"{FLAG} finds nothing to reply to among the {name} set's first rows: {faults[0]}")

    def _note_rows(self, name: str) -> None:
        self._rows.update(row_of(key) for batch in self._loaders[name].batches for key in batch.rows)
        self._readers.append(self._loaders[name].reader)

    def _questions(self, reader: RowReader, name: str) -> list[Question]:
        """Returns those of the rows that the evaluation took, in the set's order."""
        rows, self._rows = sorted(set(gather_lists(list(self._rows), self._group))), set()
        with errors_shared(self._group):
            own = measure(reader, name, rows[self._job.rank :: self._job.size])
        questions = sorted(gather_lists(own, self._group))
        if faults := [question.fault for question in questions if question.fault]:
            self._job.say(f"notice: {FLAG} leaves out {len(faults)} of {len(rows)} {name} rows, such as {faults[0]}")
        return [question for question in questions if not question.fault]

    def _generate(self, reader: RowReader, name: str, questions: Sequence[Question]) -> _Written:
        layout, flags, own = self._models.layout, self._flags, []
        engine = Engine(self._models.stages, self._workers.setup, self._job.device, self._group)
        prompts, rows = own_prompts(reader, name, questions, layout), min(flags.rows, len(questions) or 1)
        for reply in engine.generate(
            self._stopping.until_overdue(prompts), self._greedy, self._end_tokens, flags.max_new_tokens, rows
        ):
            if layout.tp.rank == layout.pp.rank == 0:
                text = self._tokenizer.decode(reply.tokens[:-1] if reply.has_ended else reply.tokens)
                own.append((reply.key, (text, reply.has_ended)))
        return dict(gather_lists(own, self._group))

    def _score(
        self, name: str, iteration: int, questions: Sequence[Question], written: _Written
    ) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Writes the file, and returns the figures and the rows that the trackers show."""
        dataset, lines = self._loaders[name].dataset, list[dict[str, Any]]()
        scores: dict[int, RowScores] = {}
        for row, where, _, references, _ in questions:
            prediction, has_ended = written[row]
            scores[row] = score_row(self._metrics, prediction, references, where)
            place = {"row": where, "source": source_of(dataset, row).name, "iteration": iteration}
            texts = {"prediction": prediction, "reference": references[0]}
            lines.append({**texts, "ended": has_ended, "scores": shown_scores(scores[row]), **place})
        if name in self._files:
            write_predictions(self._files[name], lines)

        figures = set_figures(dataset, self._metrics, scores)
        figures[UNENDED] = figure(Score(not line["ended"]) for line in lines)
        shown = lines[:: max(1, math.ceil(len(lines) / _ROWS_SHOWN))]
        return figures, [{key: line[key] for key in ("row", "reference", "prediction")} for line in shown]

    @contextlib.contextmanager
    def _keeping_random_state(self) -> Iterator[None]:
        """A user's metric may draw random numbers, and checkpoints hold these states."""
        pythons, numpys = random.getstate(), np.random.get_state()
        try:
            with RandomState(self._job.device).restored():
                yield
        finally:
            random.setstate(pythons)
            np.random.set_state(numpys)
