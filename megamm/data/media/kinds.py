"""For each kind of media: how its header is read, and how the processor is handed its content."""

from collections.abc import Callable
from typing import Any, NamedTuple

from PIL import Image

from megamm.data.media.audio import decode_audio, read_audio_header, silence
from megamm.data.media.images import decode_image, read_image_header
from megamm.data.media.video import decode_video, read_video_header
from megamm.data.sample import Media


class MediaReader(NamedTuple):
    header: Callable[[Any, Media], Any]  # (processor, media)
    content: Callable[..., dict[str, Any]]  # (media, header, reduction) -> the processor's arguments
    blank: Media  # the least that a tower can run on


_WHITE = Media("image", Image.new("RGB", (56, 56), "white"))

READERS = {
    "image": MediaReader(
        lambda processor, media: read_image_header(media),
        lambda media, header, reduction=1: {"images": [decode_image(media, reduction)]},
        _WHITE,
    ),
    "video": MediaReader(
        lambda processor, media: read_video_header(media, processor.video_processor),
        lambda media, header, reduction=1: {
            "videos": [[decode_video(media, header, reduction)]],
            "video_metadata": [header],
            "do_sample_frames": False,
        },
        Media("video", (_WHITE, _WHITE)),
    ),
    "audio": MediaReader(
        lambda processor, media: read_audio_header(media, processor.feature_extractor.sampling_rate),
        lambda media, header, reduction=1: {"audio": [decode_audio(media, header)], "sampling_rate": header.rate},
        Media("audio", silence(seconds=1)),
    ),
}
