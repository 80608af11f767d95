"""The flags for the routers of a mixture of experts. That of the balance loss is among the loss's."""

from megamm.config.rules import ANY_MODEL, CHECKED, NOT_NEGATIVE, POSITIVE, UNCHECKED, Condition, needs
from megamm.config.section import Section, megatron


# fmt: off
class RouterFlags(Section, topic="objective", check=CHECKED):
    z_coefficient: float | None = megatron("--moe-z-loss-coeff X",
        "The weight of each router's z-loss, which keeps its logits small.", NOT_NEGATIVE, ANY_MODEL)
    dtype: str | None = megatron("--moe-router-dtype fp32|fp64",
        "Route, and weight the experts, in this precision. Default: as the model's code does.", ANY_MODEL)
    moves_bias: bool = megatron("--moe-router-enable-expert-bias",
        "After each step, move the routers' balancing bias toward an even load. Default: it stays fixed.", UNCHECKED,
        Condition("changes the language model, which --freeze language stops. Remove one",
            lambda c: "language" not in c.optimizer.freeze), ANY_MODEL)
    bias_rate: float = megatron("--moe-router-bias-update-rate X", "How far it moves in a step. Default: 0.001.",
        POSITIVE, UNCHECKED, needs("--moe-router-enable-expert-bias"), ANY_MODEL, default=1e-3)
