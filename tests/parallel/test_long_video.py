"""Ranks share a video's frames. Each decodes only its own, and the numbers are those of plain Hugging Face."""

import copy
import functools
import itertools
import json
import os
import re

import av
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor
from transformers.video_utils import load_video

import pretrain_vlm
from benchmarks.long_video import counting_frames
from megamm.data.encoding.encoder import Encoder
from megamm.data.media import video
from megamm.data.media.video import decode_video, part_of, read_video_header
from megamm.data.sample import Media
from megamm.data.towers.video_parts import VideoSharing
from megamm.errors import BadSample
from megamm.hf.processor import load_processor
from megamm.hf.source import open_source
from tests.support import oracle
from tests.support.conversations import chat, write_rows
from tests.support.labels import dialogue, encode_row
from tests.support.launch import train
from tests.support.layouts import FSDP, FULL, SP, cp, pp, tp
from tests.support.parity import BASE, assert_same_steps
from tests.support.recordings import MPEG4, noise_frames, write_video

H264 = "libx264", {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"}
OPEN_GOP = "libx264", {"x264-params": f"{H264[1]['x264-params']}:open-gop=1"}
LARGER = {"size": {"shortest_edge": 40 * 64 * 64, "longest_edge": 80 * 64 * 64}}  # than their timestamps
UNEVEN = list(itertools.accumulate([0, *np.random.default_rng(0).choice([0.1, 0.1, 0.2, 0.7], 119)]))
FILES = {
    "b-frames.mp4": {"codec": H264},
    "open-gop.mp4": {"codec": OPEN_GOP},
    "open-gop.mkv": {"codec": OPEN_GOP},
    "mpeg4-b-frames.mp4": {"codec": ("mpeg4", {**MPEG4[1], "bf": "2"})},
    "uneven-turned.mp4": {"codec": OPEN_GOP, "times": UNEVEN, "rotation": 90},
    "fragments.mp4": {"codec": H264, "movflags": "frag_keyframe+empty_moov"},
    "hevc.mp4": {"codec": ("libx265", {"x265-params": "keyint=12:bframes=3:scenecut=0:pools=none:log-level=none"})},
    "vp9.webm": {"codec": ("libvpx-vp9", {"g": "12", "cpu-used": "8"})},
}
READ_FROM_FURTHER_BACK = {
    "sparse-key-frames.mp4": {"codec": ("libx264", {"x264-params": "keyint=60:bframes=3:scenecut=0"})},
    "one-key-frame.mp4": {"codec": ("libx264", {"x264-params": "keyint=infinite:bframes=3:scenecut=0"})},
    "intra-refresh.mp4": {"codec": ("libx264", {"x264-params": "keyint=12:intra-refresh=1:scenecut=0"})},
    "no-index.ts": {"codec": H264},
}


def with_frames(path, indices):
    class Sampler:
        fps = num_frames = 1

        def sample_frames(self, header):
            return indices

    return read_video_header(Media("video", path), Sampler())


@pytest.mark.parametrize("name", FILES | READ_FROM_FURTHER_BACK)
def test_a_part_has_the_frames_of_a_decode_from_the_start_and_seeks_to_them(tmp_path, name):
    options = (FILES | READ_FROM_FURTHER_BACK)[name]
    path = write_video(tmp_path / name, noise_frames(120, (64, 32)), **options)
    header = with_frames(path, range(110))
    with av.open(str(path)) as file:
        frames = [(frame.time, frame.to_ndarray(format="rgb24")) for frame in file.decode(video=0)]
    turns, start = options.get("rotation", 0) // 90, frames[0][0] + 0.5 / header.fps
    shown = [[picture for at, picture in frames if at <= start + time][-1] for time in header.timestamps]
    wanted = torch.from_numpy(np.rot90(np.stack(shown), turns, (1, 2)).copy()).permute(0, 3, 1, 2)
    for first in range(45, 75):  # at every place between key frames
        with counting_frames() as decoded:
            assert torch.equal(
                decode_video(Media("video", path), part_of(header, first, first + 3)), wanted[first:][:3]
            )
        assert len(decoded) < 32 or name in READ_FROM_FURTHER_BACK


def write_damaged(path, frames, at):
    write_video(path, noise_frames(frames), codec=H264)
    with av.open(str(path)) as file:
        packet = list(file.demux(video=0))[at]
        content = bytearray(path.read_bytes())
        content[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(content)
    return path


def test_damage_between_two_parts_is_found_as_in_the_whole_video(tmp_path):
    path = write_damaged(tmp_path / "a.mp4", 60, at=33)
    header = with_frames(path, [0, 25, 50, 55])
    decode_video(Media("video", path), part_of(header, 0, 2))
    for frames in (header, part_of(header, 2, 4)):
        with pytest.raises(BadSample, match="cannot be read"):
            decode_video(Media("video", path), frames)


def test_a_part_of_listed_frames_opens_only_its_own(tmp_path, monkeypatch):
    frames = tuple(Media("image", Image.fromarray(frame)) for frame in noise_frames(9))
    media, opened, decode = Media("video", frames), [], video.decode_image
    header = read_video_header(media, None)
    whole = decode_video(media, header)
    monkeypatch.setattr(video, "decode_image", lambda frame: opened.append(frame) or decode(frame))
    assert torch.equal(decode_video(media, part_of(header, 4, 6)), whole[4:6]) and len(opened) == 2


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2_vl", {"cap_pixels_per_frame": True, "max_video_tokens": 24}),
        ("qwen2_5_vl", {}),
        ("qwen3_vl", {"size": {"shortest_edge": 32 * 32, "longest_edge": 12 * 64 * 64}}),
        ("glm4v", {}),
        ("smolvlm", {}),
        ("internvl", {}),
        ("llava_onevision", {}),
        ("qwen2_5_omni", {"size": {"shortest_edge": 32 * 32, "longest_edge": 64 * 64}}),
        ("qwen3_omni_moe", {"size": {"shortest_edge": 32 * 32, "longest_edge": 64 * 64}}),
    ],
)
@torch.no_grad()
def test_a_videos_parts_have_the_features_of_the_whole(tiny, name, settings):
    """An odd number of frames, whose size in some families follows from that number."""
    source = open_source(str(tiny(name)))
    encoder = Encoder(load_processor(source, {"videos_kwargs": settings}, None), source.family, source.skeleton)
    frames = [Image.fromarray(frame) for frame in noise_frames(11, (150, 130))]
    (item,) = encode_row(encoder, dialogue("what", "a", videos=[frames])).media
    backbone = oracle.load_model(tiny(name)).get_submodule(source.family.backbone)
    tower = source.family.modalities["video"].features

    def features(inputs):
        run = getattr(backbone, tower) if isinstance(tower, str) else functools.partial(tower, backbone)
        output = run(**inputs, return_dict=True)
        streams = (output.pooler_output, *(getattr(output, "deepstack_features", None) or ()))
        return torch.cat([torch.cat([x.reshape(-1, x.shape[-1]) for x in stream]) for stream in streams], 1)

    whole = features(encoder.media.tower_inputs(item.media))
    for ranks in (4, 6):  # Of six, the last has a single frame in some families.
        parts = VideoSharing(1, ranks).parts(item, source.family)
        found = [
            features(encoder.media.part_inputs(item.media, x.slices, None, encoder.media.plan(item.media)))
            for x in parts
        ]
        assert len(parts) == ranks and [len(x) for x in found] == [part.features for part in parts]
        torch.testing.assert_close(torch.cat(found), whole)
    assert not VideoSharing(16 * len(whole), 4).parts(item, source.family)


def video_rows(folder, model, frames, options):
    """Returns a file of a long video, text and a short video, and the same rows from the stock processor."""
    rows, samples, processor = [], [], AutoProcessor.from_pretrained(model)
    for row, count in enumerate((frames, 0, 20, 0)):
        messages, settings = chat("what runs", "a dog " * (row + 1))["messages"], {}
        rows.append({"messages": copy.deepcopy(messages)})
        if count:
            path = write_video(folder / f"{row}.mp4", noise_frames(count, (64, 48), row), codec=OPEN_GOP)
            pictures, metadata = load_video(str(path), backend="pyav")
            rows[-1]["video"], settings = path.name, {"video_metadata": [metadata], "do_sample_frames": True, **options}
            messages[0]["content"].insert(0, {"type": "video", "video": pictures})
        samples.append(oracle.encode(processor, messages, **settings))
    return write_rows(folder / "videos.jsonl", rows), samples


def flags_for(model, samples, options):
    length = max(sample["input_ids"].shape[1] for sample in samples)
    settings = json.dumps({"videos_kwargs": options})
    return "--hf-model", model, BASE, f"--no-packing --seq-length {length} --processor-kwargs '{settings}'"


def assert_shared_like_plain_hf(train, folder, model, flags, ranks, options=LARGER, frames=120, frozen=()):
    """Two steps of the same four rows. `train` is `launch.train` with its folder given."""
    data, samples = video_rows(folder, model, frames, options)
    inputs = *flags_for(model, samples, options), "--train-iters 2 --train-data-path", data
    run = train(*inputs, flags, ranks=ranks, record=(1, 2), main=main_counting_frames).succeeded()
    assert_same_steps(run, oracle.train(model, 2 * samples, [4, 4], frozen=frozen)[0])
    assert all(decodes_of(run)), "a rank decoded no part"
    return decodes_of(run)


def main_counting_frames(*args, **hooks):
    """Prints the frames that each decode of the long video takes, and those that its codec had to give."""
    stock = video._shown

    def counted(container, stream, header):
        before = len(decoded)
        yield from stock(container, stream, header)
        if header.total_num_frames > 20:
            os.write(1, f"took {list(header.frames_indices)} of {len(decoded) - before}\n".encode())

    video._shown = counted
    with counting_frames() as decoded:
        pretrain_vlm.main(*args, **hooks)


def decodes_of(run):
    """Returns, for each rank, the frames taken and the number decoded, each time that it read the long video."""
    found = (re.findall(r"took (\[.*\]) of (\d+)", output) for output in run.outputs)
    return [[(json.loads(taken), int(count)) for taken, count in decodes] for decodes in found]


@pytest.fixture
def shared(tmp_path):
    return functools.partial(assert_shared_like_plain_hf, functools.partial(train, tmp_path), tmp_path)


def test_each_rank_of_a_ring_decodes_a_quarter_of_a_video(shared, tiny):
    of_ranks = shared(tiny("qwen3_vl"), f"{cp(2, 'p2p')} {tp(2)} {SP} {FULL}", ranks=4, frames=200)
    first_step = sorted(decodes[0] for decodes in of_ranks)
    assert [frame for taken, _ in first_step for frame in taken] == np.linspace(0, 199, 40).round().tolist()
    assert all(len(taken) == 10 and count <= 200 / 4 + 2 * 12 for taken, count in first_step)
    assert [len(decodes) for decodes in of_ranks] == [2] * 4


def test_the_rings_of_all_pipeline_stages_share_a_video(shared, tiny):
    flags = f"{cp(2, 'p2p')} {pp(2)} --tower-memory 0"
    of_ranks = shared(tiny("qwen2_5_vl"), flags, ranks=4, options={"fps": 2}, frames=200)
    assert [[len(taken) for taken, _ in decodes] for decodes in of_ranks] == [[10, 10]] * 4


def test_each_part_of_a_video_is_cached_where_it_was_encoded(shared, tmp_path, tiny):
    flags = f"--freeze vision --tower-cache-gib 1 --data-cache-path {tmp_path}"
    of_ranks = shared(tiny("llava_onevision"), flags, ranks=2, options={"fps": 1}, frozen=("vision",))
    assert [[len(taken) for taken, _ in decodes] for decodes in of_ranks] == [[6], [6]]


@pytest.mark.parametrize(
    ("name", "flags", "options"),
    [("internvl", f"{FSDP} {cp(2)}", {"num_frames": 10}), ("qwen2_5_vl", cp(2, "a2a"), {"fps": 2})],
)
def test_layouts(shared, tiny, name, flags, options):
    shared(tiny(name), flags, ranks=2, options=options)


def test_damage_that_one_rank_meets_stops_all_or_is_skipped_by_all(tmp_path, tiny):
    model, damaged = tiny("qwen3_vl"), write_damaged(tmp_path / "damaged.mp4", 120, at=100)
    good, samples = video_rows(tmp_path, model, 120, LARGER)
    rows = [json.loads(line) for line in good.read_text().splitlines()]
    data = write_rows(tmp_path / "rows.jsonl", [rows[0] | {"video": damaged.name}, *rows])
    steps = f"--train-iters 1 --global-batch-size 5 {cp(2, 'p2p')}"
    flags = *flags_for(model, samples, LARGER), steps, "--train-data-path", data
    train(tmp_path, *flags, ranks=2).refused("damaged.mp4", "cannot be read")
    run = train(tmp_path, *flags, "--on-bad-sample skip", ranks=2, record=[1], main=main_counting_frames).succeeded()
    assert_same_steps(run, oracle.train(model, samples, [4])[0])
    assert sorted(map(len, decodes_of(run))) == [1, 2]  # The damaged video's first half was decoded without a fault.
