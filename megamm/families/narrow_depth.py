"""Cuts a config to a few layers, with one of each kind, and renumbers the fields that speak of layers."""

import re
from typing import Any

Fields = dict[str, Any]

_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "layers", "depth", "encoder_layers", "num_blocks")
_OTHER_DEPTHS = ("conf_num_hidden_layers", "num_global_layers", "num_layers_per_stack", "resampler_depth", "depths")
_PERIOD = re.compile(r"_layer_(period|interval|step)$|^(decoder_sparse_step|n_layers_per_attn_res_block)$")
# Lists of the layers that are of some kind.
_MEMBERS = re.compile(
    r"^(cross_attention|moe|mlp_only|rope_scaling)_layers$|att(n)?_(block_|layer_)?(indexes|indices|idxs)$"
    r"|^(local|hybrid)_layer_ids$"
)
# Layers before such a number differ from the others, or those within such a count from the end do.
_FIRST = (
    "first_k_dense_replace",
    "num_dense_layers",
    "max_window_layers",
    "loop_layer_index_start",
    "loop_layer_index_end",
)
_LAST = ("num_kv_shared_layers", "num_timestamp_prediction_layers")
# Layers whose output is read or added to. How many there are decides other sizes, so all are kept.
_TAPS = ("deepstack_visual_indexes", "intermediate_layers_indices", "cat_hidden_layers")
_TOWER_TAPS = ("vision_feature_layer", "spatial_vision_layer", "feature_layer")
_MOST_KINDS = 6  # A list with more values than this holds a number for each layer, not its kind.


def keep_few_layers(part: Fields, at_least: int) -> None:
    """Changes the fields of one config, and not those of its sub-configs."""
    taps = max((len(part.get(name) or ()) for name in _TAPS), default=0)
    depth_name = next((name for name in _DEPTHS if isinstance(part.get(name), int)), None)
    depth = part[depth_name] if depth_name else len(part.get("layers_block_type") or ())
    if depth > at_least and "depths" not in part:
        kept = _choose_layers(part, depth, max(at_least, taps + 1))
        _renumber(part, depth, kept)
        part.update({name: len(kept) for name in _DEPTHS if part.get(name) == depth})
    for name in _OTHER_DEPTHS:
        if value := part.get(name):
            part[name] = [1] * len(value) if isinstance(value, list) else min(value, 2)
    _shorten_periods(part)
    _move_taps(part)


def count_fed_layers(wrapper: Fields) -> int:
    """How many of its decoder's layers a wrapper names as the places where image features are added."""
    return sum(len(wrapper.get(name) or ()) for name in ("deepstack_layer_map", "spatial_target_layers"))


def _per_layer_lists(part: Fields, depth: int) -> list[str]:
    lists = [name for name, value in part.items() if isinstance(value, list) and len(value) == depth]
    return [name for name in lists if not _MEMBERS.search(name) and not re.search("conv_|image|patch|_id", name)]


def _overrides(part: Fields) -> dict[int, Fields]:
    return {int(layer): fields for layer, fields in (part.get("per_layer_config") or {}).items()}


def _kind(part: Fields, depth: int, layer: int) -> str:
    """All that the config says about one layer."""
    traits: list[Any] = [_overrides(part).get(layer)]
    for name in _per_layer_lists(part, depth):
        if name == "kv_source_layers":
            traits.append(part[name][layer] == layer)
        elif len(set(map(repr, part[name]))) <= _MOST_KINDS:
            traits.append(part[name][layer])
    blocks = (part.get("layers_block_type") or [])[: layer + 1]
    traits.append(blocks[-1:] == ["hybrid"] and blocks.count("hybrid") > 1)  # It may share the first one's weights.
    traits += [layer in value for name, value in part.items() if _MEMBERS.search(name) and value]
    traits += [layer < part[name] for name in _FIRST if part.get(name)]
    traits += [layer >= depth - part[name] for name in _LAST if part.get(name)]
    return repr(traits)


def _choose_layers(part: Fields, depth: int, at_least: int) -> list[int]:
    """The first layer of each kind, the last layer, and enough others for an even number, which two stages divide."""
    kinds = [_kind(part, depth, layer) for layer in range(depth)]
    kept = {kinds.index(kind) for kind in kinds} | {depth - 1}
    for layer in range(depth):
        if len(kept) < at_least or len(kept) % 2:
            kept.add(layer)
    return sorted(kept)


def _renumber(part: Fields, depth: int, kept: list[int]) -> None:
    for name in _per_layer_lists(part, depth):
        if name == "kv_source_layers":
            sources = [new for new, old in enumerate(kept) if part[name][old] == old]
            part[name] = [max(source for source in sources if source <= new) for new in range(len(kept))]
        else:
            part[name] = [part[name][old] for old in kept]
    for name, value in part.items():
        if value and _MEMBERS.search(name):
            part[name] = [new for new, old in enumerate(kept) if old in value]
        elif value and name in _FIRST:
            part[name] = sum(old < value for old in kept)
        elif value and name in _LAST:
            part[name] = sum(old >= depth - value for old in kept)
    if overrides := _overrides(part):
        part["per_layer_config"] = {new: dict(overrides[old]) for new, old in enumerate(kept) if old in overrides}
    if part.get("stage_names"):  # A tower that can serve as a backbone lists its layers once more.
        for name in ("stage_names", "out_features", "out_indices", "_out_features", "_out_indices"):
            part.pop(name, None)


def _shorten_periods(part: Fields) -> None:
    """Where every nth layer differs, every second does."""
    for name, value in part.items():
        if isinstance(value, int) and _PERIOD.search(name):
            part[name] = min(value, 2)
        elif isinstance(value, int) and name.endswith("_layer_offset"):
            part[name] = value % 2


def _move_taps(part: Fields) -> None:
    for name in _TAPS:
        if taps := part.get(name):
            part[name] = [sorted(taps).index(tap) + (name == "cat_hidden_layers") for tap in taps]
    for name in _TOWER_TAPS:
        if (taps := part.get(name)) is not None:
            part[name] = [_tower_tap(tap) for tap in taps] if isinstance(taps, list) else _tower_tap(taps)
    if pairs := part.get("deepstack_layer_map"):
        part["deepstack_layer_map"] = [[_tower_tap(tap), order] for order, (tap, _) in enumerate(pairs)]
    if part.get("spatial_target_layers"):
        part["spatial_target_layers"] = list(range(len(pairs or ()), count_fed_layers(part)))
    if part.get("insert_layer_id"):
        part["insert_layer_id"] = 0


def _tower_tap(layer: int) -> int:
    """Keeps whether the last layer is read: if it is not, its parameters get no gradient."""
    return max(layer, -2) if layer < 0 else min(layer, 1)
