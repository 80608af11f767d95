"""Small pictures of images and videos, as the pages of `megamm inspect` and `megamm predict` embed them."""

import base64
import io
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw

from megamm.data.encoding.grounding.regions import ImageRegion

_FRAMES = 4


def some_frames(frames: torch.Tensor) -> dict[int, Image.Image]:
    """Returns a few of a decoded video's frames [n, 3, H, W], by their numbers."""
    chosen = np.unique(np.linspace(0, len(frames) - 1, _FRAMES, dtype=int)).tolist()
    return {index: Image.fromarray(frames[index].permute(1, 2, 0).numpy()) for index in chosen}


def thumbnail(image: Image.Image, regions: Sequence[ImageRegion] = (), side: int = 224) -> str:
    """Shrinks the image, draws the regions on it, and returns it as a base64 JPEG."""
    image.thumbnail((side, side))
    draw = ImageDraw.Draw(image)
    for region in regions:
        points = [(x * (image.width - 1), y * (image.height - 1)) for x, y in region.points]
        (left, top), (right, bottom) = points[0], points[-1]
        if len(points) == 1:
            draw.ellipse((left - 4, top - 4, left + 4, top + 4), fill="red", outline="white")
        else:  # White around red shows on any picture.
            draw.rectangle((left - 2, top - 2, right + 2, bottom + 2), outline="white")
            draw.rectangle((left - 1, top - 1, right + 1, bottom + 1), outline="red", width=2)
    image.save(file := io.BytesIO(), "JPEG", quality=80, subsampling=0)
    return base64.b64encode(file.getvalue()).decode()
