"""`--loss-normalization`: the loss is sum(weight * token loss) / sum(weight) over the global batch."""

from collections.abc import Sequence

MICRO_BATCH = "micro-batch"
_EXPONENTS = {"token": 0.0, "sample": -1.0, "sqrt": -0.5}


def token_weights(normalization: str, supervised_tokens: Sequence[int]) -> list[float]:
    """Returns the weight of each sample's tokens, given how many each sample of a micro-batch has supervised."""
    if normalization == MICRO_BATCH:
        return [1 / max(sum(supervised_tokens), 1)] * len(supervised_tokens)
    return [float(max(count, 1) ** _EXPONENTS[normalization]) for count in supervised_tokens]


def total_weight(normalization: str, supervised_tokens: Sequence[int]) -> float:
    """Returns what such a micro-batch adds to the loss's denominator."""
    weights = token_weights(normalization, supervised_tokens)
    return sum(count * weight for count, weight in zip(supervised_tokens, weights, strict=True))
