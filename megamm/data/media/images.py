"""Reads an image's size from its header, and decodes it to upright RGB."""

import contextlib
import struct
import warnings
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from megamm.data import limits
from megamm.data.media.access import open_media
from megamm.data.sample import Media
from megamm.errors import BadSample

# Pillow would also open formats such as EPS, by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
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


def read_orientation(media: Media) -> int:
    """Returns the EXIF orientation by which the stored pixels are turned. 1 leaves them as they are."""
    with _opened(media) as image:
        return _orientation(image)


def decode_image(media: Media, reduction: int = 1) -> Image.Image:
    """With a `reduction`, a JPEG file's sides are that many times shorter. Other images keep their size."""
    with _opened(media) as image:
        turn = _UPRIGHT.get(_orientation(image))
        if reduction > 1 and image is not media.source:
            image.draft(None, (image.width // reduction, image.height // reduction))
        image.load()
        is_ready = image.format == "JPEG" and image.mode == "RGB" and image is not media.source  # which spares a copy
        rgb = image if is_ready else _to_rgb(image)
        return rgb if turn is None else rgb.transpose(turn)


@contextlib.contextmanager
def _opened(media: Media) -> Iterator[Image.Image]:
    try:
        if isinstance(media.source, Image.Image):
            yield media.source
            return
        with open_media(media) as file, _identified(media, file) as image:
            check_pixels(media, image.width * image.height)
            yield image
    except Image.DecompressionBombError:
        raise BadSample(f"{media} {_TOO_LARGE}") from None
    except Image.UnidentifiedImageError:
        raise BadSample(f"{media} cannot be read (not an image). Replace the file or remove the row.") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError, struct.error) as error:
        raise BadSample(f"{media} cannot be read ({error}). Replace the file or remove the row.") from None


def _identified(media: Media, file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        file.seek(4)
        if file.read(4) != b"ftyp" or file.read(4) not in _HEIF_BRANDS:
            raise
    try:
        import pillow_heif
    except ImportError:
        raise BadSample(f"{media} is a HEIC image. Run `pip install pillow-heif`, or save it as JPEG.") from None
    pillow_heif.register_heif_opener()
    return Image.open(file, formats=("HEIF",))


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
    if image.mode.startswith(("I", "F")):  # a plain conversion would clip to white
        image = Image.fromarray(_to_bytes(np.asarray(image)))
    if image.has_transparency_data:  # a plain conversion would show what lies under it, often black
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_bytes(values: np.ndarray) -> np.ndarray:
    """Scales values to 0-255. A file does not say how many bits it uses, so the brightest pixel decides on white."""
    is_float = values.dtype.kind == "f"
    values = np.nan_to_num(values.astype(np.float32), nan=0, posinf=0, neginf=0)
    black, peak = min(float(values.min()), 0), float(values.max())
    if black < 0:
        white = peak if peak > black else 0
    elif is_float and peak <= 1:
        white = 1
    elif is_float:
        white = 255 if 16 <= peak <= 255 else peak
    else:
        white = next((most for most in (255, 4095, 65535) if peak <= most), peak)
    return ((values - black) * (255 / (white - black))).round().astype(np.uint8)
