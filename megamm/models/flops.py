"""Counts a step's useful floating-point operations: towers included, padding and recomputation not."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from torch import nn

from megamm.data.batch import Work
from megamm.families.family import Family
from megamm.families.skeleton import DecoderSizes


class FlopCounter:
    def __init__(self, skeleton: Any, family: Family, frozen: Collection[str]) -> None:
        self._sizes, self._frozen = DecoderSizes.of(skeleton.config), frozen
        self._weights: Counter[str] = Counter()  # matmul weights per component, without the head
        for name, module in skeleton.named_modules():
            if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d) and name != family.head:
                self._weights[family.component_of(name)] += module.weight.numel()
        self._tower_width = _attention_width(skeleton, family, "vision")

    def __call__(self, work: Work) -> float:
        sizes = self._sizes
        multiply_adds = {  # component: (with weights, in attention)
            "vision": (self._weights["vision"] * work.patches, 2 * self._tower_width * work.patches_attended),
            "projector": (self._weights["projector"] * work.media_tokens, 0),
            "language": (
                self._weights["language"] * work.tokens + sizes.vocabulary * sizes.hidden * work.supervised_tokens,
                2 * sizes.layers * sizes.heads * sizes.head_dim * work.attended,
            ),
        }
        total, backward = 0.0, False
        for component, (linear, attention) in multiply_adds.items():
            trained = component not in self._frozen
            backward = backward or trained  # gradients pass through a frozen part to reach an earlier one
            total += 2 * (linear * (1 + backward + trained) + attention * (3 if backward else 1))
        return total


def _attention_width(skeleton: Any, family: Family, component: str) -> int:
    """Summed over a tower's layers. Each one's attention has an output projection, which comes last."""
    blocks = (
        module
        for name, module in skeleton.named_modules()
        if family.component_of(name) == component and type(module).__name__.endswith("Attention")
    )
    linears = ([child for child in block.children() if isinstance(child, nn.Linear)] for block in blocks)
    return sum(held[-1].out_features for held in linears if held)
