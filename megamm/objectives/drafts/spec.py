"""Everything that defines a draft but its weights."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from megamm.errors import UserError
from megamm.families.skeleton import DecoderSizes

PATH = "draft"  # of the module, beside the stock model's own


class LayerMask(NamedTuple):
    """What a layer's slots see of the context before their anchor and of their own block. By default, all of both."""

    window: int | None = None  # A key is fewer places than this from the slot, either way.
    causal: bool = False  # No slot sees a later one.


@dataclass(frozen=True)
class DraftSpec:
    sizes: DecoderSizes
    target_layers: int
    taps: tuple[int, ...]  # the target's layers whose outputs it reads
    block_size: int
    mask_token_id: int
    rope_theta: float
    norm_eps: float
    max_positions: int
    embedding_scale: float = 1.0  # which the target's embedding module applies, and some clients must be told
    masks: tuple[LayerMask, ...] = ()  # as a loaded draft has them. Further layers take the last one.

    @property
    def layer_masks(self) -> list[LayerMask]:
        masks = self.masks or (LayerMask(),)
        return [masks[min(layer, len(masks) - 1)] for layer in range(self.sizes.layers)]

    @property
    def is_masked(self) -> bool:
        return any(mask != LayerMask() for mask in self.layer_masks)


def usable_taps(target: DecoderSizes) -> range:
    """Returns the layers on which clients agree. Deepstack adds to the first, and the final norm changes the last."""
    return range(target.deepstack, target.layers - 1)


def default_taps(target: DecoderSizes, count: int) -> tuple[int, ...]:
    """Spaces the taps evenly, as in the paper. A target that is too shallow for that gives all that it has."""
    usable = usable_taps(target)
    first, last = max(1, usable.start), target.layers - 3
    if count == 1 and target.layers // 2 in usable:
        return (target.layers // 2,)
    if count == 1 or last - first + 1 < count:
        return tuple(usable[-count:])
    return tuple(round(first + index * (last - first) / (count - 1)) for index in range(count))


def rope_theta_of(config: Any) -> float:
    """Returns RoPE's base. Where each kind of layer has its own, it is that of the layers that see everything."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    rope, width = rope.get("full_attention", rope), DecoderSizes.of(config).head_dim
    return float(rope.get("rope_theta", 1e6) * (rope.get("alpha") or 1) ** (width / (width - 2)))  # NTK scaling


def check_fits(spec: DraftSpec, target: DecoderSizes, tap_remedy: str, token_remedy: str) -> None:
    if not (usable := usable_taps(target)):
        raise UserError(f"a target of {target.layers} layer(s) has none for a draft to read. Use a deeper one.")
    if outside := [tap for tap in spec.taps if tap not in usable]:
        raise UserError(
            f"the draft reads layer {outside[0]}, and of this target it can read {usable[0]} to {usable[-1]}: not "
            f"the last, nor those that deepstack adds to. {tap_remedy}"
        )
    if not 0 <= spec.mask_token_id < target.vocabulary:
        raise UserError(
            f"the draft's mask token is {spec.mask_token_id}, but the target has only {target.vocabulary} ids. "
            f"{token_remedy}"
        )
