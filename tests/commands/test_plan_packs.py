"""`megamm plan` takes its packs from the run's data where it can, and says when it makes them up."""

import functools
import json
import shutil

import pytest
from transformers import AutoProcessor

from megamm.commands.plan.flags import parse
from megamm.commands.plan.workload import open_workload
from megamm.data.encoding.media_encoder import MediaEncoder
from megamm.errors import UserError
from tests.support.conversations import chat, noise_image, write_conversations, write_rows
from tests.support.launch import words
from tests.support.recordings import noise_frames, write_video


@pytest.fixture
def workload(tiny, tmp_path):
    def opened(*flags, model=None):
        cluster = "--gpus 2 --gpu-memory 80 --seq-length 256 --data-cache-path", tmp_path / "cache"
        return open_workload(parse(words("--hf-model", model or tiny("qwen3_vl"), *cluster, *flags)))

    return opened


def stock_sizes(model, path):
    """Each row's tokens and patches, from the stock processor."""
    processor = AutoProcessor.from_pretrained(model)
    for row in map(json.loads, path.read_text().splitlines()):
        for part in (part for turn in row["messages"] for part in turn["content"] if "image" in part):
            part["image"] = str(path.with_name(part["image"]))
        inputs = processor.apply_chat_template(row["messages"], tokenize=True, return_dict=True, return_tensors="pt")
        yield inputs["input_ids"].shape[1], len(inputs.get("pixel_values", ()))


def test_the_packs_have_the_stock_processors_sizes_and_no_media_is_decoded(workload, tiny, data, monkeypatch):
    monkeypatch.delattr(MediaEncoder, "decoded")
    planned = workload("--train-data-path", data, "--no-packing --no-shuffle --global-batch-size 12")
    expected = list(stock_sizes(tiny("qwen3_vl"), data))
    assert [(pack.work.tokens, pack.work.patches) for pack in planned.steps.timed[0]] == expected
    assert planned.steps.origin.endswith("12 of its 12 rows were read")
    assert planned.most.tokens == max(tokens for tokens, _ in expected) <= planned.micro_batch.tokens
    assert planned.busiest_media(1) == max(patches for _, patches in expected) / 4


def test_only_a_bounded_sample_is_read_and_later_rows_count_as_those(workload, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [chat("a", "b")] * 20 + [chat("a", "b", "gone.png")] * 2000)
    planned = workload("--train-data-path", path, "--no-shuffle --sample-rows 20")
    assert planned.steps.origin.endswith("20 of its 2,020 rows were read")
    assert sum(pack.work.samples for pack in planned.steps.seen) >= 1024


def test_a_mixtures_weights_are_the_shares_of_the_packs(workload, tmp_path):
    text = write_conversations(tmp_path / "text.jsonl", (0,) * 4)
    images = write_conversations(tmp_path / "images.jsonl", (1,) * 4)
    planned = workload("--train-data-path 3", text, "1", images, "--global-batch-size 8")
    assert {sum(bool(pack.media) for pack in step) for step in planned.steps.timed} == {2}


def test_bad_rows_get_the_errors_and_the_policy_of_training(workload, tmp_path):
    image = noise_image(tmp_path / "image.png", (64, 64))
    rows = [chat("a", "b", image), chat("a", "b", "gone.png"), chat("a", "b " * 300)]
    flags = "--no-shuffle --train-data-path", write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(UserError, match=r"rows\.jsonl.*gone\.png.*--on-bad-sample skip"):
        workload(*flags)
    with pytest.raises(UserError, match=r"more than --seq-length 256.*--on-long-sample"):
        workload(*flags, "--on-bad-sample skip")
    skipping = functools.partial(workload, "--on-bad-sample skip --on-long-sample skip", flags[0])
    assert all(len(pack.media) == pack.work.samples == 1 for pack in skipping(flags[1]).steps.seen)
    with pytest.raises(UserError, match="every train row that was tried is skipped"):
        skipping(write_rows(tmp_path / "bad.jsonl", rows[1:]))


def test_packs_are_made_up_with_the_reason_where_the_data_cannot_be_read(workload, tiny, data, tmp_path):
    shutil.copy(tiny("qwen3_vl") / "config.json", tmp_path)
    reasons = {
        "no data is given": workload(),
        "no data at /elsewhere/*.tar": workload("--train-data-path", data, "/elsewhere/*.tar"),
        "/elsewhere is not on this machine": workload("--data-path", data, "--media-root /elsewhere"),
        "has no tokenizer": workload("--train-data-path", data, model=tmp_path),
        "--media-share is given": workload("--train-data-path", data, "--media-share 0.2"),
        "no row is to be read": workload("--train-data-path", data, "--sample-rows 0"),
    }
    for reason, planned in reasons.items():
        assert planned.steps.is_made_up and reason in planned.steps.origin
    assert not workload("--train-data-path", data, "--valid-data-path /elsewhere").steps.is_made_up


def test_made_up_media_is_uneven_around_its_share_unless_the_spread_is_0(workload):
    uneven, even = ([pack.work.media_tokens for pack in workload(x).steps.seen] for x in ("", "--media-spread 0"))
    assert set(even) == {128} and sum(uneven) == sum(even)
    assert min(uneven) < 100 and max(uneven) > 156


def test_ranks_share_a_made_up_videos_frames_and_never_an_image(workload):
    one_sample = "--no-packing --media-spread 0"
    assert [workload(one_sample, "--video-frames 16").busiest_media(ranks) for ranks in (1, 4, 16)] == [128, 32, 16]
    assert workload(one_sample).busiest_media(4) == 128


def test_a_real_video_is_cut_as_training_cuts_it(workload, tiny, tmp_path):
    write_video(tmp_path / "a.mp4", noise_frames(8, (56, 56)), fps=2)  # four slices of four tokens
    data = write_rows(tmp_path / "rows.jsonl", [chat("a", "b") | {"video": "a.mp4"}])
    planned = workload("--train-data-path", data, "--no-packing", model=tiny("qwen2_5_vl"))
    assert [planned.busiest_media(ranks) for ranks in (4, 8, 16)] == [16, 8, 4]


@pytest.mark.parametrize(
    ("flags", "refusal"),
    [
        ("--video-frames 999", "--video-frames 999 is too many"),
        ("--sample-rows 9", "--sample-rows needs the data"),
        ("--sample-rows 9 --media-share 0.1 --data-path x", "--media-share makes packs up"),
        ("--media-spread 2", "--media-spread is 2.0"),
    ],
)
def test_a_workload_that_cannot_be_is_refused_by_name(workload, flags, refusal):
    with pytest.raises(UserError, match=refusal):
        workload(flags)
