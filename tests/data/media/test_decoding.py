"""A worker's images are the stock processor's bit for bit, and under --reduced-decoding within the manual's bounds."""

import functools
import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images
from transformers import Qwen2VLImageProcessorPil

from megamm.data.encoding.encoder import Encoder
from megamm.data.sample import Media
from megamm.data.towers.tower_round import joined_inputs
from megamm.families.patches import StillPatches
from megamm.hf.processor import load_processor
from megamm.hf.source import open_source
from tests.support.recordings import write_video

# docs/media.md: the mean difference, and that of 99 values in 100, in levels of 255.
MEAN_BOUND, PERCENTILE_BOUND = 2, 10
PHOTOS = [Image.fromarray(pixels[:416]) for pixels in load_sample_images().images]  # 640 x 416


@pytest.fixture
def build(tiny):
    def built(name, settings=None, max_pixels=None):
        source = open_source(str(tiny(name)))
        return Encoder(load_processor(source, settings, max_pixels), source.family, source.skeleton)

    return built


def saved(image, kind="JPEG", orientation=1, **options):
    (exif := Image.Exif())[0x0112] = orientation
    image.save(file := io.BytesIO(), kind, exif=exif, quality=92, **options)
    return Media("image", file.getvalue())


@functools.cache
def jpegs():
    """Both photographs as cameras and editors save them."""
    files = [saved(PHOTOS[0], orientation=orientation) for orientation in range(2, 9)]
    for photo in PHOTOS:
        files += [saved(photo), saved(photo, progressive=True), saved(photo, subsampling=0)]
        files += [saved(photo.convert("CMYK")), saved(photo.convert("L"))]
    return files


def stock(encoder, media):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(media.source))).convert("RGB")
    text = encoder.family.modalities["image"].placeholder(encoder.processor)
    return encoder.processor(text=text, images=[image], return_tensors="pt")


def reduced(encoder, media):
    return {name: joined_inputs([x], 0) for name, x in encoder.media.decoded(media, None, reduces=True).items()}


def assert_within_bound(resizer, ours, exact, pixels="pixel_values"):
    assert all(torch.equal(x, torch.as_tensor(exact[name])) for name, x in ours.items() if name != pixels)
    # The largest of the channels' deviations, which overstates the others' differences a little.
    levels = (ours[pixels] - exact[pixels]).abs().numpy() * np.max(resizer.image_std) / resizer.rescale_factor
    assert 0 < levels.mean() <= MEAN_BOUND
    assert np.quantile(levels, 0.99) <= PERCENTILE_BOUND


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2_5_vl", {}),
        ("qwen3_vl", {"size": {"shortest_edge": 64**2, "longest_edge": 700**2}}),
        ("qwen3_vl", {"resample": 2, "rescale_factor": 0.01}),
        ("glm4v", {"image_mean": [0.1, 0.2, 0.3], "image_std": 0.3}),
    ],
)
def test_patches_that_are_cut_here_are_the_processors_bit_for_bit(build, name, settings):
    encoder = build(name, settings)
    files = [*jpegs()[4:12], *(saved(PHOTOS[1].resize(size), "PNG") for size in ((33, 47), (301, 90), (448, 448)))]
    for dtype in (torch.float32, torch.bfloat16):
        sent = [encoder.media.decoded(media, dtype)["pixel_values"] for media in files]
        assert all(isinstance(x, StillPatches) for x in sent)
        wanted = [stock(encoder, media)["pixel_values"].to(dtype) for media in files]
        assert torch.equal(joined_inputs(sent, 0), torch.cat(wanted))
    assert torch.equal(joined_inputs([wanted[0], sent[1]], 0), torch.cat(wanted[:2]))


def test_a_processor_that_makes_other_patches_makes_them_itself(build):
    mirroring, by_pillow = build("qwen2_5_vl"), build("qwen2_5_vl")
    resize = mirroring.processor.image_processor.resize
    mirroring.processor.image_processor.resize = lambda *args, **options: resize(*args, **options).flip(-1)
    by_pillow.processor.image_processor = Qwen2VLImageProcessorPil(**by_pillow.processor.image_processor.to_dict())
    for encoder in (mirroring, by_pillow, build("qwen2_5_vl", {"do_normalize": False})):
        assert torch.equal(
            encoder.media.tower_inputs(jpegs()[0])["pixel_values"], stock(encoder, jpegs()[0])["pixel_values"]
        )


@pytest.mark.parametrize(
    ("name", "max_pixels"),
    [("qwen2_5_vl", 200 * 140), ("qwen2_5_vl", 100 * 70), ("qwen2_5_vl", 56 * 36), ("gemma3", None), ("llava", None)],
)
def test_a_reduced_photograph_is_within_the_bound(build, name, max_pixels):
    encoder = build(name, max_pixels=max_pixels)
    for media in jpegs():
        assert_within_bound(encoder.processor.image_processor, reduced(encoder, media), stock(encoder, media))


def test_what_cannot_be_reduced_safely_is_exact(build):
    small, whole = build("qwen2_5_vl", max_pixels=100 * 70), build("qwen2_5_vl", max_pixels=320 * 208)
    in_memory = Media("image", Image.open(io.BytesIO(saved(PHOTOS[0]).source)))
    for encoder, media in (
        (small, saved(PHOTOS[0].crop((0, 0, 639, 416)))),
        (small, saved(PHOTOS[0], "PNG")),
        (small, in_memory),
        (small, Media("video", (saved(PHOTOS[0]), saved(PHOTOS[1])))),
        (whole, saved(PHOTOS[0])),  # No margin would be left.
        (build("llava_onevision"), saved(PHOTOS[0])),  # The model reads the image's own size.
    ):
        torch.testing.assert_close(reduced(encoder, media), encoder.media.tower_inputs(media), rtol=0, atol=0)
    assert in_memory.source.size == (640, 416)


@pytest.mark.parametrize(
    ("photo", "rotation", "max_pixels"), [(0, 0, 200 * 140), (1, 90, 200 * 140), (0, 90, 100 * 70)]
)
def test_a_reduced_video_is_within_the_bound_whole_and_in_parts(build, tmp_path, photo, rotation, max_pixels):
    frames = [np.roll(np.asarray(PHOTOS[photo]), 3 * number, axis=1) for number in range(4)]
    encoder = build("qwen2_5_vl", max_pixels=max_pixels)
    video, name = Media("video", write_video(tmp_path / "a.mp4", frames, 2, rotation=rotation)), "pixel_values_videos"
    ours = reduced(encoder, video)
    assert_within_bound(encoder.processor.video_processor, ours, encoder.media.tower_inputs(video), name)
    parts = [
        encoder.media.part_inputs(video, range(n, n + 1), None, encoder.media.plan(video), reduces=True)
        for n in range(2)
    ]
    assert torch.equal(torch.cat([part[name] for part in parts]), ours[name])
