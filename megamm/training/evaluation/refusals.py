"""The models and objectives that `--eval-generate` cannot take."""

from megamm.config import Config
from megamm.errors import UserError
from megamm.families.conventions import steady_length
from megamm.hf.source import HFSource, refuse_own_forward
from megamm.objectives.objective import Objective
from megamm.replies.greedy import Greedy
from megamm.replies.metrics import load_metrics

FLAG = "--eval-generate"


def check_generation(config: Config, source: HFSource, objective: Objective) -> None:
    flags = config.generation
    if not flags.metrics:
        return
    refuse_own_forward(source, FLAG)
    if not objective.architecture.learns_to_generate:
        raise UserError(f"{FLAG} needs a model that learns to write replies, and --task {config.task} trains none.")
    if (limit := steady_length(source.config)) and config.data.seq_length + flags.max_new_tokens > limit:
        raise UserError(
            f"{FLAG}: beyond {limit} tokens, {source.name} changes its positions. Keep the sum of --seq-length and "
            "--eval-max-new-tokens within that."
        )
    load_metrics(FLAG, flags.metrics)
    Greedy(source, FLAG)
