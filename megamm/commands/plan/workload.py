"""What is to be trained, whatever the layout: the models, and the packs of a few steps."""

import functools
import heapq
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from megamm.commands.plan.flags import PlanFlags
from megamm.commands.plan.layouts import candidates
from megamm.commands.plan.packs.made_up import average_micro_batch, made_up_steps
from megamm.commands.plan.packs.micro_batch import MicroBatch
from megamm.commands.plan.packs.pack import Pack, Steps, joined
from megamm.commands.plan.packs.real_data import fullest_micro_batch, real_steps, training_set
from megamm.config import Config
from megamm.data.batch import Work
from megamm.families.skeleton import DecoderSizes
from megamm.flags.review import Review
from megamm.models.architecture import Architecture
from megamm.objectives.objective import Objective, Setup
from megamm.objectives.registry import objective_for
from megamm.parallel.media_spread import assign_largest_first
from megamm.training.evaluation.refusals import check_can_generate
from megamm.training.setup.layout_rules import plan_stages
from megamm.training.setup.mock_data import mock_datasets
from megamm.training.setup.model import processor_for
from megamm.training.setup.optimizer_groups import check_components
from megamm.training.setup.recipe import reviewed_start, sizes_to_lay_out
from megamm.training.setup.starting_point import find_model


@dataclass(frozen=True)
class Workload:
    config: Config  # with the layout flags that the user gave
    name: str
    objective: Objective
    micro_batch: MicroBatch  # for the meta device: as many tokens as the fullest has, in average samples
    steps: Steps

    @property
    def flags(self) -> PlanFlags:
        return self.config.of(PlanFlags)

    @property
    def model(self) -> Architecture:
        return self.objective.architecture

    @property
    def sizes(self) -> DecoderSizes:
        return sizes_to_lay_out(self.objective)

    @functools.cached_property
    def most(self) -> Work:
        """Returns the most of each kind of work that a micro-batch can have: that of its packs all being the worst."""
        most = np.max([pack.work for pack in self.steps.seen], 0) * self.config.steps.micro_batch_size
        return Work(*most.tolist())

    @property
    def slots(self) -> int:
        """Returns the most rows of a micro-batch, other than tokens, that the objective runs layers of its own on."""
        return int(self.most.slots)

    def busiest_media(self, ranks: int, stages: int = 1) -> float:
        """Returns the most media tokens that a rank gets of a micro-batch, if so many of each stage share it."""
        return max((_busiest(micro_batch, ranks, stages) for micro_batch in self._most_media), default=0)

    @functools.cached_property
    def _most_media(self) -> list[Pack]:
        """Returns the micro-batch with the most media, and that with the largest items."""
        packs, count = [pack for pack in self.steps.seen if pack.media], self.config.steps.micro_batch_size
        fullest = heapq.nlargest(count, packs, lambda pack: pack.work.media_tokens)
        coarsest = heapq.nlargest(count, packs, lambda pack: max(item.work.media_tokens for item in pack.media))
        return [joined(fullest), joined(coarsest)] if packs else []


def open_workload(config: Config) -> Workload:
    review = Review(config)
    start = reviewed_start(review, find_model)
    data = "the flags are refused" if review.config.refusals else training_set(config, start.source)
    processor = functools.cache(functools.partial(processor_for, config.processor, start.source))
    offered = _no_processor if isinstance(data, str) else processor
    objective = review.required(lambda config: objective_for(Setup(config, start, offered)))
    review.attempt(lambda config: check_components(config, objective.architecture))
    review.attempt_once(lambda config: check_can_generate(config, start.source, objective))
    review.if_refused(lambda: review.attempt(lambda config: _check_some_layout_fits(config, objective)))
    config = review.passed()
    if isinstance(data, str):
        micro_batch = average_micro_batch(config, objective)
        steps = made_up_steps(config, objective, micro_batch, why=data)
    else:
        train = mock_datasets(config, objective)[0] if data is None else data
        assert train is not None
        steps = real_steps(config, objective, train)
        micro_batch = fullest_micro_batch(config, objective, steps)
    return Workload(config, start.source.name, objective, micro_batch, steps)


def _check_some_layout_fits(config: Config, objective: Objective) -> None:
    sizes = sizes_to_lay_out(objective)
    if not any(candidates(config, sizes, config.of(PlanFlags).gpus_per_node)):
        plan_stages(config, sizes)


@functools.cache
def _busiest(micro_batch: Pack, ranks: int, stages: int) -> float:
    tokens = [piece.media_tokens for item in micro_batch.media for piece in item.pieces(ranks, stages)]
    return float(np.bincount(assign_largest_first(tokens, ranks * stages, [None] * len(tokens)), tokens).max())


def _no_processor() -> Any:
    """Stands in for a processor without special tokens, since the folder may hold only a config."""
    ids = {f"{token}_token_id": None for token in ("pad", "bos", "eos", "mask")}
    return SimpleNamespace(tokenizer=SimpleNamespace(added_tokens_decoder={}, **ids))
