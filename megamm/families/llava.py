"""LLaVA: every image is resized to the tower's one input size."""

import functools
from typing import Any

from PIL import Image

from megamm.errors import UserError
from megamm.families.family import Family, MediaPlan, Modality


@functools.cache
def processed_blank(images: Any) -> Any:
    wide, tall = (images(Image.new("RGB", size), return_tensors="pt") for size in ((64, 32), (32, 64)))
    if wide["pixel_values"].shape != tall["pixel_values"].shape:
        raise UserError("this model needs an image processor that gives every image the same size, as CLIP's does.")
    return wide


def plan_image(processor: Any, config: Any, header: Any) -> MediaPlan:
    text = processor.replace_image_token(processed_blank(processor.image_processor), 0)
    patches = text.count(processor.image_token)
    return MediaPlan(text, patches=patches, attended=patches**2)


def limit_pixels(images: Any, pixels: int) -> dict[str, Any]:
    height, width = processed_blank(images)["pixel_values"].shape[-2:]
    if pixels < height * width:
        raise UserError(f"this model takes every image at {width} x {height} = {height * width} pixels.")
    return {}


FAMILY = Family(
    model_types=("llava",),
    decoder="model.language_model",
    components={"vision": ("model.vision_tower",), "projector": ("model.multi_modal_projector",)},
    modalities={"image": Modality(plan_image)},
    limit_pixels=limit_pixels,
)
