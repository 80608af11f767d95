"""The command line of `megamm check`, and which of the user's flags reach the miniature's run."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from megamm.config import Config
from megamm.config.rules import ANY_MODEL, CHECKED, POSITIVE, UNCHECKED
from megamm.config.section import Changes, Section, flag
from megamm.flags.parser import read_flags
from megamm.flags.review import Review
from megamm.objectives.plain import SAMPLES_A_MICRO_BATCH
from megamm.objectives.tasks import tasks

if TYPE_CHECKING:
    from megamm.models.architecture import Architecture

STEPS = 3


class CheckFlags(Section, reach=ANY_MODEL):
    CHANGES = Changes(
        defaults={"--seq-length": 1, "--lr": 1.0},
        usage="megamm check --hf-model M [the flags of the training run] [--data-parallel-size N]",
        description="Runs a layout on a miniature of the model, on CPU processes, beside plain Hugging Face.",
    )

    dp: int | None = flag("--data-parallel-size N", "Default: the smallest that exercises the flags.", POSITIVE)


def parse_check_flags(argv: Sequence[str]) -> Config:
    """With the ranks, the batch sizes and the steps of the miniature's run, which saves nothing.

    It holds the flags' refusals, to which the command adds those of the model.
    """
    config = read_flags(argv, command=CheckFlags).with_values(train_epochs=None, save=None)
    config = config.with_values(train_iters=None if config.steps.samples else STEPS)
    unused = {name for name, one in config.checkpoints.FLAGS.items() if one.is_megatrons or name.startswith("--keep-")}
    config = Review.of_flags(replace(config, given=config.given - unused)).config
    config = config.with_values(step_batch_size_schedule=None)
    parallel, sharding = config.parallel, config.sharding
    shards = sharding.fsdp or sharding.distributed_optimizer or sharding.overlap_grad_reduce
    replicas = 2 * sharding.replicas if shards or config.towers.are_balanced else 1
    sharing, packs = parallel.tp * parallel.cp, min(config.steps.micro_batch_size, 2)
    if config.loss.normalization == "micro-batch":
        packs = SAMPLES_A_MICRO_BATCH
    of_experts = 2 * sharding.expert_replicas if sharding.fsdp and parallel.ep > 1 else 1
    dp = config.of(CheckFlags).dp or math.lcm(replicas * sharing, of_experts * parallel.ep) // sharing
    config = config.with_values(micro_batch_size=packs, global_batch_size=packs * dp * max(parallel.pp, 2))
    return replace(config, world_size=sharing * parallel.pp * dp)


def not_checked(config: Config, architecture: "Architecture") -> set[str]:
    flags = {one.name for one, _ in config.settings() if one.check is UNCHECKED} & config.given
    if architecture.lora and architecture.lora.token_rows:  # The miniature's adapter has no rows of its own.
        flags.add("--add-tokens")
    return flags


def layout_flags(config: Config) -> set[str]:
    """Those that change how the numbers are computed, and must not change the numbers."""
    sections = config.parallel, config.pipeline, config.sharding, config.recompute, config.kernels, config.towers
    return {name for section in (*sections, config.overlap, config.offload) for name in section.FLAGS}


def passed_on(config: Config, left_out: Collection[str]) -> list[str]:
    """Those of the user's words that the miniature's run gets, as they were written. It gets a task's own too."""
    wanted = {one.name for one, _ in config.settings() if one.check is CHECKED}
    wanted |= {name for name, one in tasks()[config.task].flags.FLAGS.items() if one.check is not UNCHECKED}
    wanted, words, is_wanted = wanted.difference(left_out), [], False
    for word in config.argv:
        if word.startswith("--"):
            name = word.partition("=")[0]
            is_wanted = name in wanted or name.replace("--no-", "--") in wanted
        if is_wanted:
            words.append(word)
    return words
