"""A row's question as the page shows it: its messages, with thumbnails and sounds. A data worker makes it."""

import base64
import io
from typing import NamedTuple

import av
import numpy as np

from megamm.commands.predict.differences import Span, shortened
from megamm.commands.predict.questions import read_sample, split_sample
from megamm.commands.thumbnails import some_frames, thumbnail
from megamm.data.encoding.whole_sample import WholeSampleEncoder
from megamm.data.media.kinds import READERS
from megamm.data.sample import Media
from megamm.data.setup import DataSetup
from megamm.errors import BadSample

_SIDE = 384  # pixels
_MOST_MEDIA = 8  # of a row
_SECONDS, _BIT_RATE = 30, 24_000


class MediaView(NamedTuple):
    caption: str
    thumbnails: list[str]  # base64 JPEG
    sound: str = ""  # base64 MP3


class QuestionView(NamedTuple):
    messages: list[tuple[str, list[Span]]]  # each with its role
    media: list[MediaView]
    media_left_out: int = 0


def view_question(setup: DataSetup, row: int, in_pairs: bool) -> QuestionView:
    try:
        question, _ = split_sample(setup, read_sample(setup, row, in_pairs))
        media = [_view_media(setup, item) for item in question.media[:_MOST_MEDIA]]
    except BadSample as error:
        return QuestionView([("unreadable", shortened(f"The row {error}"))], [])
    texts = ((turn.role, "".join(part for part in turn.parts if isinstance(part, str))) for turn in question.turns)
    return QuestionView([(role, shortened(text)) for role, text in texts], media, len(question.media) - len(media))


def _view_media(setup: DataSetup, media: Media) -> MediaView:
    encoder, reader = setup.encoder, READERS[media.kind]
    if isinstance(encoder, WholeSampleEncoder):
        header = encoder.header(media)
    else:
        header = reader.header(encoder.processor, media)
    content = reader.content(media, header)
    if media.kind == "image":
        return MediaView(str(media), [thumbnail(content["images"][0], side=_SIDE)])
    if media.kind == "video":
        return MediaView(str(media), list(map(thumbnail, some_frames(content["videos"][0][0]).values())))
    (samples,), most = content["audio"], _SECONDS * header.rate
    caption = f"{media}; its first {_SECONDS} s" if len(samples) > most else str(media)
    return MediaView(caption, [], _as_mp3(np.asarray(samples[:most], np.float32), header.rate))


def _as_mp3(samples: np.ndarray, rate: int) -> str:
    frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
    frame.sample_rate = rate
    with av.open(file := io.BytesIO(), "w", "mp3") as container:
        stream = container.add_stream("libmp3lame", 16_000, layout="mono", bit_rate=_BIT_RATE)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return base64.b64encode(file.getvalue()).decode()
