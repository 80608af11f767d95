"""Cuts a config down to laptop size, keeping what decides how it shards."""

from typing import Any

from megamm.families.skeleton import DecoderSizes

HEAD_DIM = 8


def shrink_decoder(config: Any, layers: int, tensor_parallel: int) -> None:
    """Keeps the head counts, and the remainder that each split size leaves over the tensor-parallel ranks."""
    sizes, text = DecoderSizes.of(config), config.get_text_config()
    text.hidden_size = sizes.heads * HEAD_DIM
    text.intermediate_size = 16 * tensor_parallel + sizes.intermediate % tensor_parallel
    if hasattr(text, "head_dim"):
        text.head_dim = HEAD_DIM
    text.num_hidden_layers = layers
    if kinds := getattr(text, "layer_types", None):
        text.layer_types = [kinds[index * (len(kinds) - 1) // max(layers - 1, 1)] for index in range(layers)]
    if getattr(text, "sliding_window", None):
        text.sliding_window = 16  # shorter than a sample, or it would go untested


def shrink_vit(config: Any) -> None:
    vision = config.vision_config
    vision.hidden_size, vision.intermediate_size = 2 * HEAD_DIM, 4 * HEAD_DIM
    vision.num_attention_heads, vision.num_hidden_layers = 2, 2
    if hasattr(vision, "stage_names"):  # A tower that can serve as a backbone lists its layers once more.
        vision.stage_names = vision.stage_names[:3]
        vision._out_features, vision._out_indices = vision.stage_names[-1:], [2]
