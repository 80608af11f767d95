"""Token ids beside interleaved documents, both split, through `pretrain()`."""

import random
import re

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from tests.support import oracle
from tests.support.conversations import noise_image, write_rows
from tests.support.launch import command, train
from tests.support.layouts import cp, pp
from tests.support.parity import assert_same_steps
from tests.support.token_files import write_tokens

MOST = 30
BASE = (
    f"--on-long-sample split --seq-length {MOST} --no-shuffle --global-batch-size 2 --num-workers 0 "
    "--lr 1e-3 --lr-decay-style constant --adam-eps 1e-5 --weight-decay 0.1"
)


def words(count):
    return " ".join(random.Random(count).choices(["a", "cat", "the", "dog"], k=count))


def segments(processor, ids, images=()):
    """Takes tokens while they fit, and steps back from an image. The next segment starts with the last one taken."""
    framed = processor.tokenizer.convert_tokens_to_ids(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"])
    start, images = 0, iter(images)
    while start < len(ids) - 1:
        stop = min(start + MOST, len(ids))
        while ids[stop - 1] in framed:
            stop -= 1
        taken = torch.tensor([ids[start:stop]])
        sample = {"input_ids": taken, "mm_token_type_ids": (taken == framed[1]).long()}
        if shown := [next(images) for _ in range(ids[start:stop].count(framed[0]))]:
            sample |= processor.image_processor(shown, return_tensors="pt")
        yield oracle.with_prompt_labels(processor, sample)
        start = stop - 1


@pytest.fixture(scope="module")
def documents(tiny, tmp_path_factory):
    """The two sources, and the segments of each."""
    folder, processor = tmp_path_factory.mktemp("documents"), AutoProcessor.from_pretrained(tiny("qwen2_5_vl"))
    tokenizer = processor.tokenizer
    ids = [[*tokenizer.encode(words(count)), tokenizer.eos_token_id] for count in (50, 4, 20)]
    tokens = write_tokens(folder / "text_document", [ids[0], [], *ids[1:]])
    files = [noise_image(folder / f"{n}.png", size) for n, size in enumerate([(56, 56), (112, 56), (56, 84)])]
    texts, images = [words(12), words(20), words(3)], [Image.open(file).convert("RGB") for file in files]
    rows = write_rows(folder / "rows.jsonl", [{"images": [file.name for file in files], "texts": texts}])
    text = "".join(f"<|vision_start|><|image_pad|><|vision_end|>{text}" for text in texts) + tokenizer.eos_token
    interleaved = list(segments(processor, processor(text=text, images=images)["input_ids"][0], images))
    assert sum("pixel_values" in one for one in interleaved) > 1
    return tokens, rows, [one for document in ids for one in segments(processor, document)], interleaved


@pytest.mark.parametrize(("layout", "ranks"), [("", 2), (f"{pp(2)} {cp(2)} --streaming", 4)])
def test_segments_give_plain_hugging_faces_numbers_through_a_resume(tmp_path, tiny, documents, layout, ranks):
    model, (tokens, rows, *expected) = tiny("qwen2_5_vl"), documents
    flags = "--hf-model", model, "--train-data-path 1", tokens, 1, rows, BASE, "--no-packing --train-iters 6 --save"
    flags += tmp_path / "saved", "--save-interval 2"
    run = train(tmp_path, *flags, layout, "--exit-interval 2", ranks=ranks, record=[1, 2]).succeeded()
    streaming = "--streaming" if "--streaming" in layout else ""
    resumed = train(tmp_path, *flags, "--load", tmp_path / "saved", streaming).succeeded()
    order = [source[step % len(source)] for step in range(6) for source in expected]
    steps = oracle.train(model, order, [2] * 6, keep_gradients=[1, 2])[0]
    assert_same_steps(run, steps[:2])
    assert_same_steps(resumed, steps[2:])
    assert "text_document.bin, document 2: has no token to predict" in run.outputs[0]


@pytest.mark.parametrize("teacher", [False, True])
def test_an_epoch_has_every_segment_on_a_models_own_forward_or_with_a_teacher(tmp_path, tiny, documents, teacher):
    model, (tokens, rows, expected, interleaved) = tiny("qwen2_5_vl"), documents
    expected = expected + interleaved * teacher
    way = (rows, "--kd-ratio 0.25 --teacher-model", model) if teacher else ("--own-forward",)
    flags = "--hf-model", model, BASE, "--train-epochs 1 --lr 1e-12 --train-data-path", tokens, *way
    run = train(tmp_path, *flags, reuse=True).succeeded()
    assert sum(line["samples"] for line in run.steps) == len(expected)
    counts = [line["supervised_tokens"] for line in run.steps]
    loss = sum(line["loss"] * count for line, count in zip(run.steps, counts, strict=True)) / sum(counts)
    # A teacher that is the model, and sees the same segments, adds no divergence.
    plain = oracle.evaluate(oracle.load_model(model), expected)
    assert loss == pytest.approx(plain * (0.75 if teacher else 1), rel=1e-5)


def test_inspect_and_plan_see_the_segments(tmp_path, tiny, documents):
    tokens, rows, *expected = documents
    flags = "--hf-model", tiny("qwen2_5_vl"), BASE, "--train-iters 2 --train-data-path", tokens, rows
    (output,) = command(tmp_path, "inspect", *flags, "--all --output", tmp_path / "page.html").succeeded().outputs
    split, samples = map(int, re.search(r"1 empty, (\d+) split into (\d+) samples", output).groups())
    assert samples + 4 - split == sum(map(len, expected))
    assert "rows.jsonl, line 1, segment 2" in (tmp_path / "page.html").read_text()
    assert (
        "from the run's own data"
        in command(tmp_path, "plan", *flags, "--gpus 1 --gpu-memory 80").succeeded().outputs[0]
    )
