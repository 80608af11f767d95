"""Takes a job through its stages. Each is an ordinary run, which resumes from the checkpoint of the one before it."""

import bisect
import contextlib
import io
from collections.abc import Callable, Sequence
from datetime import timedelta

from megamm.compat import cpu_device
from megamm.config import Config
from megamm.errors import UserError
from megamm.flags.megatron_args import DatasetProvider, call_provider
from megamm.flags.rules import check_flags
from megamm.training.ranks.job import Job
from megamm.training.setup.datasets import checked_datasets
from megamm.training.setup.megatron_config import set_connection_limit, validated_by_megatron
from megamm.training.setup.mock_data import provider_for
from megamm.training.setup.recipe import read_recipe, sizes_to_lay_out
from megamm.training.setup.restart import after_restart, going_on
from megamm.training.setup.starting_point import find_start
from megamm.training.stages.boundaries import check_stages_fit
from megamm.training.stages.processes import answer, ask_a_child

type Parse = Callable[[Sequence[str]], Config]


def stage_of_this_process(job: Job, whole: Config, parse: Parse, provider: DatasetProvider) -> Config:
    """Returns once for each stage that is left, with its flags: in a new process, and for the last one in this.

    A stage's process calls `answer` to have the next one start.
    """
    check_stages_fit(whole)
    stages = [_flags_of(whole, number, parse) for number in range(1, len(whole.stages.starts) + 1)]
    timeout = timedelta(minutes=whole.sharding.timeout_minutes)
    job.open_store(timeout)  # It outlives each stage.
    if (first := ask_a_child(job.stop_signal.numbers)) is None:
        job.meet(timeout)
        if after_restart(stages[0], job) is not stages[0]:
            stages = list(map(going_on, stages))
        resumed = find_start(stages[0]).resumed
        first = bisect.bisect_right(whole.stages.starts, resumed.iteration if resumed else 0) - 1
        if job.device.type == "cpu":  # Under TP and CP, Megatron's checks ask which GPU this is.
            cpu_device.run_megatron_on_cpu()
        with job.sharing_work():
            for stage in stages[first + 1 :]:
                _try_out(stage, provider)
        job.wait_for_all()
        answer(first)
    left = [stages[first], *map(going_on, stages[first + 1 :])]
    for stage in left:
        job.meetings += 1
        if stage is left[-1] or ask_a_child(job.stop_signal.numbers) is None:
            break
    return stage


def _flags_of(whole: Config, number: int, parse: Parse) -> Config:
    try:
        check_flags(stage := parse([*whole.argv, "--train-stage", str(number)]))
    except UserError as error:
        raise UserError(f"stage {number} of --train-stages: {error}") from None
    return stage


def _try_out(stage: Config, provider: DatasetProvider) -> None:
    """Finds now what would otherwise end the job once the stage is reached."""
    try:
        recipe = read_recipe(stage)
        recipe.processor()
        provider = provider_for(provider, recipe.config, recipe.objective)
        checked_datasets(*call_provider(provider, recipe.config))
        sizes = sizes_to_lay_out(recipe.objective)
        set_connection_limit(stage)
        with contextlib.redirect_stdout(io.StringIO()):  # It lists all of its arguments.
            validated_by_megatron(recipe.config, sizes, recipe.stages, train_iters=stage.steps.iters or 0, eval_iters=0)
    except UserError as error:
        raise UserError(f"stage {stage.stages.number} of --train-stages: {error}") from None
