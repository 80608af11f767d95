"""HunYuanVL (HunyuanOCR): a grid of patches with a token after each row, and positions on four axes."""

import dataclasses
from typing import Any

from megamm.families import boxes, grid
from megamm.families.family import Family, MediaPlan

# 112 and 113 are its <ref> and </ref>, and 110 and 111 its <quad> and </quad>.
_TOKEN = "<\uff5chy_place\u2581holder\u2581no\u2581{}\uff5c>"


def plan_image(processor: Any, config: Any, header: Any) -> MediaPlan:
    plan = grid.plan_image(processor, config, header)
    return dataclasses.replace(plan, text=processor.image_start_token + plan.text + processor.image_end_token)


FAMILY = Family(
    model_types=("hunyuan_vl",),
    decoder="model.language_model",
    components={"vision": ("model.vision_tower",), "projector": ("model.vision_tower.patch_merger",)},
    # The processor takes no placeholder without its frame.
    modalities={"image": grid.images(plan_image, frame=("image_start_token", "image_end_token"))},
    limit_pixels=grid.limit_pixels,
    boxes=boxes.corners(_TOKEN.format(112) + "{}" + _TOKEN.format(113), _TOKEN.format(110) + "{}" + _TOKEN.format(111)),
    positions=grid.positions,
    batches_media=False,  # One axis numbers the images through a whole batch.
    empty_system=True,
)
