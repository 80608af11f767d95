"""How far a run in low precision is from plain Hugging Face in fp32."""

from tests.support.parity import norm_of_all


def relative_error(gradients, truth):
    return norm_of_all(gradients[name].float() - wanted for name, wanted in truth.items()) / norm_of_all(truth.values())
