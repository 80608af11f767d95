"""Other trainers' mixtures. What each should give is restated from that trainer's dataset class."""

import json
import math
from pathlib import Path

import pytest
import webdataset
import yaml

from megamm.data.stream.mixture import Mixture, StepShape
from megamm.data.stream.packs import StreamOptions
from megamm.errors import UserError
from tests.support.conversations import write_rows
from tests.support.reading import contents, open_data, texts

A, B = [f"a{row}" for row in range(10)], [f"b{row}" for row in range(7)]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lists").mkdir()
    for name, captions in {"a": A, "b": B}.items():
        write_rows(Path(f"{name}.jsonl"), [{"image": "x.png", "caption": caption} for caption in captions])


def listed(content, name="mix.yaml"):
    path = Path("lists", name)
    path.write_text(json.dumps(content, indent=2) if name.endswith("json") else yaml.safe_dump(content))
    return path


def internvl(**repeats):
    entries = {
        name: {"root": f"{name}-images/", "annotation": f"{name}.jsonl", "data_augment": False, "repeat_time": times}
        for name, times in repeats.items()
    }
    return listed(entries, "meta.json")


def test_internvl_repeats_a_file_or_takes_its_first_share_and_finds_media_at_its_root(capsys):
    dataset = open_data(internvl(a=0.35, b=2))
    assert texts(dataset) == A[: int(10 * 0.35)] + B * 2
    assert {row[0] for row in contents(dataset)} == {Path("a-images/x.png"), Path("b-images/x.png")}
    assert ([source.name for source in dataset.sources], dataset.weights) == (["a", "b"], None)
    assert (dataset.where(len(dataset) - 1), capsys.readouterr().err) == ("b.jsonl, line 7", "")
    assert contents(open_data(internvl(a=1), media_root=Path("/m")))[0][0] == Path("/m/a-images/x.png")
    assert len({open_data(internvl(a=times)).describe()[0]["digest"] for times in (0.5, 1, 2)}) == 3


def test_a_repeated_row_stays_in_its_split_and_is_validated_once():
    train, valid = map(texts, open_data(internvl(a=3)).split([7, 3]))
    plain_train, plain_valid = map(texts, open_data("a.jsonl").split([7, 3]))
    assert (train, valid) == (plain_train * 3, plain_valid)


def llava(strategy):
    return listed({"datasets": [{"json_path": "b.jsonl", "sampling_strategy": strategy}, {"json_path": "a.jsonl"}]})


@pytest.mark.parametrize(
    ("strategy", "wanted"),
    [("all", B), ("first:2", B[:2]), ("end:3", B[-3:]), ("first:20%", B[: math.ceil(1.4)]), ("end:99", B)],
)
def test_llava_takes_rows_by_each_strategy(strategy, wanted):
    assert texts(open_data(llava(strategy))) == wanted + A


def test_llava_s_random_rows_differ_from_each_other_and_not_between_runs():
    chosen = texts(open_data(llava("random:50%")))[: -len(A)]
    assert len(set(chosen) & set(B)) == len(chosen) == 4
    assert chosen == texts(open_data(llava("random:50%")))[:4] != B[:4]


def veomni(**changes):
    schedule = [{"schedule_type": "const", "weights": [3, 1]}]
    return listed({"sources": ["a.jsonl", "b.jsonl"], "names": ["x", "y"], "schedule": schedule, **changes})


def test_veomni_s_weights_are_shares_of_rows_unless_its_level_is_token():
    dataset = open_data(veomni())
    assert (texts(dataset), dataset.weights) == (A + B, [0.75, 0.25])
    assert [(source.name, source.weighs_rows) for source in dataset.sources] == [("x", True), ("y", True)]
    assert not open_data(veomni(level="token")).sources[0].weighs_rows
    assert open_data(veomni(), split="valid").weights is None


@pytest.mark.parametrize(("level", "rows_of_a"), [("sample", 3 / 4), ("token", 3 * 5 / (3 * 5 + 1))])
def test_the_stream_keeps_the_shares_that_the_level_means(level, rows_of_a):
    def lengths(rows):  # Five rows of a fill a pack, and one of b.
        return [10 if row < len(A) else 50 for row in rows]

    options = StreamOptions(50, seed=0, shuffle=True, packing=True, truncate=False)
    mixture = Mixture(open_data(veomni(level=level)), lengths, options, StepShape(8, 1, whole_epochs=False))
    rows = [row for _ in range(50) for pack in mixture.step().packs for row in pack]
    assert sum(row < len(A) for row in rows) / len(rows) == pytest.approx(rows_of_a, abs=0.01)


def test_a_weight_before_a_mixture_is_shared_by_its_parts():
    assert open_data(4, veomni(level="token"), 4, "b.jsonl").weights == [0.375, 0.125, 0.5]
    dataset = open_data(3, internvl(a=1, b=2), 1, "b.jsonl")
    assert (list(map(len, dataset.sources)), dataset.weights) == ([24, 7], [0.75, 0.25])
    with pytest.raises(UserError, match="give a weight before every path"):
        open_data(veomni(), "b.jsonl")


@pytest.fixture
def energon():
    """Beside the metadatasets. Its training rows are e0 to e7, in two shards."""
    (meta := Path("lists/set/.nv-meta")).mkdir(parents=True)
    for name, rows in {"0": range(3), "1": range(3, 8), "2": [8]}.items():
        with webdataset.TarWriter(f"lists/set/{name}.tar") as writer:
            for row in rows:
                writer.write({"__key__": str(row), "txt": f"e{row}"})
    (meta / "dataset.yaml").write_text("field_map: {text: txt}")
    (meta / "split.yaml").write_text("split_parts: {train: ['{0..1}.tar'], val: [2.tar]}")
    return [f"e{row}" for row in range(8)]


def metadataset(name="mix.yaml", **splits):
    return listed({"__module__": "megatron.energon", "__class__": "MetadatasetV2", "splits": splits}, name)


@pytest.mark.parametrize("blend", ["datasets", "blend"])
def test_energon_s_weights_multiply_through_nested_metadatasets(energon, blend):
    metadataset("inner.yaml", train={blend: [{"path": "set", "weight": 3}, {"path": "set", "split_part": "val"}]})
    train = {blend: [{"path": "inner.yaml", "weight": 4}, {"path": "../b.jsonl", "subflavors": {"x": 1}}]}
    path = metadataset(train=train, val={blend: [{"path": "set"}]})
    assert (texts(open_data(path)), open_data(path).weights) == ([*energon, "e8", *B], pytest.approx([0.6, 0.2, 0.2]))
    assert [texts(open_data(path, split=split)) for split in ("valid", "test")] == [["e8"], []]


def test_energon_s_repetitions_and_subsets_count_through_a_dataset_s_shards(energon):
    entries = [{"path": "set", "repetitions": 1.5}, {"path": "set", "subset": {"range": [2, "end"]}}]
    assert sorted(texts(open_data(metadataset(train={"blend_epochized": entries})))) == sorted(
        energon + energon[:4] + energon[2:]
    )
    halved = {"blend_epochized": entries[1:], "subset": {"range": ["50%", "100%"]}}
    assert texts(open_data(metadataset(train=halved))) == energon[5:]


def multiplied():
    for level in range(9):
        path = metadataset(f"{level + 1}.yaml", train={"blend": [{"path": f"{level}.yaml"} for _ in range(10)]})
    metadataset("0.yaml", train={"blend": [{"path": "../a.jsonl"} for _ in range(1000)]})
    return path


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: internvl(a=-1), "`a.repeat_time` is -1"),
        (lambda: internvl(a=1e9), "the most is 1,000"),
        (lambda: internvl(a=0), "repeats of 0"),
        (lambda: listed({"a": {"annotation": "a.jsonl", "root": "s3://k:s@b"}}, "meta.json"), "`a.root`: a URL with"),
        (lambda: listed({"a": {"annotation": "a.jsonl", "sample_rate": 2}}, "meta.json"), "a has `sample_rate`"),
        (lambda: llava("last:5"), "`sampling_strategy` is last:5"),
        (lambda: listed({"datasets": [{"json_path": ""}]}), "`json_path` is given an empty path"),
        (lambda: veomni(names=["x"]), "2 sources, 1 names and 2 weights"),
        (lambda: veomni(schedule=[{"schedule_type": "changing"}]), "changes the weights"),
        (lambda: metadataset(train={"path": "mix.yaml"}), "includes itself"),
        (lambda: metadataset(train={"join": [{"path": "a"}], "joiner": "f"}), "has `join`"),
        (lambda: metadataset(train={"blend": [{"blend_epochized": [{"path": "a"}]}]}), "mixes `blend` with"),
        (lambda: metadataset(train={"path": "../a.jsonl", "subset": {"range": [0, 11]}}), "dataset with 10"),
        (multiplied, "more than 10,000 parts"),
        (lambda: listed({"lr": 1}), "Give a file of flags with --config"),
    ],
)
def test_a_mixture_that_cannot_be_honoured_is_named_with_its_key(write, message):
    with pytest.raises(UserError, match=f"lists/.*{message}"):
        open_data(write())


def test_a_harmless_key_gets_one_notice(capsys):
    open_data(listed({"datasets": [{"json_path": name, "media_type": "image"} for name in ("a.jsonl", "b.jsonl")]}))
    assert capsys.readouterr().err == "notice: --data-path: lists/mix.yaml: `media_type` is not read\n"
