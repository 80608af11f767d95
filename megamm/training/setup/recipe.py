"""What a run trains and on what: all that its flags decide before any weight is read."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megamm.checkpoint.weights.start import Start
from megamm.config import Config
from megamm.families.skeleton import DecoderSizes
from megamm.flags.rules import idle_flags
from megamm.objectives.objective import Objective, Setup
from megamm.objectives.registry import objective_for
from megamm.training.setup import changes
from megamm.training.setup.dropout_rules import check_dropout_fits
from megamm.training.setup.layout_rules import check_batch_sizes, plan_stages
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
        return notices + idle_flags(self.config, has_held_out) + overlap_notices(self.config, self.stages)


def read_recipe(config: Config) -> Recipe:
    """Returns the recipe, whose configuration also has the values that follow from the checkpoint and the layout."""
    start = find_start(config)
    if start.resumed is not None:
        config = changes.inherit_processor_flags(config, start.resumed)
    processor = functools.cache(functools.partial(processor_for, config.processor, start.source))
    objective = objective_for(Setup(config, start, processor))
    if start.resumed is not None:
        changes.check_same_model(config, start.source, objective.architecture, start.resumed)
    config, stages = plan_stages(config, sizes_to_lay_out(objective))
    check_batch_sizes(config, stages, start.resumed.packs if start.resumed else 0)
    check_dropout_fits(config, objective)
    check_shared_experts(config, objective.architecture)
    config = config.with_values(global_batch_size=config.global_batch_size)
    check_components(config, objective.architecture)
    return Recipe(config, start, objective, stages, processor)


def sizes_to_lay_out(objective: Objective) -> DecoderSizes:
    """Returns the sizes that a layout must divide. Expert parallelism divides the experts of a reference model too."""
    sizes, reference = objective.architecture.sizes, objective.reference
    if reference is None:
        return sizes
    return dataclasses.replace(sizes, experts=math.gcd(sizes.experts, reference.architecture.sizes.experts))
