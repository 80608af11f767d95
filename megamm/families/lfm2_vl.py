"""LFM2-VL's class: SigLIP 2's tower on images that keep their size, or on tiles. Its own decoder is not restated."""

from collections.abc import Mapping
from typing import Any

from megamm.errors import UserError
from megamm.families.family import Family, MediaPlan, Modality
from megamm.families.shrink import HEAD_DIM, shrink_tower


def plan_image(processor: Any, config: Any, header: Any) -> MediaPlan:
    images, size = processor.image_processor, (header.height, header.width)
    merge, patch, most = images.downsample_factor, images.encoder_patch_size, images.max_image_tokens
    width, height = images.smart_resize(*size, merge, images.min_image_tokens, most, patch)
    rows = columns = 1
    splits = images.do_image_splitting and not images.min_tiles == images.max_tiles == 1
    if splits and images._is_image_too_large(*size, most, patch, merge, images.max_pixels_tolerance):
        columns, rows, *_ = images._get_grid_layout(*size, images.min_tiles, images.max_tiles, images.tile_size)
    parts = [(images.tile_size // patch) ** 2] * (rows * columns) if rows * columns > 1 else []
    if not parts or images.use_thumbnail:
        parts.append(height * width // patch**2)
    if max(parts) > images.max_num_patches:  # The processor would write a mask that is shorter than the patches.
        raise ValueError(f"it is so narrow that it keeps more than {most} tokens")
    layout = {"image_rows": [rows], "image_cols": [columns], "image_sizes": [[height, width]]}
    framed = getattr(processor, "use_image_special_tokens", True)
    text = processor.replace_image_token(layout, 0, use_image_special_tokens=framed)
    return MediaPlan(text, patches=sum(parts), attended=sum(patches**2 for patches in parts))


def process_unpadded(processor: Any, arguments: dict[str, Any]) -> Mapping[str, Any]:
    """Takes off the padding to the largest size that an image may have. The tower would compute it, and mask it."""
    output = processor(**arguments)
    patches = int(output["spatial_shapes"].prod(1).max())
    return {**output, **{name: output[name][:, :patches].clone() for name in ("pixel_values", "pixel_attention_mask")}}


def limit_pixels(images: Any, pixels: int) -> dict[str, Any]:
    token = (images.encoder_patch_size * images.downsample_factor) ** 2
    if pixels < token:
        raise UserError(f"this model's smallest image is one token of {token} pixels.")
    # Small images are scaled up to the least and then rounded up, which must stay within the limit.
    least = max(1, min(images.min_image_tokens, pixels // token // 4))
    return {"do_image_splitting": False, "min_image_tokens": least, "max_image_tokens": pixels // token}


def shrink(config: Any) -> None:
    shrink_tower(config)
    config.projector_hidden_size = 3 * HEAD_DIM


_INPUTS = ("pixel_values", "spatial_shapes", "pixel_attention_mask")
FAMILY = Family(
    model_types=("lfm2_vl",),
    decoder="model.language_model",
    components={"vision": ("model.vision_tower",), "projector": ("model.multi_modal_projector",)},
    modalities={"image": Modality(plan_image, _INPUTS, process=process_unpadded)},
    limit_pixels=limit_pixels,
    shrink=shrink,
    bare_template=True,
)
