"""What the ranks are handed, and what it costs to get there."""

import functools
import itertools
import json
import pickle
import random
import re
import zlib
from collections import Counter

import pytest
import torch

from megamm.data.encoding.rows import encode_groups, encode_rows
from megamm.data.loader import lengths
from megamm.data.loader.loader import Loader
from megamm.data.loader.skipped_rows import Policy
from megamm.data.loader.workers import Workers
from megamm.data.setup import DataSetup
from megamm.data.sources.dataset import dataset_of_rows
from megamm.data.sources.formats.locate import Locator
from megamm.data.stream.mixture import StepShape
from megamm.data.stream.packs import StreamOptions
from megamm.parallel.agreement import AgreedError
from megamm.parallel.layout import Axis, Layout
from tests.support.conversations import noise_image, write_rows
from tests.support.labels import dialogue
from tests.support.launch import launch, train
from tests.support.loading import long_documents, main_counting_encodings, read_in_changing_layouts


def test_no_ranks_workers_or_resume_point_lose_or_repeat_a_sample(tmp_path, tiny):
    chance, half = random.Random(0), noise_image(tmp_path / "half.jpg", (90, 90))
    half.write_bytes(half.read_bytes()[:2000])
    rows = [{"text": f"#{row}#" + " cat" * chance.randint(0, 40)} for row in range(130)]
    rows[3], rows[50]["image"], rows[70]["text"] = {"unknown": 1}, "half.jpg", "#70#" + " cat" * 99
    a, b = (str(write_rows(tmp_path / name, part)) for name, part in (("a", rows[:120]), ("b", rows[120:])))
    long = str(write_rows(tmp_path / "long", long_documents()))
    cases = {"epochs": [a, b], "iterations": [a, b], "mixture": ["2", a, "1", b], "split": [b, long]}
    run = launch(functools.partial(read_in_changing_layouts, tiny("llava"), cases), tmp_path, ranks=3).succeeded()
    results = json.loads((run.folder / "results0.json").read_text())
    for name, (alone, *others) in results.items():
        assert others == [alone] * 3, name
    (steps, state), usable = results["epochs"][0], sorted(set(range(130)) - {3, 50, 70})
    first_epoch = next(n for n, total in enumerate(itertools.accumulate(map(len, steps)), 1) if total >= len(usable))
    assert sorted(itertools.chain(*steps[:first_epoch])) == usable
    assert state["rows"]["skipped"] >= 3


def test_a_row_is_encoded_once_an_epoch_for_all_the_ranks_that_share_it(tmp_path, tiny):
    """The first epoch keeps what was measured. The second encodes each row for its step."""
    image = noise_image(tmp_path / "a.png", (56, 56)).name
    data = write_rows(tmp_path / "rows.jsonl", [{"image": image, "caption": f"#{row}#"} for row in range(12)])
    flags = "--seq-length 64 --no-packing --global-batch-size 6 --train-iters 4 --lr 1e-3 --num-workers 0 "
    flags += "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --context-parallel-size 2"
    inputs = ("--hf-model", tiny("qwen2_5_vl"), "--teacher-model", tiny("qwen2_5_vl"), "--train-data-path", data)
    run = train(tmp_path, *inputs, flags, ranks=8, main=main_counting_encodings).succeeded()
    assert [line["samples"] for line in run.steps] == [6] * 4
    calls = Counter(re.findall(r"(model|teacher|positions) of row (\d+)", "".join(run.outputs)))
    wanted = {"model": 2, "teacher": 2, "positions": 4}
    assert calls == {(what, str(row)): count for what, count in wanted.items() for row in range(12)}


class CountedRows(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


@pytest.fixture
def load(encoder, group):
    def build(rows, policy=Policy(), stored=None, packs=1, **options):  # noqa: B008
        setup = DataSetup({"train": dataset_of_rows(rows, "rows", Locator())}, encoder(), 64, "token", torch.float32)
        shape = StepShape(packs, 1, whole_epochs=stored is not None)
        loader = Loader("train", Workers(setup, 0), StreamOptions(64, **options), shape, group, policy, stored)
        loader.begin(Layout(), 1000)
        return loader

    return build


def test_the_first_step_and_a_resumed_one_read_one_window(load):
    rows = CountedRows([{"text": "the cat " * 20}] * 500_000)
    loader = load(rows)
    loader.start_step(True)
    assert rows.reads == 1024
    state = loader.state()
    state["streams"][0] |= {"epoch": 2, "window": 300}
    (loader := load(rows)).restore(state)
    loader.begin(Layout(), 1, loader.position)
    loader.start_step(True)
    assert rows.reads == 2 * 1024


def test_rows_beyond_the_bound_on_memory_are_encoded_again_for_their_step(load, monkeypatch):
    monkeypatch.setattr(lengths, "_KEPT_TOKENS", 2 * 10)
    rows = CountedRows([{"text": "the cat"}, {"text": "the cat " * 20}])
    loader = load(rows, packs=2, packing=False)
    loader.start_step(True)
    assert (loader.work.samples, rows.reads) == (2, 3)


def test_an_encoded_row_travels_without_its_inline_media(tmp_path, load):
    content = noise_image(tmp_path / "a.png", (112, 112)).read_bytes()
    setup = load([{"image": content, "caption": "the cat"}])._workers.setup
    encoded = encode_rows(setup, "train", {0: len(encode_groups(setup, "train", 0)[0][0])})[0]
    assert len(pickle.dumps(encoded)) + len(zlib.decompress(encoded.content)) < len(content) / 5


@pytest.mark.parametrize("size", [(112, 56), (56, 56), None], ids=["turned", "smaller", "gone"])
def test_media_that_changes_after_its_row_was_kept_is_skipped_once_and_measured_again(tmp_path, load, size):
    image = noise_image(tmp_path / "a.png", (56, 112))
    rows = [{"text": "the cat"}, {"image": image, "caption": "the cat"}]
    loader = load(rows, Policy(skip_bad=True), shuffle=False, packing=False)
    samples = []
    for step in range(4):
        loader.start_step(True)
        samples.append(loader.work.samples)
        if step == 0 and size:
            noise_image(image, size)
        elif step == 0:
            image.unlink()
    assert samples == [1, 0, 1, 1]
    assert loader.packs == ([(1,)] if size else [(0,)])


def test_a_providers_row_whose_text_differs_from_read_to_read_is_not_given_another_reads_image(tmp_path, load):
    image, captions = noise_image(tmp_path / "a.png", (56, 56)), itertools.cycle(["a cat", "a dog"])

    class Augmented(list):
        def __getitem__(self, index):
            return {"image": image, "caption": next(captions)}

    with pytest.raises(AgreedError, match="item 0: has other text or media sizes than when it was measured"):
        load(Augmented([None])).start_step(True)


def test_a_rank_decodes_only_the_media_that_it_encodes(tmp_path, encoder, load, monkeypatch):
    rows = [dialogue("what", "a", image=noise_image(tmp_path / f"{row}.png", (56, 56))) for row in range(4)]
    decoded, decode = [], encoder().media.decoded
    monkeypatch.setattr(encoder().media, "decoded", lambda x, *size: decoded.append(x.source.stem) or decode(x, *size))
    loader = load(rows, packs=4, packing=False)
    loader.shape = StepShape(4, 4, whole_epochs=False)
    loader.begin(Layout(pp=Axis(1, 2)), 1)
    loader.start_step(True)
    assert not decoded
    for tp, cp in itertools.product(range(2), repeat=2):
        loader.begin(Layout(tp=Axis(tp, 2), cp=Axis(cp, 2)), 1)
        loader.start_step(True)
    assert sorted(decoded) == ["0", "1", "2", "3"]


def test_ranks_get_packs_of_equal_cost(load):
    rows = [{"text": "cat" + " cat" * words} for words in (40, 1, 40, 1)]
    for rank in range(2):
        loader = load(rows, packs=4, shuffle=False, packing=False)
        loader.begin(Layout(dp=Axis(rank, 2)), 1)
        loader.start_step(True)
        assert loader.work.tokens == len(encode_groups(loader._workers.setup, "train", 0)[0][0]) * 2 - 39


def test_a_pass_over_lengths_is_kept_until_the_media_changes(tmp_path, load):
    image, stored = noise_image(tmp_path / "a.png", (56, 56)), tmp_path / "lengths"
    rows = CountedRows([{"image": image, "caption": "the cat"}] * 600)
    steps, rows.reads = load(rows, stored=stored).count_steps(1), 0
    assert (load(rows, stored=stored).count_steps(1), rows.reads) == (steps, 256)
    noise_image(image, (112, 112))
    loader = load(rows, stored=stored)
    assert loader.count_steps(1) > 2 * steps
    noise_image(image, (56, 56))
    with pytest.raises(AgreedError, match="when it was measured"):
        loader.start_step(True)
    assert not stored.exists()


def test_a_run_with_stored_lengths_gives_the_notice_of_a_rare_field(tmp_path, load):
    rows = [{"text": "the cat"}] * 600
    rows[1] = {"text": "the cat", "score": 3}  # No spot check falls on it.
    for _ in range(2):
        said = []
        load(rows, Policy(say=said.append), stored=tmp_path / "lengths").count_steps(1)
        assert [line.startswith("notice: `score` is not read") for line in said] == [True]


def run(loader, steps):
    for _ in range(steps):
        loader.start_step(True)
    return loader.skipped_rows.counts


GOOD, BAD, LONG = {"text": "the cat"}, {"text": ""}, {"text": "cat " * 99}


def test_each_policy_covers_only_its_own_rows(load):
    with pytest.raises(AgreedError, match=r"item 1: has no .*--on-bad-sample skip"):
        run(load([GOOD, BAD, LONG], Policy(skip_long=True)), 1)
    with pytest.raises(AgreedError, match=r"item 2: has \d+ tokens .*--on-long-sample skip"):
        run(load([GOOD, BAD, LONG], Policy(skip_bad=True)), 1)


def test_a_few_bad_rows_of_a_small_set_are_listed_once_however_many_epochs_pass(load):
    listed = []
    policy = Policy(True, True, list_rows=lambda name, findings: listed.extend(finding.row for finding in findings))
    assert run(load([GOOD, BAD, LONG], policy), 30) == (90, 60, 0)
    assert sorted(listed) == [1, 2]


def test_too_many_skipped_rows_end_the_run(tmp_path, load):
    rows = [GOOD] * 100 + [BAD] * 21
    with pytest.raises(AgreedError, match=r"21 of the 121 train rows .* --max-skipped-fraction 0\.1"):
        run(load(rows, Policy(skip_bad=True)), 1)
    assert run(load(rows, Policy(skip_bad=True, max_skipped=0.2)), 1).skipped == 21
    with pytest.raises(AgreedError, match="every train row that was tried is skipped, such as rows, item 0"):
        run(load([BAD], Policy(skip_bad=True)), 1)
    half = noise_image(tmp_path / "a.jpg", (56, 56)).read_bytes()[:1000]
    with pytest.raises(AgreedError, match="every sample of 10 steps in a row"):
        run(load([{"image": half, "caption": "a"}], Policy(skip_bad=True)), 10)
