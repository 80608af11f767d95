"""Cuts a config down to laptop size, keeping what decides how it shards."""

from typing import Any

from megamm.families.skeleton import EXPERT_COUNTS, EXPERTS_PER_TOKEN, DecoderSizes

HEAD_DIM = 8
_INNER_WIDTHS = (
    "intermediate_size",
    "intermediate_size_mlp",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
)
# A window must be shorter than a sample, and a cap within reach of narrow weights, or they would go untested.
_LIMITS = {
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "floor_scale"), 16),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), 2.0),
}


def shrink_decoder(config: Any, layers: int, tensor_parallel: int, expert_parallel: int = 1) -> None:
    """Keeps the head counts, and the remainder that each split size leaves over the tensor-parallel ranks."""
    sizes, text = DecoderSizes.of(config), config.get_text_config()
    head_dim, depth = _shrink_rope(text), text.num_hidden_layers
    # The vocabulary stays, so the width decides the size. Only a config without a head size derives one from it.
    width = sizes.heads * (HEAD_DIM if hasattr(text, "head_dim") else head_dim)
    _change(text, hidden_size=width, head_dim=head_dim, num_hidden_layers=layers)
    _change(text, linear_key_head_dim=HEAD_DIM, linear_value_head_dim=HEAD_DIM, query_pre_attn_scalar=head_dim)
    if getattr(text, "qk_nope_head_dim", None):  # Latent attention keeps values narrower than its queries.
        _change(text, qk_rope_head_dim=HEAD_DIM, qk_nope_head_dim=HEAD_DIM, v_head_dim=HEAD_DIM)
        _change(text, qk_head_dim=2 * HEAD_DIM, kv_lora_rank=12, q_lora_rank=text.q_lora_rank and 20)
    for name in _INNER_WIDTHS:
        if size := getattr(text, name, None):
            setattr(text, name, 16 * tensor_parallel + size % tensor_parallel)
    by_layer = [name for name, value in vars(text).items() if name.endswith("_per_layer") and isinstance(value, list)]
    for name in ("layer_types", "mlp_layer_types", "no_rope_layers", *by_layer):
        # Every kind appears, even where the first and the last layer are of the same one.
        if kinds := list(dict.fromkeys(getattr(text, name, None) or ())):
            setattr(text, name, [kinds[index % len(kinds)] for index in range(layers)])
    for name, most in _LIMITS.items():
        if value := getattr(text, name, None):
            setattr(text, name, min(value, most))
    if count := sizes.experts:
        _shrink_experts(text, min(count, max(2, 4 // expert_parallel) * expert_parallel + count % expert_parallel))
        _choose_sparse_layers(text, layers, depth)


def _shrink_experts(text: Any, count: int) -> None:
    for name in (name for name in EXPERT_COUNTS if getattr(text, name, None)):
        setattr(text, name, count)
    for name in (name for name in EXPERTS_PER_TOKEN if getattr(text, name, None)):
        setattr(text, name, min(getattr(text, name), 2))
    if getattr(text, "n_group", None):  # A router scores a group by its two best experts.
        _change(text, n_group=min(text.n_group, 2 if count % 2 == 0 and count > 2 else 1), topk_group=1)


def _choose_sparse_layers(text: Any, layers: int, depth: int) -> None:
    """Makes the first layer dense if any was, and gives the others experts."""
    dense = int(layers > 1)
    _change(text, mlp_only_layers=[0] * dense if getattr(text, "mlp_only_layers", None) else [])
    for name in ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"):
        if getattr(text, name, None):
            setattr(text, name, dense)
    if sparse := getattr(text, "moe_layers", None):
        text.moe_layers = list(range(dense if len(sparse) < depth else 0, layers))


def _shrink_rope(text: Any) -> int:
    """Shrinks RoPE to four frequencies, at least one for each axis of M-RoPE. Returns the smallest head for that."""
    rope = getattr(text, "rope_parameters", None) or {}
    if axes := len(rope.get("mrope_section") or ()):
        rope["mrope_section"] = [HEAD_DIM // 2 - axes + 1] + [1] * (axes - 1)
    for name in {"short_factor", "long_factor"} & rope.keys():
        rope[name] = rope[name][: HEAD_DIM // 2]
    return round(HEAD_DIM / (rope.get("partial_rotary_factor") or 1))


def shrink_tower(config: Any) -> None:
    """Knows a tower's sizes by Hugging Face's usual names. Those of images and patches stay."""
    vision = getattr(config, "vision_config", None)
    if vision is None:
        return
    text = config.get_text_config()
    _change(vision, hidden_size=2 * HEAD_DIM, intermediate_size=4 * HEAD_DIM, mlp_dim=4 * HEAD_DIM, head_dim=HEAD_DIM)
    _change(vision, num_attention_heads=2, num_key_value_heads=2, num_heads=2, num_hidden_layers=2, depth=2)
    _change(vision, out_hidden_size=text.hidden_size, text_hidden_size=text.hidden_size)
    _change(vision, projector_input_dim=3 * HEAD_DIM, projector_output_dim=3 * HEAD_DIM, vision_output_dim=3 * HEAD_DIM)
    _change(config, projection_hidden_size=2 * HEAD_DIM)
    if ratio := getattr(vision, "pixel_shuffle_ratio", None):  # The MLP after the shuffle takes this width.
        vision.intermediate_size = round(2 * HEAD_DIM / ratio**2)
    _change(config, merged_hidden_size=text.hidden_size * getattr(vision, "spatial_merge_size", 1) ** 2)
    _change(vision, fullatt_block_indexes=[1], global_attn_indexes=[1])
    if taps := getattr(vision, "deepstack_visual_indexes", None):
        vision.deepstack_visual_indexes = [0, 1][: min(len(taps), text.num_hidden_layers)]
    if hasattr(vision, "stage_names"):  # A tower that can serve as a backbone lists its layers once more.
        vision.stage_names = vision.stage_names[:3]
        vision._out_features, vision._out_indices = vision.stage_names[-1:], [2]
    if (taps := getattr(config, "vision_feature_layer", None)) is not None:
        # Keeps whether the last layer is read: if not, its parameters never get a gradient.
        config.vision_feature_layer = (-1 if taps == -1 else -2) if isinstance(taps, int) else [-2] * len(taps)


def _change(config: Any, **sizes: Any) -> None:
    """Sets those that this config has."""
    for name, value in sizes.items():
        if hasattr(config, name):
            setattr(config, name, value)
