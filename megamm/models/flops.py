"""Counts a step's useful floating-point operations: towers included, padding and recomputation not."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from torch import nn

from megamm.data.batch import Work
from megamm.families.family import Family
from megamm.families.mixtures import is_experts
from megamm.models.architecture import Architecture


class FlopCounter:
    def __init__(self, architecture: Architecture, frozen: Collection[str]) -> None:
        skeleton, family, sizes = architecture.skeleton, architecture.family, architecture.sizes
        self._sizes = sizes
        training = architecture.trained(frozen)
        factors = {*architecture.lora.factors, *architecture.lora.row_names} if architecture.lora else set()
        self._reached = {family.component_of(name) for name in training}  # by gradients
        self._trained = {architecture.part_of(name) for name in training if name not in factors}
        self._head = skeleton.get_submodule(architecture.head).weight.numel() * (1 + architecture.added_layers)
        in_decoder = (name for name, _ in skeleton.named_modules() if family.component_of(name) == "language")
        self._attention_layers = sum(name.endswith(f".{architecture.plan.attention}") for name in in_decoder)
        self._weights: Counter[str] = Counter()  # that multiply each row, per component, without the head
        audio = tuple(f"{path}." for path in family.components.get("audio", ()))
        for name, module in skeleton.named_modules():
            component = family.component_of(name)
            if component == "projector" and (name.startswith(audio) or family.only_hears):
                component = "audio projector"
            # An audio tower's convolutions run at rates of their own, so its plans count those.
            counted = nn.Linear if component == "audio" else nn.Linear | nn.Conv2d | nn.Conv3d
            if isinstance(module, counted) and name != architecture.head:
                self._weights[component] += module.get_parameter("weight").numel()
            elif is_experts(module):  # A token meets only those that it chooses.
                held = sum(parameter.numel() for parameter in module.parameters(recurse=False))
                self._weights[component] += held * sizes.experts_per_token // len(module.down_proj)
        self._widths = {tower: _attention_width(skeleton, family, tower) for tower in ("vision", "audio")}

    def __call__(self, work: Work) -> float:
        sizes, weights, widths = self._sizes, self._weights, self._widths
        towers = {  # multiply-adds: (with weights, in attention, in its projector)
            "vision": (
                weights["vision"] * work.patches,
                2 * widths["vision"] * work.patches_attended,
                weights["projector"] * (work.media_tokens - work.audio_tokens),
            ),
            "audio": (
                weights["audio"] * work.audio_rows + work.audio_stem,
                2 * widths["audio"] * work.audio_attended,
                weights["audio projector"] * work.audio_tokens,
            ),
        }
        total = 0.0
        for tower, (linear, attention, projector) in towers.items():
            total += self._passes(linear, attention, tower) + self._passes(projector, 0, tower, "projector")
        linear = weights["language"] * work.tokens + self._head * work.supervised_tokens
        attention = self._attention_layers * sizes.heads * (2 * sizes.head_dim - sizes.narrower_values) * work.attended
        earlier = [component for component in (*towers, "projector") if weights[component]]
        return total + self._passes(linear, attention, *earlier, "language")

    def _passes(self, linear: float, attention: float, *path: str) -> float:
        """Counts the last component in `path`. Gradients pass through a frozen one to reach an earlier one."""
        trained, backward = path[-1] in self._trained, not self._reached.isdisjoint(path)
        return 2 * (linear * (1 + backward + trained) + attention * (3 if backward else 1))


def _attention_width(skeleton: Any, family: Family, component: str) -> int:
    """Sums the attention's width over a tower's layers. It is that of the output projection, which comes last."""
    blocks = (
        module
        for name, module in skeleton.named_modules()
        if family.component_of(name) == component and type(module).__name__.endswith("Attention")
    )
    linears = ([child for child in block.children() if isinstance(child, nn.Linear)] for block in blocks)
    return sum(held[-1].out_features for held in linears if held)
