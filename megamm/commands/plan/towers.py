"""What the towers hold for each media token, which is read from their modules, and what a rank's share comes to."""

import inspect
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from megamm.models.architecture import Architecture


class TowerBytes(NamedTuple):
    inputs: float = 0
    kept: float = 0  # for the backward pass
    working: float = 0
    features: float = 0
    can_recompute: bool = False  # The tower itself trains.
    offloaded: float = 0


def patches_per_token(config: Any) -> float:
    """Returns how many patches make one token, by the names that Hugging Face's configs have for that."""
    vision = getattr(getattr(config, "thinker_config", config), "vision_config", None)
    if vision and (tokens := getattr(config, "mm_tokens_per_image", None)):
        return (vision.image_size // vision.patch_size) ** 2 / tokens
    merged = getattr(vision, "spatial_merge_size", None) or getattr(config, "spatial_merge_size", None)
    merged = merged or getattr(vision, "pooling_kernel_size", None) or getattr(config, "downsample_factor", None)
    return (merged or getattr(config, "scale_factor", None) or 1 / getattr(config, "downsample_ratio", 1)) ** 2


def audio_rows_per_token(config: Any) -> int:
    return getattr(config, "audio_merge_size", 2)


def tower_bytes(
    model: Architecture, frozen: Collection[str], recomputed: bool, width: int, offloads: bool = False
) -> TowerBytes:
    """Returns the bytes for a token of the kind of media that takes the most. `width` is the bytes of a value."""
    component_of, skeleton = model.family.component_of, model.skeleton
    training = set(map(component_of, model.trained(frozen)))
    modules: dict[str, list[nn.Module]] = {"vision": [], "audio": [], "projector": [], "language": []}
    for name, module in skeleton.named_modules():
        modules[component_of(name)].append(module)
    projecting = width * sum(x.in_features + x.out_features for x in modules["projector"] if isinstance(x, nn.Linear))
    found, features = [TowerBytes()], (1 + model.sizes.deepstack) * model.sizes.hidden * width
    for tower, rows in (("vision", patches_per_token(model.config)), ("audio", audio_rows_per_token(model.config))):
        blocks = (x for x in modules[tower] if isinstance(x, GradientCheckpointingLayer))
        with_mlps = (x for x in blocks if sum(isinstance(part, nn.Linear) for part in x.modules()) > 2)
        if not (layers := [_Layer.of(x, width) for x in with_mlps]):
            continue
        stems = [x.weight[0].numel() for x in modules[tower] if isinstance(x, nn.Conv1d | nn.Conv2d | nn.Conv3d)]
        kept, working, offloaded = 0, layers[0].forward, 0
        if tower in training:
            kept = sum(layer.input if recomputed else layer.kept for layer in layers)
            working = layers[0].backward + (layers[0].kept if recomputed else 0)
        if offloads:  # One layer's are on their way while another runs.
            kept, working, offloaded = 0, working + 2 * kept // len(layers), kept
        in_projector = projecting if tower in training or "projector" in training else 0
        inputs = rows * width * sum(stems[:1])
        held = rows * kept + in_projector, rows * working
        found.append(TowerBytes(inputs, *held, features, tower in training, rows * offloaded))
    return max(found, key=lambda one: one.inputs + one.kept + one.working)


class Share(NamedTuple):
    """A rank's media tokens in a step, with the towers on all stages."""

    encoded: float
    received: float  # by a first stage
    in_call: float  # the most


def share_bytes(one: TowerBytes, share: Share, allowed: int, on_cpu: bool) -> tuple[float, float]:
    """Returns what the rank keeps while the pipeline runs, and the most that it holds on top before and after that."""
    features, activations = one.features * (share.encoded + share.received), one.kept * share.encoded
    kept = min(allowed, features + activations)
    working = (one.working + (0 if on_cpu else 2 * one.inputs)) * share.in_call  # A GPU is sent one call ahead.
    if one.can_recompute and features + activations > allowed:  # once the kept activations are freed
        working += max(0, min(allowed, features) + one.kept * share.in_call - kept)
    if on_cpu:  # What waits on the host is here too.
        kept = features + (min(allowed, activations) if one.can_recompute else activations) + one.inputs * share.encoded
    return kept, working


class _Layer(NamedTuple):
    """The bytes that a tower's layer holds for each patch."""

    input: int
    kept: int
    forward: int  # at most, where nothing is kept
    backward: int  # at most, on top of what is

    @classmethod
    def of(cls, layer: nn.Module, width: int) -> "_Layer":
        *earlier, last = (x for x in layer.modules() if isinstance(x, nn.Linear))
        hidden, inner = last.out_features, last.in_features
        widening = 2 if earlier[-2].out_features == inner != hidden else 1  # A gated MLP has two such projections.
        # Each norm's input and output; Q, K, V and their result. A tower of packed items rotates two and joins one.
        narrow = 11 if "cu_seqlens" in inspect.signature(layer.forward).parameters else 8
        in_fp32 = sum("RMSNorm" in type(x).__name__ for x in layer.modules())
        kept = (narrow * hidden + 2 * widening * inner) * width + in_fp32 * hidden * 4
        return cls(hidden * width, kept, (4 * hidden + (1 + widening) * inner) * width, (hidden + inner) * width)
