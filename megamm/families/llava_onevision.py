"""LLaVA-OneVision: a sample's only image is tiled, others are one square each, and a video's frames are pooled."""

import functools
import math
from typing import Any

import torch
from PIL import Image

from megamm.families.family import Family, MediaPlan, Modality
from megamm.families.video_cuts import WITH_CLOSING_ROW


def plan_image(processor: Any, config: Any, header: Any, images: int = 1) -> MediaPlan:
    side = config.vision_config.image_size
    shape_only = torch.empty(1, 1, side, side, device="meta")
    made = {"image_sizes": [(header.height, header.width)], "pixel_values": shape_only, "batch_num_images": [images]}
    text = processor.replace_image_token(made, 0)
    tiles = round(text.count(processor.image_token) / processor.num_image_tokens)  # less what is only padding
    return _plan(text, processor, tiles, tiled=torch.tensor([images == 1]))


def plan_video(processor: Any, config: Any, header: Any) -> MediaPlan:
    frames = len(header.frames_indices)
    text = processor.replace_video_token({"pixel_values_videos": torch.empty(1, frames, device="meta")}, 0)
    return _plan(text, processor, frames, slices=frames, frames=torch.tensor([[frames], [1]]))


def _plan(text: str, processor: Any, tiles: int, slices: int = 1, **geometry: torch.Tensor) -> MediaPlan:
    per_tile = processor.num_image_tokens
    return MediaPlan(text, tiles * per_tile, tiles * per_tile**2, geometry, slices=slices)


def process_untiled(processor: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Processes one image without tiling it. The processor does that only beside another, so it gets a blank one."""
    pair = [[*arguments["images"], Image.new("RGB", (8, 8))]]
    output = processor(**{**arguments, "text": 2 * arguments["text"], "images": pair})
    return {"input_ids": output["input_ids"].chunk(2, 1)[0], **{name: output[name][:1] for name in IMAGE_INPUTS[:2]}}


def image_features(backbone: Any, pixel_values: Any, image_sizes: Any, tiled: torch.Tensor, **options: Any) -> Any:
    """Encodes images. The model is told of samples, so each tiled image is one, and all the others are the last."""
    order = tiled.argsort(descending=True, stable=True)
    counts = [1] * int(tiled.sum()) + [len(tiled) + 1]
    output = backbone.get_image_features(pixel_values[order], image_sizes[order], batch_num_images=counts, **options)
    output.pooler_output = [output.pooler_output[index] for index in order.argsort().tolist()]
    return output


def video_features(backbone: Any, pixel_values_videos: torch.Tensor, frames: torch.Tensor, **options: Any) -> Any:
    """Encodes videos of different lengths as one. `frames` is [2, videos]: each one's frames, and its closing rows."""
    vision, output = backbone.config.vision_config, backbone.get_video_features(pixel_values_videos, **options)
    rows = (frames[0] * math.ceil(vision.image_size // vision.patch_size / 2) ** 2).tolist()
    videos = output.pooler_output[0, : sum(rows)].split(rows)
    closings = (backbone.image_newline[None][:count] for count in frames[1].tolist())
    output.pooler_output = [torch.cat(parts) for parts in zip(videos, closings, strict=True)]
    return output


IMAGE_INPUTS, VIDEO_INPUTS = ("pixel_values", "image_sizes", "tiled"), ("pixel_values_videos", "frames")
_UNTILED = Modality(functools.partial(plan_image, images=2), IMAGE_INPUTS, process=process_untiled)
_IMAGE = Modality(plan_image, IMAGE_INPUTS, features=image_features, among_others=_UNTILED)
_VIDEO = Modality(plan_video, VIDEO_INPUTS, 1, "video_token", features=video_features, cut=WITH_CLOSING_ROW)
FAMILY = Family(
    model_types=("llava_onevision",),
    decoder="model.language_model",
    components={"vision": ("model.vision_tower",), "projector": ("model.multi_modal_projector", "model.image_newline")},
    modalities={"image": _IMAGE, "video": _VIDEO},
)
