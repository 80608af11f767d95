"""Chooses a video's frames from its header, and decodes those. A video is a file, or frames given one by one."""

import copy
import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from transformers.video_utils import VideoMetadata

from megamm.data import limits
from megamm.data.media.ffmpeg import read_stream
from megamm.data.media.images import check_pixels, decode_image, read_image_header
from megamm.data.media.retries import retried
from megamm.data.sample import Media
from megamm.data.sources.formats.locate import kind_of
from megamm.errors import BadSample
from megamm.storage import AnyPath, RemotePath

DEFAULT_FPS = 2.0  # where neither the processor nor the row gives a rate
_SEEK_SECONDS = 10  # Over a shorter gap, decoding on is cheaper than going back to a key frame.
_FIRST_SEEK_SECONDS = 1  # The same, before the first of a part's frames. Those before it are other ranks' to decode.


class VideoHeader(VideoMetadata):
    """Of a clip, the count and the duration are the clip's, while frames keep their numbers and times in the whole."""

    asked_fps: float | None = None  # by the row, in place of the processor's rate
    follows: int | None = None  # of a part: the frame that was chosen before its first


def part_of(header: VideoHeader, start: int, stop: int) -> VideoHeader:
    """Returns the header of the chosen frames from `start` to `stop`."""
    part = copy.copy(header)
    part.frames_indices = list(header.frames_indices[start:stop])
    part.follows = header.frames_indices[start - 1] if start else None
    return part


def read_video_header(media: Media, videos: Any) -> VideoMetadata:
    """Chooses a file's frames by the rule of `videos`, the model's video processor. Listed frames are all kept."""
    if frames := listed_frames(media):
        fps = media.fps or getattr(videos, "fps", None) or DEFAULT_FPS
        clip = _clip(media, len(frames), fps)
        width, height = read_image_header(frames[clip.start])
    else:
        count, fps, width, height = read_stream(media, functools.partial(_probe, media))
        clip = _clip(media, count, fps)
    header = VideoHeader(total_num_frames=len(clip), fps=fps, width=width, height=height, duration=len(clip) / fps)
    header.asked_fps = media.fps
    if frames or len(clip) == 1:
        header.frames_indices = list(clip)
    else:
        header.frames_indices = [clip[min(int(index), len(clip) - 1)] for index in _sampled(header, videos)]
    if len(header.frames_indices) * width * height > limits.VIDEO_PIXELS:
        raise BadSample(
            f"{media} has more than {limits.VIDEO_PIXELS:,} pixels in its {len(header.frames_indices)} chosen frames. "
            "Scale it down, or lower the fps with --processor-kwargs."
        )
    return header


def _clip(media: Media, count: int, fps: float) -> range:
    """Returns the frames from the start to the end, both included, as in qwen-vl-utils."""
    first = math.ceil(round(min((media.start or 0) * fps, count), 6))
    last = count - 1 if media.end is None else math.floor(round(min(media.end * fps, count - 1), 6))
    if first > last:
        raise BadSample(
            f"{media} lasts {count / fps:g} s at {fps:g} frames a second, and has no frame in its clip from "
            f"{media.start:g} s. Fix `video_start` and `video_end`."
        )
    return range(first, last + 1)


def _sampled(header: VideoHeader, videos: Any) -> Sequence[int]:
    if header.asked_fps:
        videos = copy.copy(videos)
        videos.num_frames = None  # which would win over any rate
        return videos.sample_frames(header, fps=header.asked_fps)
    rate = {} if videos.fps or videos.num_frames else {"fps": DEFAULT_FPS}
    return videos.sample_frames(header, **rate)


def decode_video(media: Media, header: VideoMetadata, reduction: int = 1) -> torch.Tensor:
    """Returns [frames, 3, height, width] of upright RGB bytes. A `reduction` divides the sides of a file's frames."""
    size = header.height, header.width
    if frames := listed_frames(media):
        pictures = [np.asarray(decode_image(frames[index])) for index in header.frames_indices]
    else:
        pictures = read_stream(
            media, lambda file, stream: [_picture(x, reduction) for x in _shown(file, stream, header)]
        )
        size = header.height // reduction, header.width // reduction
    if any(picture.shape[:2] != size for picture in pictures):
        raise BadSample(f"{media} has frames of different sizes. Scale them to one size.")
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).contiguous()


def listed_frames(media: Media) -> Sequence[Media]:
    source = media.source
    if isinstance(source, tuple):
        return source
    if not isinstance(source, AnyPath):
        return ()
    if isinstance(source, RemotePath) and not (media.kind == "video" and source.can_list):
        return ()
    try:
        files: list[AnyPath] = retried(lambda: [file for file in source.iterdir() if kind_of(file.name) == "image"])
    except (OSError, ValueError):  # not a folder
        return ()
    files.sort(key=lambda file: re.sub(r"\d+", lambda number: number.group().zfill(20), file.name))  # 2 before 10
    return [Media("image", file) for file in files if not file.name.startswith(".")]


def _probe(media: Media, container: Any, stream: Any) -> tuple[int, float, int, int]:
    check_pixels(media, stream.codec_context.width * stream.codec_context.height)
    first = next(container.decode(stream), None)  # Only a frame tells the rotation.
    if first is None:
        raise ValueError("it has no frame")
    count, seconds = stream.frames, float((stream.duration or 0) * stream.time_base)
    fps = float(stream.average_rate or stream.guessed_rate or 0)
    if not (count and seconds and fps):  # Matroska and others do not say. Packets do, without being decoded.
        container.seek(0)
        spans = [(p.pts, p.pts + (p.duration or 0)) for p in container.demux(stream) if p.size and p.pts is not None]
        if not spans:
            raise ValueError("it has no timestamps")
        count, seconds = len(spans), float((max(spans)[1] - min(spans)[0]) * stream.time_base)
        if not fps or abs(seconds * fps - count) > 1.5:
            fps = count / seconds if seconds else DEFAULT_FPS
    else:
        count = max(1, min(count, round(seconds * fps)))  # An edit list may hide frames.
    size = first.width, first.height
    return count, fps, *(size[::-1] if _quarter_turns(first) % 2 else size)


def _picture(frame: Any, reduction: int) -> np.ndarray:
    smaller = {"width": frame.width // reduction, "height": frame.height // reduction, "interpolation": "AREA"}
    return np.rot90(frame.to_ndarray(format="rgb24", **(smaller if reduction > 1 else {})), _quarter_turns(frame))


def _shown(container: Any, stream: Any, header: VideoMetadata) -> Iterator[Any]:
    """Yields what is on screen at each chosen time. Counting frames instead would be wrong where their rate varies."""
    frames = container.decode(stream)
    shown, coming = next(frames, None), next(frames, None)
    if shown is None or shown.time is None:
        raise ValueError("it has no timestamps")
    start, seekable = shown.time, container.format.name not in ("mpeg", "mpegts", "avi", "gif")
    period, follows = 1 / header.fps, getattr(header, "follows", None)
    # A part sets out from the frame before it, so that the parts together meet all damage that the whole would.
    lead_in = [] if follows is None else [follows / header.fps]
    for number, time in enumerate([*lead_in, *header.timestamps], -len(lead_in)):
        time += start + period / 2
        if (
            seekable
            and coming is not None
            and time - coming.time > (_FIRST_SEEK_SECONDS if number < 0 else _SEEK_SECONDS)
        ):
            frames = _frames_from(container, stream, time, start)
            coming = next(frames, None)
        while coming is not None and (coming.time is None or coming.time <= time):
            shown, coming = coming, next(frames, None)
        held = float((shown.duration or 0) * stream.time_base)
        if shown.is_corrupt or (coming is None and time > (shown.time or time) + held + 2 * period):
            raise ValueError(f"it is damaged or ends before {time - start:.1f} s")
        if number >= 0:
            yield shown


def _frames_from(container: Any, stream: Any, time: float, start: float) -> Iterator[Any]:
    """Returns the frames from a key frame that is shown by `time`, or from the video's `start`.

    Seeking goes by the order of decoding, so with B-frames it may find a key frame that is shown too late.
    """
    target, back = time, 0.25
    while True:
        container.seek(math.floor(max(target, start) / stream.time_base), stream=stream)
        frames = container.decode(stream)
        if target <= start:
            return frames
        for frame in frames:  # Those before a key frame may lack the frames that they refer to.
            if frame.time is None or frame.time > time:
                break
            if frame.key_frame:
                return itertools.chain([frame], frames)
        target, back = time - back, 4 * back


def _quarter_turns(frame: Any) -> int:
    return round(frame.rotation / 90) % 4
