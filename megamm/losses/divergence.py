"""The divergences between a teacher's and a student's distribution."""

import math
from typing import NamedTuple

import torch


class Divergence(NamedTuple):
    shared: int  # It is over the ids below this, which both models have, renormalised.
    kind: str = "forward-kl"
    temperature: float = 1.0


def divergence(kind: str, teacher: torch.Tensor, student: torch.Tensor) -> torch.Tensor:
    """Returns each token's divergence [n], from finite log-probabilities [n, buckets]."""
    if kind == "jsd":
        return (kl_to_mixture(teacher, student) + kl_to_mixture(student, teacher)) / 2
    first, second = {"forward-kl": (teacher, student), "reverse-kl": (student, teacher)}[kind]
    return (first.exp() * (first - second)).sum(1)


def kl_to_mixture(own: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return (own.exp() * log_over_mixture(own, other)).sum(1)


def log_over_mixture(own: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Returns log(p / m), where m is the mean of the two distributions."""
    return math.log(2) + torch.nn.functional.logsigmoid(own - other)
