"""What a family works out from a header is what its processor then makes."""

import random

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata, load_video

from megamm.data.encoding.encoder import Encoder
from megamm.data.towers.tower_round import join_padded
from megamm.errors import UserError
from megamm.hf.processor import load_processor
from megamm.hf.source import open_source
from tests.support import oracle
from tests.support.labels import dialogue, encode_row
from tests.support.recordings import noise_frames, write_video


def build(folder, settings=None, max_pixels=None):
    source = open_source(str(folder))
    return Encoder(load_processor(source, settings, max_pixels), source.family, source.skeleton)


def reference(processor, kind, content, **settings):
    messages = dialogue(
        [{"type": kind, kind: content}, {"type": "text", "text": "what"}], [{"type": "text", "text": "a"}]
    )
    return processed(processor, messages["messages"], settings)


def processed(processor, messages, settings):
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", **oracle.closed(processor)}
    return processor.apply_chat_template(oracle.as_taken(processor, messages), processor_kwargs=settings, **options)


def as_listed(frames):
    """Tells a processor what megamm assumes of frames that are given one by one."""
    if not isinstance(frames, list):
        return {}
    timing = VideoMetadata(len(frames), fps=2.0, frames_indices=list(range(len(frames))))
    return {"do_sample_frames": False, "video_metadata": [timing]}


def assert_as_processed(encoder, kind, source, wanted):
    sample = encode_row(encoder, dialogue("what", "a", **{kind: source}))
    assert torch.equal(sample.input_ids, wanted["input_ids"][0])
    for name, value in encoder.media.tower_inputs(sample.media[0].media).items():
        assert name in ("tiled", "frames") or torch.equal(value, wanted[name]), name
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
        *((name, {}) for name in ("qwen2_vl", "qwen3_vl", "glm4v", "hunyuan_vl", "gemma3", "llava_onevision")),
        ("internvl", {"max_patches": 6}),
        ("mistral3", {}),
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
        ("qwen2_vl", {"fps": 3}, {}),
        ("qwen3_vl", {}, {}),
        ("qwen3_vl", {"fps": 3, "cap_pixels_per_frame": True, "max_video_tokens": 2}, {}),
        ("glm4v", {"fps": 5}, {}),
        ("internvl", {"num_frames": 3}, {}),
        ("llava_onevision", {"num_frames": 3}, {}),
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
    [
        ("qwen2_5_vl", "image", 56 * 56, 4),
        ("qwen2_5_vl", "video", 56 * 56, 4),
        ("idefics3", "image", 32 * 32, 4),
        ("qwen3_vl", "image", 64 * 64, 4),
        ("qwen3_vl", "video", 64 * 64, 4),
        ("glm4v", "image", 56 * 56, 4),
        ("hunyuan_vl", "image", 64 * 64, 8),
    ],
)
def test_a_pixel_limit_is_applied_and_exported(tmp_path, tiny, name, kind, pixels, tokens):
    square = Image.new("RGB", (280, 280))
    content = square if kind == "image" else [square, square]
    row = dialogue("what", "a", **{f"{kind}s": [content]})
    limited = build(tiny(name), max_pixels=pixels)
    (item,) = encode_row(limited, row).media
    assert limited.media.tower_inputs(item.media)
    assert len(item.tokens) == tokens < len(encode_row(build(tiny(name)), row).media[0].tokens)
    limited.processor.save_pretrained(tmp_path)
    wanted = reference(AutoProcessor.from_pretrained(tmp_path), kind, content, **as_listed(content))
    assert torch.equal(encode_row(limited, row).input_ids, wanted["input_ids"][0])


def test_a_pixel_limit_leaves_fewer_tiles(tiny):
    row = dialogue("what", "a", image=Image.new("RGB", (300, 100)))
    tokens = [encode_row(build(tiny("internvl"), None, limit), row).media_tokens for limit in (None, 2 * 28 * 28)]
    assert tokens == [4 * (3 + 1), 4 * (2 + 1)]


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl", "glm4v", "hunyuan_vl", "internvl", "llava_onevision"])
def test_the_decoder_gets_what_the_stock_model_gives_it(tiny, name):
    """Two images and two videos of different lengths, each processed alone and then joined."""
    encoder, model = build(tiny(name)), oracle.load_model(tiny(name))
    family, backbone = encoder.family, model.model
    images = [Image.fromarray(noise_frames(1, size)[0]) for size in ((90, 40), (50, 70))]
    lengths = (4, 6) if "video" in family.modalities else ()
    videos = [[Image.fromarray(frame) for frame in noise_frames(count, (64, 48))] for count in lengths]
    # Some stock processors take only videos of one length in a call, so each video has a sample of its own.
    ours, wanted = [], []
    for video in [None, *videos]:
        mixes = not (video and name == "glm4v")  # Its stock model takes no images beside a video.
        shown = [{"type": "image", "image": image} for image in images if mixes]
        shown[1:1] = [{"type": "video", "video": video}] if video else []
        row = dialogue([*shown, {"type": "text", "text": "what"}], [{"type": "text", "text": "a"}])
        ours.append(encode_row(encoder, row))
        inputs = processed(encoder.processor, row["messages"], as_listed(video))
        with backbone.language_model.register_forward_pre_hook(lambda _, __, got: wanted.append(got), with_kwargs=True):
            model(**inputs, use_cache=False)
        assert torch.equal(ours[-1].input_ids, inputs["input_ids"][0])

    for sample, given in zip(ours, wanted, strict=True):
        stock = torch.arange(len(sample)) if given["position_ids"] is None else given["position_ids"].squeeze(-2)
        assert torch.equal(encoder.positions(sample), stock)
    for kind, modality in family.modalities.items():
        pairs = zip(ours, wanted, strict=True)
        items = [(item, given) for sample, given in pairs for item in sample.media if item.media.kind == kind]
        decoded = [encoder.media.tower_inputs(item.media) for item, _ in items]
        joined = {key: join_padded([one[key] for one in decoded], modality.concat_dim) for key in modality.inputs}
        run = getattr(type(backbone), modality.features) if isinstance(modality.features, str) else modality.features
        features = torch.cat(list(run(backbone, **joined, return_dict=True).pooler_output))
        torch.testing.assert_close(
            features, torch.cat([given["inputs_embeds"][0, item.tokens] for item, given in items])
        )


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
        ("gemma3", {"do_pan_and_scan": True}, None, "sets do_pan_and_scan=False on every call"),
        ("internvl", {"crop_to_patches": False}, None, "sets crop_to_patches=True on every call"),
        ("gemma3", None, 100, "takes every image at 42 x 42"),
        ("llava_onevision", None, 10_000, "--max-pixels does not apply"),
        ("llama", None, 10_000, "--max-pixels is for media"),
        ("llama", {"size": 3}, None, "--processor-kwargs is for media"),
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused(tiny, name, settings, pixels, message):
    with pytest.raises(UserError, match=message):
        build(tiny(name), settings, pixels)
