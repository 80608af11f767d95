"""Qwen2.5-VL: images and videos keep their own size, and positions have three axes (M-RoPE)."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from megamm.errors import UserError
from megamm.families.family import Family, MediaPlan, Modality
from megamm.families.shrink import HEAD_DIM


def plan_image(processor: Any, config: Any, header: Any) -> MediaPlan:
    images = processor.image_processor
    geometry = {"image_grid_thw": _grid(images, header, 1, images.size["longest_edge"])}
    return _plan(processor.replace_image_token(geometry, 0), config, geometry)


def plan_video(processor: Any, config: Any, header: Any) -> MediaPlan:
    videos, frames = processor.video_processor, len(header.frames_indices)
    most, depth = videos.size["longest_edge"], videos.temporal_patch_size
    if videos.cap_pixels_per_frame:  # Frames then share a budget for the whole video.
        budget = int(videos.max_video_tokens * (videos.patch_size * videos.merge_size) ** 2 * 0.9)
        most = max(min(most, budget * depth // frames), int(videos.size["shortest_edge"] * 1.05))
    geometry = {
        "video_grid_thw": _grid(videos, header, -(-frames // depth), most),
        "second_per_grid_ts": torch.tensor([depth / header.sampled_fps]),
    }
    return _plan(processor.replace_video_token(geometry, 0), config, geometry)


def _grid(resizer: Any, header: Any, slices: int, most_pixels: int) -> torch.Tensor:
    height, width, patch = header.height, header.width, resizer.patch_size
    if resizer.do_resize:
        height, width = smart_resize(
            height, width, patch * resizer.merge_size, resizer.size["shortest_edge"], most_pixels
        )
    return torch.tensor([[slices, height // patch, width // patch]])


def _plan(text: str, config: Any, geometry: dict[str, torch.Tensor]) -> MediaPlan:
    """The tower attends within one slice of time, and in most layers within a window of it."""
    vision, (slices, rows, columns) = config.vision_config, next(iter(geometry.values()))[0].tolist()
    patches, full = rows * columns, len(vision.fullatt_block_indexes) / vision.depth
    keys = full * patches + (1 - full) * min(patches, (vision.window_size // vision.patch_size) ** 2)
    return MediaPlan(text, slices * patches, int(slices * patches * keys), geometry)


def positions(backbone: Any, input_ids: torch.Tensor, media: Sequence[MediaPlan]) -> torch.Tensor:
    names = {name for plan in media for name in plan.geometry}
    geometry = {name: torch.cat([plan.geometry[name] for plan in media if name in plan.geometry]) for name in names}
    kinds = (input_ids == backbone.config.image_token_id) + 2 * (input_ids == backbone.config.video_token_id)
    return backbone.get_rope_index(input_ids[None], kinds[None].int(), **geometry)[0][:, 0]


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
    modalities={
        "image": Modality(plan_image, inputs=("pixel_values", "image_grid_thw")),
        "video": Modality(
            plan_video, ("pixel_values_videos", "video_grid_thw"), token="video_token", features="get_video_features"
        ),
    },
    limit_pixels=limit_pixels,
    shrink=shrink,
    positions=positions,
)
