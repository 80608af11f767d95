"""Gemma 3: every image is resized to one size and pooled to a fixed run of tokens, which attend both ways."""

from typing import Any

from megamm.families import llava
from megamm.families.family import Family, MediaPlan, Modality


def plan_image(processor: Any, config: Any, header: Any) -> MediaPlan:
    patches = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
    return MediaPlan(processor.full_image_sequence, patches=patches, attended=patches**2)


FAMILY = Family(
    model_types=("gemma3",),
    decoder="model.language_model",
    components={"vision": ("model.vision_tower",), "projector": ("model.multi_modal_projector",)},
    modalities={"image": Modality(plan_image, fills="tokenizer.image_token")},
    limit_pixels=llava.limit_pixels,
    bidirectional_media=True,
)
