"""Has the student write the replies of some steps' rows, just before it trains on them."""

import functools
import random
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from megamm.config import Config
from megamm.data.cache import name_for
from megamm.data.loader.pending_step import PendingStep, Rewrite
from megamm.hf.source import HFSource
from megamm.objectives.distillation.flags import DistillationFlags
from megamm.objectives.distillation.questions import Question, find_question, prompt_for
from megamm.objectives.objective import Running
from megamm.parallel.agreement import errors_shared, gather_lists
from megamm.replies.engine import Choose, Engine, Reply
from megamm.replies.prompts import Prompt
from megamm.replies.sampling import Sampler, row_seed
from megamm.replies.settings import end_tokens

from megatron.core.utils import ensure_params_ready


class _Written(NamedTuple):
    tokens: list[int]
    has_ended: bool


def is_on_policy(seed: int, step: int, share: float) -> bool:
    return random.Random(name_for("on-policy", seed, step)).random() < share


class OnPolicy:
    """A `Rewriter`. All that it draws follows from the seed, the step and the row, so a checkpoint holds none of it."""

    def __init__(self, config: Config, source: HFSource, running: Running) -> None:
        self._config, self._flags = config, config.of(DistillationFlags)
        self._setup, self._stages, self._device, self._group, self._say = running
        self._end_tokens = end_tokens(source, running.data.encoder)
        self._has_given_notice = False
        self._figures: dict[str, Any] = {}

    def for_step(self, step: int) -> Rewrite | None:
        """Returns what puts the student's replies in that step's rows, if it is to have them."""
        self._figures = {"on_policy": 0.0, "unended_replies": None, "generation_seconds": 0.0}
        if step in self._config.care.listed_steps or not is_on_policy(self._config.seed, step, self._flags.on_policy):
            return None
        return functools.partial(self._rewrite, step)

    def figures(self, line: dict[str, Any]) -> dict[str, Any]:
        return self._figures

    def _rewrite(self, step: int, pending: PendingStep) -> None:
        """Every rank must call it."""
        started = time.perf_counter()
        questions = self._questions(pending)
        written = self._generate(step, pending, questions)
        pending.replace_rows({row: question.answered(written[row].tokens) for row, question in questions.items()})
        rows = [row for pack in pending.step.packs for row in pack if row not in pending.failed]
        if unended := [not written[row].has_ended for row in rows if row in written]:
            self._figures |= {"on_policy": len(unended) / len(rows), "unended_replies": sum(unended) / len(unended)}
        self._figures["generation_seconds"] = max(gather_lists([time.perf_counter() - started], self._group))

    def _questions(self, pending: PendingStep) -> dict[int, Question]:
        """Returns those of this replica's rows that have one."""
        pending.reader.make_readable(rows := pending.own_rows)
        tasks = {row: pending.reader.submit([row], find_question, row, encoded) for row, encoded in rows.items()}
        with errors_shared(self._group):
            found: dict[int, Question] = {row: task.result() for row, task in tasks.items()}
        faults = [question.fault for question in found.values() if question.fault]
        if not self._has_given_notice and (faults := gather_lists(faults[:1], self._group)):
            self._say(f"notice: --kd-on-policy leaves some rows their own text, such as {faults[0]}")
            self._has_given_notice = True
        return {row: question for row, question in found.items() if not question.fault}

    def _generate(self, step: int, pending: PendingStep, questions: dict[int, Question]) -> dict[int, _Written]:
        """Returns the replies of all ranks. A replica's context-parallel ranks share out its rows."""
        layout, flags, own = pending.layout, self._flags, []
        # Under --overlap-param-gather the last update is still sharded, and a replica without a row would not join in.
        ensure_params_ready(parameter for stage in self._stages for parameter in stage.parameters())
        longest_first = sorted(questions.items(), key=lambda item: -len(item[1].prompts[0]))
        share = dict(longest_first[layout.cp.rank :: layout.cp.size])
        engine = Engine(self._stages, self._setup, self._device, self._group)
        prompts, at_once = _prompts(pending, share), min(flags.rows, len(share) or 1)
        for reply in engine.generate(prompts, self._choice(step), self._end_tokens, flags.max_new_tokens, at_once):
            if layout.tp.rank == layout.pp.rank == 0:
                tokens = reply.tokens[: questions[reply.key].room]
                own.append((reply.key, _Written(tokens, reply.has_ended and tokens == reply.tokens)))
        return dict(gather_lists(own, self._group))

    def _choice(self, step: int) -> Choose:
        if temperature := self._flags.sample_temperature:
            return Sampler(row_seed(self._config.seed, step), temperature, penalized=self._scorable)
        return lambda logits, replies: self._scorable(logits, replies).argmax(1)

    def _scorable(self, logits: torch.Tensor, replies: Sequence[Reply]) -> torch.Tensor:
        return logits.masked_fill(self._never_drawn, -torch.inf)

    @functools.cached_property
    def _never_drawn(self) -> torch.Tensor:
        """[vocabulary]: the ids that stand for media, and those that the teacher's embedding has no row for."""
        student, teacher = self._stages[0], self._stages[0].reference
        assert teacher is not None
        known = self._setup.encoder.processor.tokenizer.get_vocab()
        of_media = [known[token] for one in self._setup.encoders for token in one.media_tokens if token in known]
        ids = torch.arange(student.architecture.sizes.vocabulary)
        is_unknown = ids >= teacher.architecture.sizes.vocabulary
        return (is_unknown | torch.isin(ids, torch.tensor(of_media, dtype=torch.long))).to(self._device)


def _prompts(pending: PendingStep, questions: dict[int, Question]) -> Iterator[Prompt]:
    reader, layout = pending.reader, pending.layout
    tasks = (reader.submit([row], prompt_for, row, x.prompts[0], layout) for row, x in questions.items())
    return pending.workers.results(tasks)
