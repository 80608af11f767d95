"""Qwen2-VL: images and videos keep their own size, and positions have three axes (M-RoPE)."""

from typing import Any

from megamm.families import boxes, grid
from megamm.families.family import Family
from megamm.families.shrink import HEAD_DIM


def shrink(config: Any) -> None:
    vision = config.vision_config
    vision.depth, vision.num_heads, vision.embed_dim = 2, 2, 2 * HEAD_DIM
    vision.hidden_size = config.text_config.hidden_size  # In this tower, that is the width of the output.


FAMILY = Family(
    model_types=("qwen2_vl",),
    decoder="model.language_model",
    components={"vision": ("model.visual",), "projector": ("model.visual.merger",)},
    modalities={"image": grid.images(), "video": grid.videos()},
    limit_pixels=grid.limit_pixels,
    boxes=boxes.QWEN,
    shrink=shrink,
    positions=grid.positions,
)
