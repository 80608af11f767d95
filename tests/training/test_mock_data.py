"""--mock-data: rows that need no file, fit any model, and train as the same rows would from a file."""

import itertools

import pytest

from megamm.commands.main import main
from megamm.commands.plan.flags import parse
from megamm.commands.plan.workload import open_workload
from megamm.errors import UserError
from megamm.flags.parser import parse_flags
from megamm.flags.rules import check_flags
from megamm.training.setup.mock_data import mock_datasets
from megamm.training.setup.recipe import read_recipe
from tests.support.conversations import write_rows
from tests.support.launch import train, words
from tests.support.parity import BASE, STEPS, assert_same_steps, expect


def opened(model, flags=""):
    check_flags(config := parse_flags(words("--hf-model", model, "--mock-data", BASE, flags)))
    recipe = read_recipe(config)
    return recipe.objective.encoder(), mock_datasets(recipe.config, recipe.objective)


def first_rows(dataset, count):
    return [dataset.unparsed(row)[0] for row in range(count)]


@pytest.mark.parametrize(
    ("name", "flags", "sees"),
    [("qwen3_vl", "", True), ("smolvlm", "", True), ("llama", "", False), ("llava", "--own-forward", True)],
)
def test_rows_fit_the_length_and_have_images_where_the_model_takes_them(tiny, name, flags, sees):
    encoder, (train_set, _) = opened(tiny(name), flags)
    samples = [train_set[row] for row in range(40)]
    encoded = [encoder.encode(sample) for sample in samples]
    assert max(map(len, encoded)) <= 140 and len(set(map(len, encoded))) > 10
    assert not any(one.notice or sample.unread for one, sample in zip(encoded, samples, strict=True))
    images = [item.source for sample in samples for item in sample.media]
    assert 20 < len(set(images)) == len(images) < 40 if sees else not images
    assert len({len(image) // 100 for image in images}) > 1 or not sees


def test_rows_follow_from_the_seed_and_the_split_sizes_the_held_out_sets(tiny):
    first, again, other = (opened(tiny("qwen3_vl"), f"--split 949,50,1 --seed {seed}")[1] for seed in (1, 1, 2))
    assert list(map(len, first)) == [1_000_000, 500, 10]
    assert first_rows(first[0], 5) == first_rows(again[0], 5)
    for one, another in itertools.combinations([*first, other[0]], 2):
        assert first_rows(one, 5) != first_rows(another, 5)
    assert opened(tiny("qwen3_vl"), "--split 100,0,0")[1][1:] == [None, None]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data-path a", "--mock-data cannot be combined with --data-path"),
        ("--valid-data-path a", "--mock-data cannot be combined with --valid-data-path"),
        ("--prompt what", "--mock-data cannot be combined with --prompt"),
        ("--teacher-logits a", "--teacher-logits cannot be combined with --mock-data"),
        ("--task preference", "--mock-data does not apply to --task preference"),
        ("--task classification", "--mock-data does not apply to --task classification"),
        ("--seq-length 8", r"--mock-data needs a --seq-length of \d+ or more"),
    ],
)
def test_what_mock_data_cannot_serve_is_refused_by_name(tiny, flags, message):
    with pytest.raises(UserError, match=message):
        opened(tiny("qwen3_vl"), flags)


def test_inspect_and_plan_read_the_mock_rows(tiny, tmp_path):
    inputs = ("--hf-model", tiny("qwen3_vl"), "--mock-data --seq-length 140")
    planned = open_workload(parse(words(*inputs, "--gpus 2 --gpu-memory 80 --sample-rows 16")))
    assert "16 of its 1,000,000 rows" in planned.steps.origin and planned.most.patches
    main(words("inspect", *inputs, "--num-workers 0 --split 1 --output", page := tmp_path / "page.html"))
    assert "mock train data" in page.read_text() and "data:image/jpeg" in page.read_text()


def test_a_mock_run_is_plain_hfs_and_resumes_in_another_layout(tiny, tmp_path):
    model, rows = tiny("qwen3_vl"), first_rows(opened(tiny("qwen3_vl"))[1][0], 4 * STEPS)
    for number, row in enumerate(rows):
        for message in row["messages"]:
            message["content"] = [{"type": "text", "text": message["content"]}]
        for image in row.pop("images"):
            (tmp_path / f"{number}.jpg").write_bytes(image["bytes"])
            row["messages"][0]["content"].insert(0, {"type": "image", "image": f"{number}.jpg"})
    expected, _ = expect(model, write_rows(tmp_path / "rows.jsonl", rows), (4,) * STEPS)

    flags = ("--hf-model", model, "--mock-data --no-packing --split 999,1", BASE, "--save", tmp_path / "saved")
    first = train(tmp_path, *flags, "--exit-interval 1 --num-workers 1", record=[1]).succeeded()
    assert "THE DATA IS MOCK" in first.outputs[0]
    assert_same_steps(first, expected[:1])
    rest = train(tmp_path, *flags, "--pipeline-model-parallel-size 2 --load", tmp_path / "saved", ranks=2).succeeded()
    assert [line["loss"] for line in rest.steps] == pytest.approx([x.loss for x in expected[1:]], rel=1e-5)
    assert any("valid_loss" in line for line in rest.lines)
