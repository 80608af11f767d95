"""InternVL: an image becomes square tiles plus a thumbnail, and each frame of a video one tile."""

from typing import Any

import torch

from megamm.errors import UserError
from megamm.families.boxes import BoxFormat
from megamm.families.family import Family, MediaPlan, Modality


def plan_image(processor: Any, config: Any, header: Any) -> MediaPlan:
    always = {"crop_to_patches": True}  # The processor passes this, whatever its image processor holds.
    tiles = processor.image_processor.get_number_of_image_patches(header.height, header.width, always)
    return _plan(processor.replace_image_token({"num_patches": [tiles]}, 0), config, tiles)


def plan_video(processor: Any, config: Any, header: Any) -> MediaPlan:
    frames = len(header.frames_indices)
    shape_only = torch.empty(1, frames, device="meta")
    return _plan(processor.replace_video_token({"pixel_values_videos": shape_only}, 0), config, frames, slices=frames)


def _plan(text: str, config: Any, tiles: int, slices: int = 1) -> MediaPlan:
    per_tile = round(config.image_seq_length / config.downsample_ratio**2)
    return MediaPlan(text, patches=tiles * per_tile, attended=tiles * per_tile**2, slices=slices)


def limit_pixels(resizer: Any, pixels: int) -> dict[str, Any]:
    height, width = resizer.size["height"], resizer.size["width"]
    if pixels < height * width:
        raise UserError(f"this model's smallest image is one tile of {width} x {height} = {height * width} pixels.")
    if hasattr(resizer, "sample_frames"):
        return {}
    most = min(resizer.max_patches, pixels // (height * width))
    return {"max_patches": most, "min_patches": min(resizer.min_patches, most)}


FAMILY = Family(
    model_types=("internvl",),
    decoder="model.language_model",
    components={"vision": ("model.vision_tower",), "projector": ("model.multi_modal_projector",)},
    modalities={"image": Modality(plan_image), "video": Modality(plan_video, token="video_token", fills="image_token")},
    limit_pixels=limit_pixels,
    boxes=BoxFormat("<ref>{}</ref>", "<box>[[{}]]</box>"),
)
