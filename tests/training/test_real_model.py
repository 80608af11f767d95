"""The published SmolVLM-256M and SmolVLM2-256M give the numbers of plain Hugging Face."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import load_video

from megamm.hf.hub import fetch_description
from tests.support import oracle
from tests.support.conversations import chat, noise_image, write_rows
from tests.support.launch import train
from tests.support.parity import assert_same_steps
from tests.support.recordings import write_video

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
VIDEO_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
# Tiles of 64 pixels keep this quick. The first image is cut into five.
SMALL_TILES = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}, "image_seq_len": 1}
RECIPE = "--no-shuffle --lr 1e-5 --lr-decay-style constant --adam-eps 1e-5 --weight-decay 0.1 --num-workers 0"
UNPACKED = "--no-packing --global-batch-size 2 --seq-length 64"
PACKED = "--global-batch-size 1 --seq-length 64"


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Each step has a sample with an image, then one of text. The two fit one pack, and three do not."""
    folder = tmp_path_factory.mktemp("real")
    rows = [
        chat("What is this?", "Coloured noise.", noise_image(folder / "a.png", (90, 80))),
        chat("Name the capital of France.", "It is Paris."),
        chat("Describe it.", "Dots, all over.", noise_image(folder / "b.png", (100, 40))),
        chat("What is two and two, in one word?", "That would be four, of course."),
    ]
    data = write_rows(folder / "train.jsonl", rows)
    samples = oracle.load_samples(MODEL, data, json.dumps(SMALL_TILES))
    return data, oracle.train(MODEL, samples, [2] * 3, lr=1e-5, keep_gradients=[2])[0]


@pytest.mark.parametrize(
    ("ranks", "steps", "flags"),
    [
        (1, 3, f"{PACKED} --cpu-matmul mixed"),
        (2, 2, f"{UNPACKED} --use-distributed-optimizer --cpu-matmul mixed"),
        (2, 2, f"{PACKED} --tensor-model-parallel-size 2 --cpu-matmul blas"),
        (3, 2, f"{PACKED} --tensor-model-parallel-size 3 --sequence-parallel --cpu-matmul mixed"),
        (2, 2, f"{UNPACKED} --pipeline-model-parallel-size 2 --cpu-matmul onednn"),
        (2, 2, f"{PACKED} --context-parallel-size 2 --cpu-matmul blas"),
    ],
    ids=["packed", "dp2-with-a-text-only-rank", "tp2", "tp3", "pp2", "cp2"],
)
def test_real_weights_match_plain_hf(tmp_path, case, ranks, steps, flags):
    data, expected = case
    inputs = ("--hf-model", MODEL, "--train-data-path", data, f"--processor-kwargs '{json.dumps(SMALL_TILES)}'")
    if ranks == 1:
        inputs += ("--valid-data-path", data, "--export-hf", tmp_path / "export")
    run = train(tmp_path, *inputs, RECIPE, flags, "--train-iters", steps, ranks=ranks, record=[2]).succeeded()
    assert_same_steps(run, expected[:steps])
    (run.folder / "gradients2.safetensors").unlink()
    if ranks == 1:
        assert_is_the_validated_model(tmp_path / "export", data, run.lines[-1]["valid_loss"])
        shutil.rmtree(tmp_path / "export")


def assert_is_the_validated_model(export, data, valid_loss):
    """The source is stored in bf16. No dtype and no processor setting is given here: the export must state them."""
    model = AutoModelForImageTextToText.from_pretrained(export)
    assert model.dtype == torch.float32
    assert oracle.evaluate(model, oracle.load_samples(export, data)) == pytest.approx(valid_loss, rel=1e-5)
    changed = {"config.json", "preprocessor_config.json", "processor_config.json", "model.safetensors"}
    for path in fetch_description(MODEL).iterdir():
        if path.name != "README.md":  # Other programs put it in the Hub's cache. It describes the source.
            assert ((export / path.name).read_bytes() != path.read_bytes()) == (path.name in changed), path.name


def test_the_real_video_model_matches_plain_hf_on_an_image_a_text_and_an_mp4(tmp_path, monkeypatch):
    """The oracle's processor gets the file's path, and chooses and decodes 4 of its 40 frames by itself."""
    frames = np.random.default_rng(0).integers(256, size=(40, 6, 10, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
    rows = [
        chat("What is this?", "Coloured noise.", noise_image(tmp_path / "a.png", (90, 80))),
        chat("Name the capital of France.", "It is Paris."),
        chat("What happens?", "Coloured squares flicker."),
    ]
    video = {"type": "video", "video": str(write_video(tmp_path / "a.mp4", frames))}
    rows[2]["messages"][0]["content"].insert(0, video)
    data = write_rows(tmp_path / "train.jsonl", rows)

    # transformers has a decoder for PyAV, but a processor asks only for torchcodec's, which needs the system's FFmpeg.
    def fetch_videos(paths, sample_indices_fn):
        decoded = (load_video(path, backend="pyav", sample_indices_fn=sample_indices_fn) for path in paths)
        return list(zip(*decoded, strict=True))

    processor = AutoProcessor.from_pretrained(VIDEO_MODEL, **SMALL_TILES)
    monkeypatch.setattr(type(processor.video_processor), "fetch_videos", staticmethod(fetch_videos))
    samples = [oracle.encode(processor, row["messages"]) for row in rows]
    assert samples[2]["pixel_values"].shape == (1, 4, 3, 64, 64)
    expected = oracle.train(VIDEO_MODEL, samples, [3], frozen=("vision", "language"), lr=1e-5)[0]

    settings = SMALL_TILES | {"videos_kwargs": {name: SMALL_TILES[name] for name in ("size", "max_image_size")}}
    inputs = ("--hf-model", VIDEO_MODEL, "--train-data-path", data, f"--processor-kwargs '{json.dumps(settings)}'")
    step = "--freeze vision language --global-batch-size 1 --seq-length 180 --train-iters 1"
    run = train(tmp_path, *inputs, RECIPE, step, record=[1])
    assert run.succeeded().steps[0]["samples"] == 3
    assert_same_steps(run, expected)
