"""What a run trains and on what: all that its flags decide before any weight is read."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from megamm.checkpoint.weights.start import Start
from megamm.config import Config
from megamm.families.skeleton import DecoderSizes
from megamm.flags.review import Review
from megamm.flags.rules import idle_flags
from megamm.flags.taken import taken_notices
from megamm.flags.taken.disagreements import disagreements
from megamm.objectives.objective import Objective, Setup
from megamm.objectives.registry import objective_for
from megamm.training.evaluation.refusals import check_generation
from megamm.training.setup import changes
from megamm.training.setup.dropout_rules import check_dropout_fits
from megamm.training.setup.layout_rules import check_batch_sizes, plan_stages
from megamm.training.setup.look_ahead import Model, look_ahead
from megamm.training.setup.model import processor_for
from megamm.training.setup.optimizer_groups import check_components
from megamm.training.setup.overlap_rules import check_shared_experts, overlap_notices
from megamm.training.setup.starting_point import find_start


@dataclass(frozen=True)
class Recipe:
    config: Config
    start: Start
    objective: Objective
    stages: list[int]
    processor: Callable[[], Any]  # loads it on the first call

    @property
    def starts(self) -> list[Start]:
        """The model's start, and its reference's if that has weights of its own."""
        reference = self.objective.reference
        return [self.start, reference.start] if reference and reference.start else [self.start]

    def with_config(self, config: Config) -> "Recipe":
        """Returns the recipe after a user's dataset provider, which may have set flags on its `args`."""
        if config.settings() == self.config.settings():
            return dataclasses.replace(self, config=config)
        objective = objective_for(Setup(config, self.start, self.processor))
        return dataclasses.replace(self, config=config, objective=objective)

    def notices(self, has_held_out: bool) -> list[str]:
        """Returns those that follow the summary."""
        notices = changes.loss_notices(self.config, self.objective, self.start.resumed)
        notices += idle_flags(self.config, has_held_out) + overlap_notices(self.config, self.stages)
        notices += self.config.moments.notices(self.config.optimizer.adam_beta2)
        return notices + taken_notices(self.config)


def read_recipe(config: Config) -> Recipe:
    """Returns the recipe, whose configuration also has the values that follow from the checkpoint and the layout."""
    return reviewed_recipe(Review(config))


def reviewed_recipe(review: Review, device: torch.device | None = None) -> Recipe:
    """Does the same, or raises all of the review's refusals. With a `device`, they include what it cannot run."""
    opened: list[Model] = []
    if device is not None:
        review.if_refused(lambda: look_ahead(review, device, *opened))
    start = reviewed_start(review, find_start)
    if (resumed := start.resumed) is not None:
        review.config = changes.inherit_processor_flags(review.config, resumed)
    processor = functools.cache(functools.partial(processor_for, review.config.processor, start.source))
    objective = review.required(lambda config: objective_for(Setup(config, start, processor)))
    opened.append(Model(objective, sizes := sizes_to_lay_out(objective)))
    if resumed is not None:
        review.attempt_once(
            lambda config: changes.check_same_model(config, start.source, objective.architecture, resumed)
        )
    review.attempt_once(lambda config: check_generation(config, start.source, objective))
    stages = reviewed_layout(review, objective, sizes)
    review.attempt_once(lambda config: check_batch_sizes(config, stages, resumed.packs if resumed else 0))
    config = review.passed()
    return Recipe(config.with_values(global_batch_size=config.global_batch_size), start, objective, stages, processor)


def reviewed_start(review: Review, find: Callable[[Config], Start]) -> Start:
    """Opens the model, and holds the flags that describe it to what it is."""
    if any("--hf-revision" in refusal.text for refusal in review.config.refusals):  # It is not known which model.
        review.passed()
    start = review.required(find, flags_stay=True)
    review.refuse(*disagreements(review.config, start.source.architecture))
    return start


def reviewed_layout(review: Review, objective: Objective, sizes: DecoderSizes) -> list[int]:
    """Returns the layers of each chunk of the pipeline. They mean nothing unless the review has passed."""
    stages = [sizes.layers]
    if planned := review.attempt(lambda config: plan_stages(config, sizes)):
        review.config = review.config.with_values(sequence_parallel=planned[0].parallel.sequence_parallel)
        stages = planned[1]
    review.attempt(lambda config: check_dropout_fits(config, objective))
    review.attempt(lambda config: check_shared_experts(config, objective.architecture))
    review.attempt(lambda config: check_components(config, objective.architecture))
    return stages


def sizes_to_lay_out(objective: Objective) -> DecoderSizes:
    """Returns the sizes that a layout must divide. Expert parallelism divides the experts of a reference model too."""
    sizes, reference = objective.architecture.sizes, objective.reference
    if reference is None:
        return sizes
    return dataclasses.replace(sizes, experts=math.gcd(sizes.experts, reference.architecture.sizes.experts))
