"""The models and objectives that `--eval-generate` cannot take."""

from megamm.config import Config
from megamm.errors import UserError
from megamm.hf.source import HFSource, refuse_own_forward
from megamm.objectives.causal_lm import check_steady_replies
from megamm.objectives.objective import Objective
from megamm.replies.greedy import Greedy
from megamm.replies.metrics import load_metrics

FLAG = "--eval-generate"


def check_generation(config: Config, source: HFSource, objective: Objective) -> None:
    if config.generation.metrics:
        check_can_generate(config, source, objective)
        load_metrics(FLAG, config.generation.metrics)
        Greedy(source, FLAG)


def check_can_generate(config: Config, source: HFSource, objective: Objective) -> None:
    """Needs only the model's config, and runs none of a user's code."""
    flags = config.generation
    if not flags.metrics:
        return
    refuse_own_forward(source, FLAG)
    if not objective.architecture.learns_to_generate:
        raise UserError(f"{FLAG} needs a model that learns to write replies, and --task {config.task} trains none.")
    check_steady_replies(source, config.data.seq_length, FLAG, "--eval-max-new-tokens", flags.max_new_tokens)
