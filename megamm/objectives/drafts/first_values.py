"""Finds which of a draft's tensors start from a stored draft's, or from those of the target's last layers."""

import re

from megamm.checkpoint.weights.on_top import OnTop
from megamm.errors import UserError
from megamm.models.architecture import Architecture
from megamm.objectives.drafts.spec import PATH
from megamm.objectives.drafts.stored_draft import StoredDraft
from megamm.objectives.drafts.weights import DraftWeights

# Other names that targets have for a draft's norms. They win: Gemma's post_attention_layernorm does another job.
_ALIASES = {
    "q_norm": "query_layernorm",
    "k_norm": "key_layernorm",
    "post_attention_layernorm": "pre_feedforward_layernorm",
}


def origin_of(architecture: Architecture, stored: StoredDraft | None, flag: str, copies_target: bool) -> OnTop:
    draft = architecture.skeleton.get_submodule(PATH)
    shapes = {key: tuple(x.shape) for key, x in draft.state_dict().items()}
    if stored is None:
        return OnTop(DraftWeights, keys=_last_layers(architecture, len(draft.layers), shapes) if copies_target else {})
    keys = {key: entry.key for key, entry in stored.entries.items() if shapes.get(key) == entry.shape}
    if not keys:
        raise UserError(
            f"{flag}: none of the {len(stored.entries)} tensors in {stored.store.folder} has the name and shape of "
            "one of the draft's, such as fc.weight. Give an exported DFlash draft."
        )
    return OnTop(DraftWeights, stored.store, keys)


def describe_origin(origin: OnTop, architecture: Architecture) -> list[str]:
    """Returns lines for the summary, which name the tensors that a start from other weights did not fill or use."""
    if not origin.keys:
        return []
    keys = architecture.skeleton.get_submodule(PATH).state_dict().keys()
    stored = [entry.key for entry in origin.store.entries] if origin.store else _beside(origin, architecture)
    rest = {"fresh": keys - origin.keys.keys(), "unused": set(stored) - set(origin.keys.values())}
    return [
        f"{len(origin.keys)} of {len(keys)} tensors from {origin.store.folder if origin.store else 'the target'}",
        *(f"{label}: {', '.join(sorted(names))}" for label, names in rest.items() if names),
    ]


def _beside(origin: OnTop, architecture: Architecture) -> list[str]:
    """Returns all tensors of the target's layers that the draft starts from."""
    layers = tuple({found[0] for name in origin.keys.values() if (found := re.match(r".*\.layers\.\d+\.", name))})
    return [name for name, _ in architecture.skeleton.named_parameters() if name.startswith(layers)]


def _last_layers(target: Architecture, count: int, shapes: dict[str, tuple[int, ...]]) -> dict[str, str]:
    decoder, plan, first = target.family.decoder, target.plan, target.sizes.layers - count
    if first < 0:
        raise UserError(f"--draft-init target: the target has only {target.sizes.layers} layers. Lower --draft-layers.")
    for number in range(first, target.sizes.layers):
        layer = target.skeleton.get_submodule(f"{decoder}.layers.{number}")
        if plan.experts_of(layer) is not None or plan.linear_attention_of(layer) is not None:
            raise UserError(
                f"--draft-init target: layer {number} of the target has experts or linear attention, and a draft's "
                "layers have neither. Use --draft-init random."
            )
    held, found = {name: tuple(x.shape) for name, x in target.skeleton.named_parameters()}, {}
    for key, shape in shapes.items():
        parts = key.split(".")
        if parts[0] == "layers":
            parts[1] = str(first + int(parts[1]))
        for spelling in (parts, [_ALIASES.get(part, part) for part in parts]):
            if held.get(name := ".".join([decoder, *spelling])) == shape:
                found[key] = name
    return found
