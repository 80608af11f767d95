"""Idefics3 and SmolVLM: an image becomes a grid of square tiles plus one overview tile."""

import dataclasses
import math
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size

from megamm.errors import UserError
from megamm.families.family import Family, MediaPlan, Modality

# For each tower's embeddings: the position ids of a tile, by its size, dtype and device.
_POSITIONS: WeakKeyDictionary[Any, dict[Any, torch.Tensor]] = WeakKeyDictionary()


def tile_grid(images: Any, width: int, height: int) -> tuple[int, int]:
    """Returns the rows and columns of tiles, or (0, 0) when there is only the overview."""
    if not images.do_image_splitting:
        return 0, 0
    if images.do_resize:
        shape_only = torch.empty(height, width, device="meta")
        height, width = get_resize_output_image_size(shape_only, images.size["longest_edge"])
    tile, aspect = images.max_image_size["longest_edge"], width / height
    along = math.ceil(max(width, height) / tile)
    across = math.ceil(int(along * tile / aspect if width >= height else along * tile * aspect) / tile)
    if along == 1:
        return 0, 0
    return (across, along) if width >= height else (along, across)


def plan_image(processor: Any, config: Any, header: Any) -> MediaPlan:
    rows, columns = tile_grid(processor.image_processor, header.width, header.height)
    tiles, per_tile = rows * columns + 1, processor.image_seq_len * config.scale_factor**2
    text = processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
    return MediaPlan(text, patches=tiles * per_tile, attended=tiles * per_tile**2)


def plan_video(processor: Any, config: Any, header: Any) -> MediaPlan:
    """Plans a video in which each frame is one tile, after its timestamp as text."""
    tiles, per_tile = len(header.frames_indices), processor.image_seq_len * config.scale_factor**2
    shape_only = torch.empty(1, tiles, device="meta")  # transformers 5.17 counts the frames there
    text = processor.replace_video_token({"video_metadata": [header], "pixel_values": shape_only}, 0)
    return MediaPlan(text, patches=tiles * per_tile, attended=tiles * per_tile**2, slices=tiles)


def encode_tiles(backbone: Any, pixel_values: torch.Tensor, return_dict: bool) -> BaseModelOutputWithPooling:
    """Runs `get_image_features` for tiles without padding. The stock one reads from the device whether there is any."""
    tower = backbone.vision_model
    hidden = _embed_tiles(tower.embeddings, pixel_values.flatten(0, 1).to(backbone.dtype))
    hidden = tower.post_layernorm(tower.encoder(inputs_embeds=hidden).last_hidden_state)
    return BaseModelOutputWithPooling(pooler_output=backbone.connector(hidden))


def _embed_tiles(embeddings: Any, tiles: torch.Tensor) -> torch.Tensor:
    """Embeds tiles. The stock code finds the positions only once, as in transformers 5.17 that waits for the device."""
    known, kind = _POSITIONS.setdefault(embeddings, {}), (tiles.shape[2:], tiles.dtype, tiles.device)
    if kind in known:
        return embeddings.patch_embedding(tiles).flatten(2).transpose(1, 2) + embeddings.position_embedding(known[kind])

    def keep(module: Any, inputs: tuple[torch.Tensor]) -> None:
        known[kind] = inputs[0][:1].clone()

    rows, columns = (edge // embeddings.patch_size for edge in tiles.shape[2:])
    with embeddings.position_embedding.register_forward_pre_hook(keep):
        return embeddings(tiles, tiles.new_ones(len(tiles), rows, columns, dtype=torch.bool))


def limit_pixels(images: Any, pixels: int) -> dict[str, Any]:
    tile = images.max_image_size["longest_edge"]
    if pixels < tile**2:
        raise UserError(f"this model's smallest image is one tile of {tile} x {tile} = {tile**2} pixels.")
    edge = min(math.isqrt(pixels) // tile * tile, images.size["longest_edge"])
    return {"do_resize": True, "size": {"longest_edge": edge}}


FAMILY = Family(
    model_types=("idefics3",),
    decoder="model.text_model",
    components={"vision": ("model.vision_model",), "projector": ("model.connector",)},
    # pixel_values is [1, tiles, 3, h, w]. Joining along the tiles needs no padding tile.
    modalities={"image": Modality(plan_image, concat_dim=1, features=encode_tiles)},
    limit_pixels=limit_pixels,
)
WITH_VIDEO = dataclasses.replace(
    FAMILY,
    model_types=("smolvlm",),
    modalities={
        **FAMILY.modalities,
        "video": Modality(plan_video, concat_dim=1, token="video_token", fills="image_token", features=encode_tiles),
    },
)
