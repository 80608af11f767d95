"""Video, skipping, truncation and mixtures in real runs, against plain Hugging Face."""

import json

import pytest
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import load_video

from tests.support import oracle
from tests.support.conversations import chat, noise_image, write_conversations, write_rows
from tests.support.launch import train
from tests.support.parity import BASE, STEPS, assert_same_steps
from tests.support.recordings import noise_frames, write_video

ALL_STEPS = range(1, STEPS + 1)


def video_rows(folder, processor, **sampling):
    """Rates that differ give each video its own spacing in time."""
    rows, samples = [], []
    image = noise_image(folder / "still.png", (60, 90))
    for row, (frames, fps) in enumerate([(30, 10), (0, 0), (7, 3), (0, 0), (5, 24), (0, 0), (0, 0), (0, 0)]):
        messages, settings = chat("what runs", "a dog " * (row + 1), *[image] * (row in (2, 5)))["messages"], {}
        if frames:
            path = write_video(folder / f"{row}.mp4", noise_frames(frames, (64 + 8 * row, 48), row), fps)
            messages[0]["content"].insert(0, {"type": "video", "video": str(path)})
        rows.append(json.loads(json.dumps({"messages": messages})))
        for part in messages[0]["content"]:
            if part["type"] == "video":
                part["video"], metadata = load_video(part["video"], backend="pyav")
                settings = {"video_metadata": [metadata], **sampling}
            elif part["type"] == "image":
                part["image"] = Image.open(image)
        samples.append(oracle.encode(processor, messages, **settings))
    return write_rows(folder / "videos.jsonl", rows), samples


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, "--num-workers 2"),
        (2, "--use-torch-fsdp2 --no-packing"),
        (4, "--tensor-model-parallel-size 2 --sequence-parallel --context-parallel-size 2"),
    ],
)
def test_video_trains_as_in_plain_hf(tmp_path, tiny, ranks, flags):
    model = tiny("qwen2_5_vl")
    data, samples = video_rows(tmp_path, AutoProcessor.from_pretrained(model), fps=2)
    assert len({float(sample["second_per_grid_ts"]) for sample in samples if "second_per_grid_ts" in sample}) == 3
    run = train(tmp_path, "--hf-model", model, "--train-data-path", data, BASE, flags, ranks=ranks, record=ALL_STEPS)
    assert_same_steps(run, oracle.train(model, samples, [line["samples"] for line in run.succeeded().steps])[0])


def test_video_as_timestamped_tiles_trains_as_in_plain_hf(tmp_path, tiny):
    model, paths = tiny("smolvlm"), [write_video(tmp_path / f"{n}.mp4", noise_frames(n), 5) for n in (9, 22)]
    rows, samples = [], []
    for path in paths:
        messages, (video, metadata) = chat("what runs", "a dog")["messages"], load_video(str(path), backend="pyav")
        rows.append({"messages": json.loads(json.dumps(messages)), "video": path.name})
        messages[0]["content"].insert(0, {"type": "video", "video": video})
        samples.append(oracle.encode(AutoProcessor.from_pretrained(model), messages, video_metadata=[metadata]))
    inputs = ("--hf-model", model, "--train-data-path", write_rows(tmp_path / "videos.jsonl", rows))
    run = train(tmp_path, *inputs, BASE, "--seq-length 400 --global-batch-size 1", record=ALL_STEPS).succeeded()
    assert_same_steps(run, oracle.train(model, samples, [line["samples"] for line in run.steps])[0])


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "--num-workers 2"),
        (2, "--use-torch-fsdp2"),
        (4, "--context-parallel-size 2 --pipeline-model-parallel-size 2"),
    ],
)
def test_skipping_gives_the_numbers_of_the_remaining_samples_in_every_layout(tmp_path, tiny, ranks, layout):
    """Rows that cannot be measured give up their place. One that fails to decode leaves its place empty."""
    model, good = tiny("qwen2_5_vl"), write_conversations(tmp_path / "good.jsonl", (1, 0, 2, 1, 0, 1, 0))
    half = noise_image(tmp_path / "half.jpg", (90, 90))
    half.write_bytes(half.read_bytes()[:2000])
    lines = good.read_text().splitlines()
    lines[1:1] = ["{cut off", json.dumps(chat("what", "a cat " * 100))]
    lines[5:5] = [json.dumps(chat("what", "a dog", half))]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(lines))
    flags = "--no-packing --on-bad-sample skip --on-long-sample skip"
    run = train(tmp_path, "--hf-model", model, "--train-data-path", data, BASE, flags, layout, ranks=ranks, record=[1])
    expected, _ = oracle.train(model, oracle.load_samples(model, good), [3, 4, 3, 4], keep_gradients=[1])
    assert_same_steps(run.succeeded(), expected)
    assert [line["skipped_rows"] for line in run.steps] == [3, 3, 6, 6]
    listed = [json.loads(line) for line in (run.folder / "skipped-samples.jsonl").read_text().splitlines()]
    assert [line["row"] for line in listed] == [f"{data}, line {number}" for number in (2, 3, 6)]
    for line, cause in zip(listed, ["not valid JSON", "more than --seq-length", "half.jpg"], strict=True):
        assert cause in line["cause"]


def test_a_step_of_only_skipped_samples_has_no_loss_and_says_so(tmp_path, tiny):
    half = noise_image(tmp_path / "half.jpg", (90, 90))
    half.write_bytes(half.read_bytes()[:2000])
    data = write_rows(tmp_path / "rows.jsonl", [chat("what", "a cat"), chat("what", "a dog", half)])
    flags = "--no-packing --global-batch-size 1 --on-bad-sample skip"
    run = train(tmp_path, "--hf-model", tiny("llava"), "--train-data-path", data, BASE, flags).succeeded()
    first, empty, third, _ = run.steps
    assert (empty["loss"], empty["grad_norm"], empty["samples"]) == (None, 0, 0)
    assert 0 < third["loss"] < first["loss"]
    assert "step 2/4 | no loss: every sample of this step was skipped" in run.outputs[0]


def test_truncation_trains_on_what_fits_and_lists_what_it_cut(tmp_path, tiny):
    model, image = tiny("qwen2_5_vl"), noise_image(tmp_path / "a.png", (140, 140))
    first = chat("what", "a cat")["messages"]
    inside_an_image = {"messages": first + chat("what", "a dog", image)["messages"]}
    data = write_rows(tmp_path / "rows.jsonl", [chat("what", "a cat " * 40), inside_an_image, chat("a " * 60, "a")])
    flags = "--seq-length 40 --no-packing --global-batch-size 2 --on-long-sample truncate --skipped-file"
    run = train(tmp_path, "--hf-model", model, "--train-data-path", data, BASE, flags, tmp_path / "cut", record=[1])
    processor = AutoProcessor.from_pretrained(model)
    long, short = (oracle.encode(processor, messages) for messages in (chat("what", "a cat " * 40)["messages"], first))
    samples = [{name: value[:, :stop] for name, value in one.items()} for one, stop in ((long, 40), (short, -1))]
    assert_same_steps(run.succeeded(), oracle.train(model, samples, [2] * STEPS, keep_gradients=[1])[0])
    actions = [json.loads(line)["action"] for line in (tmp_path / "cut").read_text().splitlines()]
    assert actions == ["truncated", "truncated", "skipped"]
    assert (run.steps[0]["truncated_rows"], run.steps[0]["skipped_rows"]) == (2, 1)


@pytest.mark.parametrize("weights", [None, (3, 1)])
def test_a_mixture_follows_its_weights_and_reports_validation_loss_by_source(tmp_path, tiny, weights):
    model = tiny("qwen2_5_vl")
    a, b = (
        write_conversations(tmp_path / f"{n}.jsonl", shown, n) for n, shown in (("a", (1, 0, 2, 0, 1)), ("b", (0, 1)))
    )
    valid = (a, b) if weights is None else (weights[0], a, weights[1], b)
    inputs = ("--hf-model", model, "--train-data-path", 3, a, 1, b, "--valid-data-path", *valid)
    layout = "--pipeline-model-parallel-size 2" if weights else ""
    run = train(tmp_path, *inputs, BASE, "--no-packing --export-hf", tmp_path / "out", layout, ranks=2).succeeded()
    ours, theirs = (oracle.load_samples(model, path) for path in (a, b))
    order = [one for step in range(STEPS) for one in (*(ours * 3)[3 * step : 3 * step + 3], theirs[step % 2])]
    assert_same_steps(run, oracle.train(model, order, [4] * STEPS, keep_gradients=[])[0])
    trained = AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    first, second = oracle.evaluate(trained, ours), oracle.evaluate(trained, theirs)
    whole = 0.75 * first + 0.25 * second if weights else oracle.evaluate(trained, ours + theirs)
    wanted = {"iteration": STEPS, "valid_loss": whole, "valid_loss/a.jsonl": first, "valid_loss/b.jsonl": second}
    assert run.lines[-1] == pytest.approx(wanted, rel=1e-5)


def test_a_mixture_with_skipped_rows_resumes_in_another_layout(tmp_path, tiny, data):
    other = write_rows(tmp_path / "other.jsonl", [{"text": "the cat " * words} for words in range(30)])
    flags = ("--hf-model", tiny("llava"), "--train-data-path", 1, data, 2, other, BASE.replace("--no-shuffle", ""))
    flags += ("--on-bad-sample skip --save-interval 2 --save", tmp_path / "saved")
    whole = train(tmp_path, *flags).succeeded().steps
    again = ("--load", tmp_path / "saved", "--ckpt-step 2 --save", tmp_path / "again")
    resumed = train(tmp_path, *flags, *again, ranks=2).succeeded().steps
    assert whole[-1]["skipped_rows"] > whole[0]["skipped_rows"] > 0
    for line, wanted in zip(resumed, whole[2:], strict=True):
        assert all(line[key] == wanted[key] for key in ("samples", "tokens", "skipped_rows"))
        assert line["loss"] == pytest.approx(wanted["loss"], rel=1e-5)
