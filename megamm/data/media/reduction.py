"""For --reduced-decoding: by how much an image or a video may be scaled down while it is decoded."""

import copy
import math
from collections.abc import Callable
from typing import Any

from megamm.data.media.images import ImageHeader
from megamm.families.family import MediaPlan

_FACTORS = (8, 4, 2)  # those of a JPEG decoder
_MARGIN = 1.5  # So much is left for the processor's own filter to scale down. It keeps the two results close.


def reduction_for(header: Any, plan: MediaPlan, patch_size: int, plan_of: Callable[[Any], MediaPlan]) -> int:
    """Returns the largest factor that leaves the margin, and changes nothing in the plan.

    It must divide both sides, or the decoder would add a part of a pixel, and shift the picture against its boxes.
    """
    width, height = _size_seen(header, plan, patch_size)
    for factor in _FACTORS:
        divides = header.width % factor == header.height % factor == 0
        is_enough = header.width / factor >= _MARGIN * width and header.height / factor >= _MARGIN * height
        if divides and is_enough and _facts(plan_of(_reduced(header, factor))) == _facts(plan):
            return factor
    return 1


def _size_seen(header: Any, plan: MediaPlan, patch_size: int) -> tuple[float, float]:
    """Returns the size at which the tower sees a frame. Of tiles and crops, that is a bound on the shorter side."""
    for name, grid in plan.geometry.items():
        if name.endswith("grid_thw"):
            return patch_size * int(grid[0, 2]), patch_size * int(grid[0, 1])
    side = patch_size * math.sqrt(plan.patches / (1 if isinstance(header, ImageHeader) else plan.slices))
    return side, side


def _reduced(header: Any, factor: int) -> Any:
    size = header.width // factor, header.height // factor
    if isinstance(header, ImageHeader):
        return ImageHeader(*size)
    smaller = copy.copy(header)
    smaller.width, smaller.height = size
    return smaller


def _facts(plan: MediaPlan) -> tuple[Any, ...]:
    return plan.text, plan.patches, {name: value.tolist() for name, value in plan.geometry.items()}
