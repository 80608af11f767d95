"""Qwen2.5-VL: images keep their own size, and positions have three axes (M-RoPE)."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from megamm.errors import UserError
from megamm.families.family import Family, MediaPlan, Modality
from megamm.families.shrink import HEAD_DIM


def plan_image(processor: Any, config: Any, header: Any) -> MediaPlan:
    images, vision = processor.image_processor, config.vision_config
    height, width = header.height, header.width
    if images.do_resize:
        limits = images.size["shortest_edge"], images.size["longest_edge"]
        height, width = smart_resize(height, width, images.patch_size * images.merge_size, *limits)
    rows, columns = height // images.patch_size, width // images.patch_size
    geometry = {"image_grid_thw": torch.tensor([[1, rows, columns]])}
    patches, full = rows * columns, len(vision.fullatt_block_indexes) / vision.depth
    keys = full * patches + (1 - full) * min(patches, (vision.window_size // vision.patch_size) ** 2)
    return MediaPlan(processor.replace_image_token(geometry, 0), patches, int(patches * keys), geometry)


def positions(backbone: Any, input_ids: torch.Tensor, media: Sequence[MediaPlan]) -> torch.Tensor:
    grids = torch.cat([plan.geometry["image_grid_thw"] for plan in media]) if media else None
    is_image = (input_ids == backbone.config.image_token_id).int()
    return backbone.get_rope_index(input_ids[None], is_image[None], image_grid_thw=grids)[0][:, 0]


def limit_pixels(images: Any, pixels: int) -> dict[str, Any]:
    token = (images.patch_size * images.merge_size) ** 2
    if pixels < token:
        raise UserError(f"this model's smallest image is one token of {token} pixels.")
    # Small images are scaled up to shortest_edge and then rounded up, which must stay within the limit.
    size = {"shortest_edge": max(1, min(images.size["shortest_edge"], pixels // 4)), "longest_edge": pixels}
    return {"do_resize": True, "size": size}


def shrink(config: Any) -> None:
    vision, text = config.vision_config, config.text_config
    vision.depth, vision.fullatt_block_indexes, vision.num_heads = 2, [1], 2
    vision.hidden_size, vision.intermediate_size = 2 * HEAD_DIM, 4 * HEAD_DIM
    vision.out_hidden_size = text.hidden_size
    text.rope_parameters["mrope_section"] = [HEAD_DIM // 2 - 2, 1, 1]


FAMILY = Family(
    model_types=("qwen2_5_vl",),
    decoder="model.language_model",
    components={"vision": ("model.visual",), "projector": ("model.visual.merger",)},
    modalities={"image": Modality(plan_image, inputs=("pixel_values", "image_grid_thw"))},
    limit_pixels=limit_pixels,
    shrink=shrink,
    positions=positions,
)
