"""Images and videos that keep their own size, as a grid of patches, and their positions on several axes (M-RoPE)."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize as resize_volume

from megamm.errors import UserError
from megamm.families.family import MediaPlan, Modality
from megamm.families.video_cuts import ON_A_GRID


def frame_grid(resizer: Any, header: Any, slices: int, most_pixels: int) -> torch.Tensor:
    """Returns [[slices, rows, columns]], where the limits are on one frame."""
    height, width, patch = header.height, header.width, resizer.patch_size
    if resizer.do_resize:
        height, width = smart_resize(
            height, width, patch * resizer.merge_size, resizer.size["shortest_edge"], most_pixels
        )
    return torch.tensor([[slices, height // patch, width // patch]])


def volume_grid(resizer: Any, header: Any, frames: int, most_pixels: int, resize: Any = resize_volume) -> torch.Tensor:
    """Returns [[slices, rows, columns]], where the limits are on all frames together."""
    height, width, patch, depth = header.height, header.width, resizer.patch_size, resizer.temporal_patch_size
    if resizer.do_resize:
        factor, least = patch * resizer.merge_size, resizer.size["shortest_edge"]
        height, width = resize(frames, height, width, depth, factor, least, most_pixels)
    return torch.tensor([[-(-frames // depth), height // patch, width // patch]])


def grid_plan(text: str, config: Any, geometry: dict[str, torch.Tensor]) -> MediaPlan:
    """Plans an item on a grid. The tower attends within one slice of time, and in some layers within a window of it."""
    vision, (slices, rows, columns) = config.vision_config, next(iter(geometry.values()))[0].tolist()
    keys = patches = rows * columns
    if hasattr(vision, "fullatt_block_indexes"):
        full = len(vision.fullatt_block_indexes) / vision.depth
        keys = full * patches + (1 - full) * min(patches, (vision.window_size // vision.patch_size) ** 2)
    return MediaPlan(text, slices * patches, int(slices * patches * keys), geometry, slices=slices)


def plan_image(processor: Any, config: Any, header: Any) -> MediaPlan:
    images = processor.image_processor
    geometry = {"image_grid_thw": frame_grid(images, header, 1, images.size["longest_edge"])}
    return grid_plan(processor.replace_image_token(geometry, 0), config, geometry)


def video_grid(videos: Any, header: Any) -> torch.Tensor:
    frames = len(header.frames_indices)
    most, depth = videos.size["longest_edge"], videos.temporal_patch_size
    if videos.cap_pixels_per_frame:  # Frames then share a budget for the whole video.
        budget = int(videos.max_video_tokens * (videos.patch_size * videos.merge_size) ** 2 * 0.9)
        most = max(min(most, budget * depth // frames), int(videos.size["shortest_edge"] * 1.05))
    return frame_grid(videos, header, -(-frames // depth), most)


def plan_video(processor: Any, config: Any, header: Any) -> MediaPlan:
    geometry = {"video_grid_thw": video_grid(processor.video_processor, header)}
    return grid_plan(processor.replace_video_token(geometry, 0), config, geometry)


def stamped_video_plan(processor: Any, config: Any, header: Any, grid: torch.Tensor) -> MediaPlan:
    """Plans a video in which each slice of time stands on its own, beside its timestamp as text."""
    geometry = {"video_grid_thw": grid}
    metadata = copy.deepcopy(header)  # The processor pads its list of frames in place.
    return grid_plan(processor.replace_video_token({**geometry, "video_metadata": [metadata]}, 0), config, geometry)


def images(plan: Callable[[Any, Any, Any], MediaPlan] = plan_image, **settings: Any) -> Modality:
    return Modality(plan, ("pixel_values", "image_grid_thw"), **settings)


def videos(plan: Callable[[Any, Any, Any], MediaPlan] = plan_video, **settings: Any) -> Modality:
    inputs = ("pixel_values_videos", "video_grid_thw")
    return Modality(plan, inputs, token="video_token", features="get_video_features", cut=ON_A_GRID, **settings)


def rope_index(backbone: Any, input_ids: torch.Tensor, media: Sequence[MediaPlan], kinds: torch.Tensor) -> torch.Tensor:
    """Returns the model's own positions, [axes, n]. `kinds` [n] is 0 for text, 1 for an image and 2 for a video."""
    names = {name for plan in media for name in plan.geometry}
    geometry = {name: torch.cat([plan.geometry[name] for plan in media if name in plan.geometry]) for name in names}
    return backbone.get_rope_index(input_ids[None], kinds[None].int(), **geometry)[0][:, 0]


def positions(backbone: Any, input_ids: torch.Tensor, media: Sequence[MediaPlan]) -> torch.Tensor:
    image, video = backbone.config.image_token_id, getattr(backbone.config, "video_token_id", -1)
    return rope_index(backbone, input_ids, media, (input_ids == image) + 2 * (input_ids == video))


def limit_pixels(resizer: Any, pixels: int, frames: int = 1) -> dict[str, Any]:
    """Returns the settings that keep an image within `pixels`. The processor counts each pixel `frames` times."""
    token = (resizer.patch_size * resizer.merge_size) ** 2
    if pixels < token:
        raise UserError(f"this model's smallest image is one token of {token} pixels.")
    # Small images are scaled up to shortest_edge and then rounded up, which must stay within the limit.
    least = max(1, min(resizer.size["shortest_edge"], frames * pixels // 4))
    return {"do_resize": True, "size": {"shortest_edge": least, "longest_edge": frames * pixels}}
