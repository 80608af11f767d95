"""What a family works out from a header is what its processor then makes."""

import random

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor
from transformers.video_utils import load_video

from megamm.checkpoint.processor import load_processor
from megamm.checkpoint.source import open_source
from megamm.data.encode import Encoder
from megamm.errors import UserError
from tests.support.labels import dialogue, encode_row
from tests.support.recordings import noise_frames, write_video


def build(folder, settings=None, max_pixels=None):
    source = open_source(str(folder))
    return Encoder(load_processor(source, settings, max_pixels), source.family, source.skeleton)


def reference(processor, kind, content, **settings):
    messages = dialogue(
        [{"type": kind, kind: content}, {"type": "text", "text": "what"}], [{"type": "text", "text": "a"}]
    )
    return processor.apply_chat_template(
        messages["messages"], tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=settings
    )


def assert_as_processed(encoder, kind, source, wanted):
    sample = encode_row(encoder, dialogue("what", "a", **{kind: source}))
    assert torch.equal(sample.input_ids, wanted["input_ids"][0])
    for name, value in encoder.tower_inputs(sample.media[0].media).items():
        assert torch.equal(value, wanted[name]), name
    return sample.media[0]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("idefics3", {}),
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 150}}),
        ("smolvlm", {"size": {"longest_edge": 96}}),
        ("llava", {}),
        ("qwen2_5_vl", {}),
        ("qwen2_5_vl", {"min_pixels": 6000, "max_pixels": 9000}),
    ],
)
def test_an_images_plan_matches_the_processor_at_any_size(tiny, name, settings):
    encoder, stock, chance = build(tiny(name), settings), AutoProcessor.from_pretrained(tiny(name)), random.Random(0)
    sizes = [(32, 32), (33, 64), (64, 65), *((chance.randint(8, 300), chance.randint(8, 300)) for _ in range(25))]
    for image in (Image.new("RGB", size, "red") for size in sizes):
        assert_as_processed(encoder, "image", image, reference(stock, "image", image, **settings))


@pytest.mark.parametrize(
    ("name", "settings", "at_inference"),
    [
        ("qwen2_5_vl", {}, {"fps": 2}),
        ("qwen2_5_vl", {"num_frames": 6}, {}),
        ("qwen2_5_vl", {"fps": 3, "cap_pixels_per_frame": True, "max_video_tokens": 12}, {}),
        ("smolvlm", {}, {}),
        ("smolvlm", {"fps": 3, "num_frames": 7}, {}),
    ],
)
def test_a_videos_plan_matches_the_exported_processor(tmp_path, tiny, name, settings, at_inference):
    encoder, chance = build(tiny(name), {"videos_kwargs": settings}), random.Random(0)
    encoder.processor.save_pretrained(tmp_path / "export")
    exported = AutoProcessor.from_pretrained(tmp_path / "export")
    assert all(getattr(exported.video_processor, key) == value for key, value in settings.items())
    for _ in range(6):
        frames = noise_frames(chance.randint(6, 40), (2 * chance.randint(16, 70), 2 * chance.randint(16, 70)))
        path = write_video(tmp_path / "a.mp4", frames, fps=chance.choice([3, 10, 24]))
        video, metadata = load_video(str(path), backend="pyav")
        wanted = reference(exported, "video", video, video_metadata=[metadata], **at_inference)
        item = assert_as_processed(encoder, "video", path, wanted)
        if "second_per_grid_ts" in wanted:
            assert torch.equal(item.plan.geometry["second_per_grid_ts"], wanted["second_per_grid_ts"])
            assert item.plan.patches == len(wanted["pixel_values_videos"])


@pytest.mark.parametrize(
    ("name", "kind", "pixels", "tokens"),
    [("qwen2_5_vl", "image", 56 * 56, 4), ("qwen2_5_vl", "video", 56 * 56, 4), ("idefics3", "image", 32 * 32, 4)],
)
def test_a_pixel_limit_is_applied_and_exported(tmp_path, tiny, name, kind, pixels, tokens):
    square = Image.new("RGB", (280, 280))
    content = square if kind == "image" else [square, square]
    row = dialogue("what", "a", **{f"{kind}s": [content]})
    limited = build(tiny(name), max_pixels=pixels)
    (item,) = encode_row(limited, row).media
    assert limited.tower_inputs(item.media)
    assert len(item.tokens) == tokens < len(encode_row(build(tiny(name)), row).media[0].tokens)
    limited.processor.save_pretrained(tmp_path)
    wanted = reference(AutoProcessor.from_pretrained(tmp_path), kind, content)
    assert torch.equal(encode_row(limited, row).input_ids, wanted["input_ids"][0])


def test_either_spelling_of_a_pixel_limit_is_applied(tiny):
    row = dialogue("what", "a", image=Image.new("RGB", (280, 280)))
    for settings in (
        {"max_pixels": 84 * 84},
        {"images_kwargs": {"size": {"shortest_edge": 1, "longest_edge": 84 * 84}}},
    ):
        assert len(encode_row(build(tiny("qwen2_5_vl"), settings), row).media[0].tokens) == 9


@pytest.mark.parametrize(
    ("name", "settings", "pixels", "message"),
    [
        ("llava", None, 100, "--max-pixels 100 is too low"),
        ("qwen2_5_vl", None, 100, "--max-pixels 100 is too low"),
        ("llava", {"videos_kwargs": {"fps": 1}}, None, "no setting 'videos_kwargs'"),
        ("qwen2_5_vl", {"videos_kwargs": {"rate": 1}}, None, "It takes: .*fps"),
        ("qwen2_5_vl", {"videos_kwargs": {"fps": "fast"}}, None, "rejects"),
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused(tiny, name, settings, pixels, message):
    with pytest.raises(UserError, match=message):
        build(tiny(name), settings, pixels)
