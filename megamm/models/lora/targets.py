"""Which weights `--lora-targets` and `--lora-modules-to-save` name."""

import contextlib
import re
from collections.abc import Collection, Iterator, Sequence

from torch import nn

from megamm.errors import UserError
from megamm.families.family import COMPONENTS
from megamm.families.mixtures import is_experts
from megamm.models.architecture import Architecture

_FUSED = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}


def adaptable(architecture: Architecture) -> dict[str, str]:
    """Maps the name of each weight that can have an adapter to what a pattern is matched against."""
    weights = {}
    for path, module in architecture.skeleton.named_modules():
        if architecture.is_added(f"{path}.") or path == architecture.head:
            continue
        if type(module) is nn.Linear and architecture.takes_adapter(path):
            weights[f"{path}.weight"] = path
        elif is_experts(module) and architecture.takes_adapter(path):
            weights |= {name: name for name, x in module.named_parameters(path, recurse=False) if x.ndim == 3}
    return weights


def find_targets(architecture: Architecture, patterns: Sequence[str], left_out: Collection[str]) -> list[str]:
    """Returns the matching weights in the model's order. `left_out` are those that are frozen, or train in full."""
    weights, chosen = adaptable(architecture), set()
    for pattern in patterns:
        found = set(_matching_weights(architecture, weights, pattern))
        if not found:
            names = sorted({name.rpartition(".")[2] for name in weights.values()})
            raise UserError(
                f"--lora-targets {pattern} matches nothing. Use a component, or one of: {', '.join(names)}."
            )
        if not found.difference(left_out):
            raise UserError(
                f"--lora-targets {pattern} matches only what --freeze or --lora-modules-to-save takes. Change one of "
                "them: under LoRA the model's own weights are frozen anyway."
            )
        chosen |= found.difference(left_out)
    return [weight for weight in weights if weight in chosen]


def _matching_weights(architecture: Architecture, weights: dict[str, str], pattern: str) -> Iterator[str]:
    if pattern in (*COMPONENTS, "all-linear"):
        linear = (weight for weight, name in weights.items() if weight != name)
        yield from (weight for weight in linear if pattern in ("all-linear", architecture.family.component_of(weight)))
        return
    for path, module in architecture.skeleton.named_modules():
        has_matrix = getattr(getattr(module, "weight", None), "ndim", 0) > 1 and not architecture.is_added(f"{path}.")
        if has_matrix and _matches(path, pattern) and f"{path}.weight" not in weights:
            raise UserError(
                f"--lora-targets {pattern} matches {path}. Adapters go on linear layers and experts, and not on the "
                "output head. Narrow the pattern, or train that module in full with --lora-modules-to-save."
            )
    for weight, name in weights.items():
        names_expert = pattern == "experts" or name.endswith(f".{_FUSED.get(pattern)}")
        if _matches(name, pattern) or (weight == name and names_expert):
            yield weight


def find_whole(architecture: Architecture, patterns: Sequence[str]) -> frozenset[str]:
    tensors, chosen = architecture.skeleton.state_dict(keep_vars=True), set()
    for pattern in patterns:
        if pattern in COMPONENTS:
            found = {name for name in tensors if architecture.part_of(name) == pattern}
        else:
            paths = tuple(f"{path}." for path, _ in architecture.skeleton.named_modules() if _matches(path, pattern))
            found = {name for name in tensors if name.startswith(paths)}
        if not found:
            raise UserError(f"--lora-modules-to-save {pattern} matches nothing. Give a component, or a module's name.")
        chosen |= found
    return frozenset(chosen)


def _matches(name: str, pattern: str) -> bool:
    """Matches as PEFT does: the end of a name, or a regular expression for all of it."""
    with contextlib.suppress(re.error):
        if re.fullmatch(pattern, name):
            return True
    return name.endswith(f".{pattern}")
