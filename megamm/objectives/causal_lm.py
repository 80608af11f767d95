"""Next-token prediction with the routers' balance loss: the objective from which the others start."""

import functools

from megamm.data.encoding.encoder import Encoder
from megamm.errors import UserError
from megamm.families.conventions import steady_length
from megamm.hf.source import HFSource
from megamm.models.outputs import Outputs, Scores
from megamm.objectives.objective import Objective, Setup
from megamm.objectives.plain.causal_lm import plain_causal_lm
from megamm.objectives.routers import router_coefficients


def causal_lm(setup: Setup) -> Objective:
    config, source = setup.config, setup.start.source
    coefficients = router_coefficients(config, source)
    if not source.family.own_forward:  # There each sample has a call of its own.
        check_steady_length(source, config.data.seq_length)

    def encoder() -> Encoder:
        model = setup.processor(), source.family, source.skeleton
        return Encoder(*model, config.data.seq_length, config.loss.train_on_prompt)

    return Objective(
        architecture=source.architecture,
        encoder=encoder,
        score=_score,
        coefficients=coefficients,
        plain=(functools.partial(plain_causal_lm, coefficients),),
    )


def check_steady_length(source: HFSource, seq_length: int) -> None:
    if (limit := steady_length(source.config)) and seq_length > limit:
        raise UserError(
            f"beyond {limit} tokens, {source.name} changes its positions with the longest sample beside them, so "
            f"packing and the layout would change the loss. Use --seq-length {limit} or less."
        )


def check_steady_replies(source: HFSource, seq_length: int, flag: str, length_flag: str, new_tokens: int) -> None:
    if (limit := steady_length(source.config)) and seq_length + new_tokens > limit:
        raise UserError(
            f"{flag}: beyond {limit} tokens, {source.name} changes its positions. Keep the sum of --seq-length and "
            f"{length_flag} within that."
        )


def _score(outputs: Outputs) -> Scores:
    return Scores(outputs.token_losses())
