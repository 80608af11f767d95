"""A replica's share of the rows, from the data workers through the model. Rank 0 is not special here."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
import torch.distributed as dist

from megamm.checkpoint.weights.on_top import RunWeights
from megamm.commands.predict.model import Model
from megamm.commands.predict.questions import Question, prepare
from megamm.config import Config
from megamm.data.loader.skipped_rows import SkippedRows
from megamm.data.loader.workers import Workers
from megamm.parallel.agreement import errors_shared, gather_objects
from megamm.parallel.layout import Layout
from megamm.replies.greedy import Greedy
from megamm.replies.settings import end_tokens
from megamm.replies.stock.generation import generate
from megamm.replies.stock.inputs import on_device
from megamm.replies.stock.model import load_model
from megamm.training.inference import engine_for, ranks_in_layout

_AHEAD = 4  # rows for each worker

type Answer = tuple[Question, str | None, bool]  # with the reply's text, if it has one, and whether that has ended


class Replier:
    def __init__(
        self, config: Config, model: Model, workers: Workers, policy: SkippedRows, device: torch.device
    ) -> None:
        self._config, self._model, self._workers, self._policy, self._device = config, model, workers, policy, device
        self._ends = end_tokens(model.start.source, workers.setup.encoder)

    def in_layout(
        self, weights: RunWeights, rows: list[int], group: dist.ProcessGroup, send: Callable[[Answer], None]
    ) -> Generator[None]:
        """Has one rank of each replica `send` its answers, and yields after each reply. Every rank must call it."""
        config, source, flags = self._config, self._model.start.source, self._config.generation
        asked: dict[int, Question] = {}
        ranks = ranks_in_layout(config, self._device, group)
        with engine_for(config, source, self._model.architecture, weights, self._workers.setup, ranks) as engine:
            layout, replica = ranks.layout, ranks.replica
            send = send if replica.rank() == 0 else lambda answer: None

            def prompts() -> Iterator[Any]:
                for question, prompt in self._prepared(rows[layout.dp.rank :: layout.dp.size], layout, replica, send):
                    asked[question.row] = question
                    yield prompt

            choose, at_once = Greedy(source, "megamm predict"), min(flags.rows, len(rows))
            for reply in engine.generate(prompts(), choose, self._ends, flags.max_new_tokens, at_once):
                send(self._answer(asked.pop(reply.key), reply.tokens))
                yield

    def through_transformers(
        self, weights: RunWeights, rows: list[int], group: dist.ProcessGroup, send: Callable[[Answer], None]
    ) -> Generator[None]:
        """Does the same with the whole stock model on each rank, one unpadded row at a time."""
        setup, most = self._workers.setup, self._config.generation.max_new_tokens
        model = load_model(self._model.start.source, weights, self._device, setup.dtype, sharded=False)
        dtype = setup.dtype if self._model.start.source.family.own_forward else None  # as in training
        for question, inputs in self._prepared(rows[group.rank() :: group.size()], None, None, send):
            (tokens,) = generate(model, on_device(inputs, self._device, dtype), setup.encoder, self._ends, most)
            send(self._answer(question, tokens))
            yield

    def _prepared(
        self, rows: list[int], layout: Layout | None, replica: dist.ProcessGroup | None, send: Callable[[Answer], None]
    ) -> Iterator[tuple[Question, Any]]:
        """Yields the rows that can be answered. A `replica`'s ranks agree on those, as each decodes other media."""
        tasks = (self._workers.submit(prepare, row, self._config.task == "preference", layout) for row in rows)
        results = self._workers.results(tasks, _AHEAD)
        for _ in rows:
            if replica is None:
                question, prompt = next(results)
            else:
                with errors_shared(replica):
                    question, prompt = next(results)
                question = question._replace(fault=next(filter(None, gather_objects(question.fault, replica)), None))
            if question.fault:
                self._policy.refuse([question.fault])
                send((question, None, False))
            else:
                yield question, prompt

    def _answer(self, question: Question, tokens: list[int]) -> Answer:
        has_ended = tokens[-1] in self._ends
        return question, self._model.processor.tokenizer.decode(tokens[:-1] if has_ended else tokens), has_ended
