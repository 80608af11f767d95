"""Clips of videos and sounds, and the rates of frames."""

import dataclasses

import numpy as np
import pytest
import transformers as tf
from PIL import Image

from megamm.commands.label.server import _part
from megamm.data.encoding.encoder import Encoder
from megamm.data.media.audio import decode_audio, read_audio_header
from megamm.data.media.identity import content_name
from megamm.data.media.video import decode_video, read_video_header
from megamm.data.sample import Media
from megamm.errors import BadSample
from megamm.hf.processor import load_processor
from megamm.hf.source import open_source
from tests.support.labels import dialogue, encode_row
from tests.support.recordings import write_sound, write_video

GREYS = [np.full((48, 64, 3), 4 * number, np.uint8) for number in range(60)]
FRAMES = tuple(Media("image", Image.fromarray(frame)) for frame in GREYS[:6])
HISS = np.random.default_rng(0).integers(-9000, 9000, 16_000 * 20).astype(np.int16)


def shown(media, videos):
    """The header, and the number of each decoded frame."""
    header = read_video_header(media, videos)
    return header, (decode_video(media, header).float().mean((1, 2, 3)) / 4).round().int().tolist()


def heard(media):
    return decode_audio(media, read_audio_header(media, 16_000))


def encoder_with(tiny, name, **settings):
    source = open_source(str(tiny(name)))
    return Encoder(load_processor(source, settings=settings), source.family, source.skeleton)


@pytest.mark.parametrize(("flag", "row", "seconds"), [({}, None, 1), ({"fps": 1}, None, 2), ({"fps": 1}, 0.5, 4)])
def test_listed_frames_are_timed_by_the_row_or_else_by_the_flag(tiny, flag, row, seconds):
    encoder, frames = encoder_with(tiny, "qwen2_5_vl", videos_kwargs=flag), [frame.source for frame in FRAMES]
    given = dialogue("<video>when", "now", videos=[frames], chat_template_kwargs={"fps": row})
    assert encode_row(encoder, given).media[0].plan.geometry["second_per_grid_ts"].tolist() == [seconds]


def test_a_rows_rate_samples_a_file_whatever_the_processor_has(tmp_path):
    media = Media("video", write_video(tmp_path / "a.mp4", GREYS), fps=1)
    for videos in (tf.Qwen2VLVideoProcessor(fps=4), tf.Qwen2VLVideoProcessor(num_frames=20)):
        assert shown(media, videos)[1] == [0, 10, 20, 30, 40, 50]
    assert videos.num_frames == 20


@pytest.mark.parametrize(
    ("start", "end", "numbers"), [(1, 4, [10, 16, 22, 28, 34, 40]), (4.35, 99, [44, 49, 54, 59]), (None, 0.05, [0])]
)
def test_a_clip_of_a_file_has_the_frames_and_times_of_qwen_vl_utils(tmp_path, start, end, numbers):
    media = Media("video", write_video(tmp_path / "a.mp4", GREYS), start=start, end=end)
    header, decoded = shown(media, tf.Qwen3VLVideoProcessor())
    assert decoded == numbers
    assert header.timestamps == [number / 10 for number in numbers]


def test_a_clip_of_listed_frames_keeps_those_within_it():
    assert shown(Media("video", FRAMES, fps=1, start=1.5, end=4), tf.Qwen3VLVideoProcessor())[1] == [2, 3, 4]


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".mp3", ".mov"])
@pytest.mark.parametrize(("start", "end"), [(None, 1.5), (2.25, 3), (15.5, 17), (18, None), (19, 99)])
def test_a_clip_of_a_sound_is_that_slice_of_the_whole(tmp_path, suffix, start, end):
    path = tmp_path / f"a{suffix}"
    write_video(path, GREYS, sound=HISS) if suffix == ".mov" else write_sound(path, HISS[None] / 2**15, 16_000)
    wanted = heard(Media("audio", path))[round((start or 0) * 16_000) : end and round(end * 16_000)]
    np.testing.assert_array_equal(heard(Media("audio", path, start=start, end=end)), wanted)


@pytest.mark.parametrize("tags", ["<video>", "<video><audio>"])
def test_a_videos_sound_is_clipped_with_it(tiny, tmp_path, tags):
    path = str(write_video(tmp_path / "a.mov", GREYS, sound=HISS[: 6 * 16_000]))
    encoder = encoder_with(tiny, "qwen2_5_omni", use_audio_in_video=True)
    given = dialogue(f"{tags}what", "a cat", videos=[path], audios=[path] * tags.count("<audio>"))
    video, sound = encode_row(encoder, given | {"video_start": 2, "video_end": 5}).media
    np.testing.assert_array_equal(heard(sound.media), HISS[32_000:80_000] / 2**15)
    assert len(sound.tokens) == 3 * 25
    assert len(encoder.media.tower_inputs(video.media)["pixel_values_videos"]) == video.plan.patches


def test_a_matroska_sound_lasts_as_long_as_its_samples_and_not_its_rounded_packets(tmp_path):
    path = write_sound(tmp_path / "a.mka", np.zeros((1, 44_100 * 40)), 44_100)
    assert len(heard(Media("audio", path))) / 16_000 == pytest.approx(40, abs=0.05)


def test_a_clip_beyond_the_end_is_refused(tmp_path):
    path = write_video(tmp_path / "a.mov", GREYS, sound=HISS[:16_000])
    with pytest.raises(BadSample, match=r"lasts 6 s .* no frame in its clip"):
        read_video_header(Media("video", path, start=7), tf.Qwen3VLVideoProcessor())
    with pytest.raises(BadSample, match="lasts 1 s, and its clip starts at 7 s"):
        heard(Media("audio", path, start=7))


def test_each_clip_is_another_item_and_none_goes_to_a_server():
    whole = Media("video", b"content")
    clips = [dataclasses.replace(whole, **clip) for clip in ({"start": 1}, {"end": 1}, {"start": 1, "end": 2})]
    assert len(set(map(content_name, [whole, *clips]))) == 4
    with pytest.raises(BadSample, match="has a clip"):
        _part(clips[0])
