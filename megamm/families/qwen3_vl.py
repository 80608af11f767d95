"""Qwen3-VL, dense and MoE: timestamps in a video's text, and tower features added in the first layers (deepstack)."""

import dataclasses
from typing import Any

from megamm.families import boxes, grid
from megamm.families.family import Family, MediaPlan


def plan_video(processor: Any, config: Any, header: Any) -> MediaPlan:
    videos, frames = processor.video_processor, len(header.frames_indices)
    most = videos.size["longest_edge"]
    if videos.cap_pixels_per_frame:
        cap = videos.max_video_tokens * (videos.patch_size * videos.merge_size) ** 2
        most = frames * max(min(cap, most // frames), int(videos.size["shortest_edge"] * 1.05))
    plan = grid.stamped_video_plan(processor, config, header, grid.volume_grid(videos, header, frames, most))
    # Each slice has a frame of its own. Whether the template's stays around them depends on the release.
    (text,), _ = processor.get_text_with_replacements([VIDEO.placeholder(processor)], videos_replacements=[plan.text])
    return dataclasses.replace(plan, text=text)


def limit_pixels(resizer: Any, pixels: int) -> dict[str, Any]:
    settings = grid.limit_pixels(resizer, pixels)
    if hasattr(resizer, "sample_frames"):  # A video's size is a budget for all frames. One frame has its own cap.
        settings["size"]["longest_edge"] = resizer.size["longest_edge"]
        tokens = pixels // (resizer.patch_size * resizer.merge_size) ** 2
        settings |= {"cap_pixels_per_frame": True, "max_video_tokens": tokens}
    return settings


VIDEO = grid.videos(plan_video, frame=("vision_start_token", "vision_end_token"))
FAMILY = Family(
    model_types=("qwen3_vl", "qwen3_vl_moe", "cosmos3_omni"),
    decoder="model.language_model",
    components={
        "vision": ("model.visual",),
        "projector": ("model.visual.merger", "model.visual.deepstack_merger_list"),
    },
    modalities={"image": grid.images(), "video": VIDEO},
    limit_pixels=limit_pixels,
    boxes=boxes.QWEN,
    positions=grid.positions,
)
