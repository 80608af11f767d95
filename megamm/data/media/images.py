"""Reads an image's size from its header, and decodes it to upright RGB."""

import contextlib
import dataclasses
import struct
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from megamm.data import limits
from megamm.data.media.access import open_media
from megamm.data.sample import Media
from megamm.errors import BadSample

# Pillow would also open formats such as EPS, by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TOO_LARGE = f"has more than {limits.IMAGE_PIXELS:,} pixels. Scale it down or remove the row."
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our own limit refuses instead


class ImageHeader(NamedTuple):
    width: int
    height: int


def read_image_header(media: Media) -> ImageHeader:
    with _opened(media) as image:
        return ImageHeader(*(image.size[::-1] if _orientation(image) >= 5 else image.size))


def decode_image(media: Media) -> Image.Image:
    with _opened(media) as image:
        turn = _UPRIGHT.get(_orientation(image))
        rgb = _to_rgb(image)
        return rgb if turn is None else rgb.transpose(turn)


def portable(media: Media) -> Media:
    """The same, fit for another process. An image object may still need its file, so it is decoded."""
    if isinstance(media.source, tuple):
        return dataclasses.replace(media, source=tuple(map(portable, media.source)))
    if not isinstance(media.source, Image.Image):
        return media
    upright = decode_image(media)
    return dataclasses.replace(media, source=Image.frombytes("RGB", upright.size, upright.tobytes()))


@contextlib.contextmanager
def _opened(media: Media) -> Iterator[Image.Image]:
    try:
        if isinstance(media.source, Image.Image):
            yield media.source
            return
        with open_media(media) as file, Image.open(file, formats=_FORMATS) as image:
            check_pixels(media, image.width * image.height)
            yield image
    except Image.DecompressionBombError:
        raise BadSample(f"{media} {_TOO_LARGE}") from None
    except Image.UnidentifiedImageError:
        raise BadSample(f"{media} cannot be read (not an image). Replace the file or remove the row.") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error) as error:
        raise BadSample(f"{media} cannot be read ({error}). Replace the file or remove the row.") from None


def check_pixels(media: Media, pixels: int) -> None:
    if pixels > limits.IMAGE_PIXELS:
        raise BadSample(f"{media} {_TOO_LARGE}")


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    # The base method: PNG's own decodes the whole image to look for EXIF data behind the pixels.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return orientation if orientation in _UPRIGHT else 1


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits: a plain conversion would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if image.has_transparency_data:  # a plain conversion would show what lies under it, often black
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
