"""Generated video and sound files."""

from fractions import Fraction

import av
import numpy as np

MPEG4 = "mpeg4", {"g": "12", "b": "4000000"}


def noise_frames(count, size=(64, 48), seed=0):
    return list(np.random.default_rng(seed).integers(0, 256, (count, size[1], size[0], 3), dtype=np.uint8))


def write_video(path, frames, fps=10, times=None, rotation=0, sound=None, codec=MPEG4, **options):
    """`times` gives each frame its own time in seconds. `sound` is 16-bit samples at 16 kHz, for a .mov file."""
    with av.open(str(path), "w", options=options) as file:
        stream = file.add_stream(codec[0], rate=fps, options=dict(codec[1]))
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        if rotation:
            stream.set_display_rotation(rotation)
        if sound is not None:
            track = file.add_stream("pcm_s16le", rate=16_000, layout="mono")
            samples = av.AudioFrame.from_ndarray(sound[None], format="s16", layout="mono")
            samples.sample_rate, samples.pts = 16_000, 0
            file.mux([*track.encode(samples), *track.encode()])
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = round(times[index] * fps) if times else index, Fraction(1, fps)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def write_sound(path, channels, rate):
    """`channels` is [1 or 2, samples], from -1 to 1."""
    codec = {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "mp3", ".mka": "aac"}[path.suffix]
    layout = "stereo" if len(channels) == 2 else "mono"
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channels, np.float32), format="fltp", layout=layout)
        frame.sample_rate = rate
        file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path
