"""Cuts an image into the patches that a grid's processor makes of it, bit for bit, with fewer passes over memory."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import SizeDict

_AT_ONCE = 256  # patches, whose floats fit in the cache of a core
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)  # Nothing writes to it.
Image.core.set_use_block_allocator(1)  # or a large image would lie in several blocks of memory


class StillPatches(NamedTuple):
    """An image's patches as bytes, which are far less to send than the tower's input, and how that is made of them."""

    pixels: torch.Tensor  # [patches, channels, 1, pixels]
    frames: int  # The tower takes an image as so many equal frames.
    shift: torch.Tensor  # [channels, 1, 1]
    divisor: torch.Tensor
    dtype: torch.dtype


def joined_patches(images: Sequence[StillPatches]) -> torch.Tensor:
    """Returns the tower's input for these images, [patches, channels x frames x pixels]."""
    first, counts = images[0], [len(image.pixels) for image in images]
    _, channels, _, pixels = first.pixels.shape
    joined = torch.empty(sum(counts), channels, first.frames, pixels, dtype=first.dtype)
    for image, place in zip(images, joined.split(counts), strict=True):
        for source, target in zip(image.pixels.split(_AT_ONCE), place.split(_AT_ONCE), strict=True):
            target.copy_(source.float().sub_(image.shift).div_(image.divisor).to(image.dtype))
    return joined.flatten(1)


def can_cut(resizer: Any) -> bool:
    if not (isinstance(resizer, TorchvisionBackend) and hasattr(resizer, "temporal_patch_size")):
        return False
    return all(getattr(resizer, step) for step in ("do_resize", "do_rescale", "do_normalize"))


def cut_patches(resizer: Any, image: Image.Image, grid: torch.Tensor, dtype: torch.dtype | None) -> StillPatches:
    """Resizes the RGB `image` to `grid`, [[1, rows, columns]], by the stock `resizer`'s method, and cuts it.

    The processor moves the channels first. Here they stay last while it is resized, which takes under half the time.
    A fourth, unused channel is how Pillow holds pixels and how torch resizes them.
    """
    (_, rows, columns), patch, merge = grid[0].tolist(), resizer.patch_size, resizer.merge_size
    # Pillow's own memory, which only Arrow's interface gives without a copy. Arrow's `to_numpy` would import pandas.
    memory = np.frombuffer(pa.array(image).values.buffers()[1], np.uint8)
    pixels = torch.from_numpy(memory).view(1, image.height, image.width, 4)
    size = SizeDict(height=rows * patch, width=columns * patch)
    resized = TorchvisionBackend.resize(resizer, pixels.permute(0, 3, 1, 2), size, resizer.resample)
    planes = np.ascontiguousarray(resized.numpy()[:, :3])
    # With a patch's line as one element, numpy moves it whole instead of byte by byte.
    lines = planes.view(f"V{patch}").reshape(3, rows // merge, merge, patch, columns // merge, merge)
    patches = np.ascontiguousarray(lines.transpose(1, 4, 2, 5, 0, 3)).view(np.uint8).reshape(rows * columns, 3, 1, -1)
    shift, divisor = (
        _in_levels(tuple(np.ravel(x).tolist()), resizer.rescale_factor) for x in (resizer.image_mean, resizer.image_std)
    )
    return StillPatches(torch.from_numpy(patches), resizer.temporal_patch_size, shift, divisor, dtype or torch.float32)


@functools.cache
def _in_levels(by_channel: tuple[float, ...], rescale_factor: float) -> torch.Tensor:
    return (torch.tensor(by_channel) * (1 / rescale_factor)).view(-1, 1, 1)
