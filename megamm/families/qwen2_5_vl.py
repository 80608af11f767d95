"""Qwen2.5-VL: Qwen2-VL with windows in the tower, and with a video's positions counted in seconds."""

import dataclasses
from typing import Any

import torch

from megamm.families import boxes, grid, qwen2_vl
from megamm.families.family import MediaPlan
from megamm.families.shrink import shrink_tower


def plan_video(processor: Any, config: Any, header: Any) -> MediaPlan:
    plan = grid.plan_video(processor, config, header)
    seconds = torch.tensor([processor.video_processor.temporal_patch_size / header.sampled_fps])
    return dataclasses.replace(plan, geometry={**plan.geometry, "second_per_grid_ts": seconds})


FAMILY = dataclasses.replace(
    qwen2_vl.FAMILY,
    model_types=("qwen2_5_vl",),
    modalities={"image": grid.images(), "video": grid.videos(plan_video)},
    boxes=boxes.QWEN_PIXELS,
    shrink=shrink_tower,
)
