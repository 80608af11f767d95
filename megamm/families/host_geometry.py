"""Lets towers read their items' sizes on the host. From the device, each read would wait for all that is queued."""

from typing import Any

import torch
from transformers import vision_utils

Tensors = dict[str, torch.Tensor]

_GRIDS = ("image_grid_thw", "video_grid_thw")
# By the start of the model type. Other towers mix their sizes with tensors on the device.
_ON_HOST = {
    "qwen": (*_GRIDS, "cu_window_seqlens"),
    "cosmos3_omni": _GRIDS,
    "hunyuan_vl": _GRIDS,
    "llava_onevision": ("image_sizes", "tiled", "frames"),
}


def names_on_host(backbone: Any, inferred: bool) -> tuple[str, ...]:
    """Returns the names of the tower's inputs that stay on the host."""
    known = (names for start, names in _ON_HOST.items() if backbone.config.model_type.startswith(start))
    return () if inferred else next(known, ())


def made_ahead(backbone: Any, inputs: Tensors) -> Tensors:
    """Returns what a Qwen tower would make from its grid, on the grid's device. It takes these as further inputs."""
    grid = next((inputs[name] for name in _GRIDS if name in inputs), None)
    tower = getattr(getattr(backbone, "model", None), "visual", None) or getattr(backbone, "visual", None)
    if grid is None or tower is None:
        return {}
    merge = tower.spatial_merge_size
    made = {"position_ids": vision_utils.get_vision_position_ids(grid, merge)}
    if hasattr(tower, "window_size"):
        windows = vision_utils.get_vision_window_index(grid, merge, tower.window_size, tower.patch_size)
        made["window_index"], made["cu_window_seqlens"] = windows
    if hasattr(tower, "num_grid_per_side"):
        made["interp_indices"], made["interp_weights"] = vision_utils.get_vision_interpolation_indices_and_weights(
            grid, tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, merge
        )
    return made
