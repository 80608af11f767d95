"""Images, video and sound as they come out of cameras, editors and failed downloads."""

import dataclasses
import functools
import http.server
import io
import os
import sys
import threading

import numpy as np
import pillow_heif
import pytest
import transformers as tf
from PIL import Image, ImageOps

from megamm.data import limits
from megamm.data.encoding.encoder import Encoder
from megamm.data.media.audio import decode_audio, read_audio_header
from megamm.data.media.ffmpeg import read_stream
from megamm.data.media.images import decode_image, read_image_header
from megamm.data.media.kinds import READERS
from megamm.data.media.video import decode_video, read_video_header
from megamm.data.sample import Media
from megamm.data.sources.formats.fields import Reading
from megamm.data.sources.formats.locate import Locator
from megamm.data.sources.formats.references import read_media
from megamm.errors import BadSample
from megamm.families import FAMILIES
from megamm.families.family import MediaPlan, Modality
from megamm.families.skeleton import build_skeleton
from tests.support import tiny_models
from tests.support.conversations import noise_image
from tests.support.labels import dialogue, encode_row
from tests.support.recordings import noise_frames, write_sound, write_video


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return Media("image", file.getvalue())


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_exif_orientation_is_upright_in_header_and_pixels(kind):
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        media = saved(Image.fromarray(noise_frames(1)[0]), kind, exif=exif)
        image = decode_image(media)
        assert read_image_header(media) == image.size == ((48, 64) if orientation > 4 else (64, 48))
        assert image.tobytes() == ImageOps.exif_transpose(Image.open(io.BytesIO(media.source))).tobytes()


@pytest.mark.parametrize(
    ("media", "colour"),
    [
        (saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (saved(Image.new("RGB", (8, 8), (0, 51, 204)).convert("P")), (0, 51, 204)),
        (saved(Image.new("L", (8, 8), 90)), (90, 90, 90)),
        (saved(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("LA", (8, 8), (0, 51))), (204, 204, 204)),
        (saved(Image.new("P", (8, 8)), transparency=0), (255, 255, 255)),
        (saved(Image.new("I;16", (8, 8), 100 * 257)), (100, 100, 100)),
    ],
    ids=["CMYK", "palette", "grey", "transparent", "translucent", "transparent palette", "16 bits"],
)
def test_every_mode_becomes_rgb_on_white(media, colour):
    assert decode_image(media).getpixel((4, 4)) == colour


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *[("int32", 0, white) for white in (255, 65535, 10**6)],
        *[("uint16", 0, white) for white in (255, 4095, 65535)],
        *[("float32", 0, white) for white in (1, 1.02, 255, 4095)],
        ("int32", -1000, 3000),
    ],
)
def test_a_deep_ramp_goes_from_black_to_white(dtype, black, white):
    ramp = Image.fromarray(np.linspace(black, white, 6).astype(dtype)[None])
    image = decode_image(saved(ramp, "PNG" if dtype == "uint16" else "TIFF"))
    assert np.asarray(image)[0, :, 0].tolist() == [0, 51, 102, 153, 204, 255]


def test_heic_is_read_or_named_with_its_remedy(tmp_path, monkeypatch):
    pillow_heif.from_pillow(Image.new("RGB", (64, 48), (200, 40, 40))).save(tmp_path / "a.heic")
    media = Media("image", tmp_path / "a.heic")
    assert read_image_header(media) == (64, 48)
    np.testing.assert_allclose(decode_image(media).getpixel((9, 9)), (200, 40, 40), atol=5)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(BadSample, match=r"is a HEIC image.*pip install pillow-heif"):
        read_image_header(media)


def test_a_half_written_jpeg_has_a_header_and_fails_to_decode(tmp_path):
    media = Media("image", noise_image(tmp_path / "a.jpg", (90, 80)).read_bytes()[:2000])
    assert read_image_header(media) == (90, 80)
    with pytest.raises(BadSample, match="truncated"):
        decode_image(media)


@pytest.mark.parametrize("side", [12_500, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(BadSample, match="more than 150,000,000 pixels"):
        read_image_header(Media("image", f"P6 {side} {side} 255 ".encode()))


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for read in (read_image_header, lambda media: read_stream(media, print)):
        with pytest.raises(BadSample, match="is not a file"):
            read(Media("video", tmp_path / "pipe"))


def test_an_allowed_url_is_fetched_once(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    path = noise_image(tmp_path / "a cat.png", (30, 20))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        locator, address = Locator(downloads=tmp_path / "downloads"), f"http://127.0.0.1:{server.server_port}"
        media = locator.media("image", f"{address}/a cat.png")
        assert read_image_header(media) == (30, 20)
        with pytest.raises(BadSample, match=r"absent\.png cannot be fetched .*404"):
            read_image_header(locator.media("image", f"{address}/absent.png"))
        monkeypatch.setattr(limits, "MEDIA_BYTES", 100)
        with pytest.raises(BadSample, match="cannot be fetched"):
            read_image_header(locator.media("image", f"{address}/a cat.png?again"))
        server.shutdown()
    assert decode_image(media).tobytes() == Image.open(path).tobytes()


def greys(levels):
    return [np.full((48, 64, 3), level, np.uint8) for level in levels]


def watch(source, fps=None, **settings):
    media = dataclasses.replace(read_media("video", source, Reading(Locator())), fps=fps)
    header = read_video_header(media, tf.Qwen2VLVideoProcessor(**settings))
    return header, decode_video(media, header)


def levels(frames):
    return frames.float().mean((1, 2, 3)).tolist()


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_video_is_sampled_at_its_true_times(tmp_path, name):
    header, frames = watch(write_video(tmp_path / name, greys(range(0, 240, 8)), fps=10))
    assert (header.fps, header.sampled_fps, header.timestamps) == (10, 2, [0, 0.5, 1, 1.5, 2, 2.5])
    assert levels(frames) == pytest.approx([0, 40, 80, 120, 160, 200], abs=3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_far_apart_frames_are_the_right_ones_after_seeking(tmp_path, name):
    _, frames = watch(write_video(tmp_path / name, greys([8 * (n % 31) for n in range(200)]), fps=2), num_frames=4)
    assert levels(frames) == pytest.approx([8 * (n % 31) for n in (0, 50, 100, 150)], abs=3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_video_of_varying_rate_shows_what_is_on_screen(tmp_path, name):
    times = [n / 10 for n in range(20)] + [2, 3.3, 4, 5, 5.9]
    path = write_video(tmp_path / name, greys([40 * int(time) for time in times]), times=times)
    header, frames = watch(path, num_frames=4)
    assert header.timestamps == pytest.approx([0, 1.44, 2.88, 4.32], abs=0.1)
    assert levels(frames) == pytest.approx([0, 40, 80, 160], abs=3)


def test_a_phone_video_is_upright(tmp_path):
    (frame := greys([0])[0])[:, 48:] = 255  # its right side, which a quarter turn anticlockwise puts on top
    header, frames = watch(write_video(tmp_path / "a.mp4", [frame] * 4, rotation=90))
    assert (header.width, header.height) == (48, 64)
    assert frames[0, 0, :14].min() > 200 > 50 > frames[0, 0, 18:].max()


def test_listed_frames_and_folders_of_frames_are_all_kept_at_their_rate(tmp_path):
    paths = [tmp_path / f"frame{number}.png" for number in (2, 9, 10)]
    for path, frame in zip(paths, greys([10, 20, 30]), strict=True):
        Image.fromarray(frame).save(path)
    for source, fps, times in ((paths, 4, [0, 0.25, 0.5]), (tmp_path, None, [0, 0.5, 1])):
        header, frames = watch(source, fps)
        assert (header.timestamps, levels(frames)) == (times, [10, 20, 30])


def test_a_broken_video_is_a_bad_sample(tmp_path):
    plain = write_video(tmp_path / "a.mp4", noise_frames(30)).read_bytes()
    header_first = write_video(tmp_path / "b.mp4", noise_frames(30), movflags="faststart").read_bytes()
    playlist = f"ffconcat version 1.0\nfile '{tmp_path / 'a.mp4'}'\n".encode()
    sound = write_sound(tmp_path / "a.wav", np.zeros((1, 100)), 8000).read_bytes()
    for content in (b"\0", plain[: len(plain) // 2], header_first[: len(header_first) // 2], playlist, sound):
        with pytest.raises(BadSample, match="cannot be read"):
            watch(content)


def test_a_decoder_that_never_returns_does_not_hold_the_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "READ_SECONDS", 0.1)
    media, release = Media("video", write_video(tmp_path / "a.mp4", noise_frames(2))), threading.Event()
    with pytest.raises(BadSample, match="takes over"):
        read_stream(media, lambda *opened: release.wait())
    release.set()


def tone(seconds, rate):
    return np.sin(2 * np.pi * 440 * np.arange(round(seconds * rate)) / rate)


@pytest.mark.parametrize(("name", "rate"), [("a.wav", 44_100), ("a.flac", 8000), ("a.mp3", 44_100)])
def test_long_stereo_sound_is_mixed_down_and_resampled_whole(tmp_path, name, rate):
    media = Media("audio", write_sound(tmp_path / name, np.outer([0.8, 0.2], tone(31, rate)), rate))
    header = read_audio_header(media, 16_000)
    sound, wanted = decode_audio(media, header), 0.5 * tone(31, 16_000)
    assert len(sound) == header.samples == pytest.approx(len(wanted), abs=1600 * (name == "a.mp3"))
    assert np.abs(sound[1000:495_000] - wanted[1000:495_000]).max() < 0.05


class Listener(tf.Qwen2AudioProcessor):
    """This processor gives a token for each 40 ms, and Whisper keeps only 30 s."""

    def __call__(self, text, **inputs):
        output = super().__call__(text=f"<|audio_bos|>{text}<|audio_eos|>", **inputs)
        return {**output, "input_ids": output["input_ids"][:, 1:-1]}


def test_sound_reaches_a_processor_and_is_never_silently_cut(tmp_path):
    def plan(processor, config, header):
        return MediaPlan("<|AUDIO|>" * (header.samples * 25 // header.rate), 0, 0)

    config, seeing = tiny_models.BUILDERS["llava"]()
    template = seeing.chat_template.replace("'image' %}<image>", "'audio' %}<|AUDIO|>")
    tokens = tiny_models.tokenizer(["</s>", "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"])
    hearing = {"audio": Modality(plan, ("input_features",), token="audio_token")}
    processor = Listener(tf.WhisperFeatureExtractor(), tokens, chat_template=template)
    encoder = Encoder(processor, dataclasses.replace(FAMILIES["llava"], modalities=hearing), build_skeleton(config))
    paths = [write_sound(tmp_path / f"{seconds}.wav", tone(seconds, 8000)[None], 8000) for seconds in (2, 40)]
    short, long = encode_row(encoder, dialogue("what", "a", audios=paths)).media
    assert (len(short.tokens), len(long.tokens)) == (50, 1000)
    assert encoder.media.tower_inputs(short.media)["input_features"].shape == (1, 80, 3000)
    assert encoder.media.tower_inputs(READERS["audio"].blank)
    with pytest.raises(BadSample, match=r"40\.wav is processed to another size"):
        encoder.media.tower_inputs(long.media)
