"""Each row comes once an epoch, in an order that a resume, a look ahead and the cache do not change."""

import dataclasses
import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest

from megamm.data.sources.paths import open_dataset
from megamm.data.stream.mixture import Mixture, StepShape
from megamm.data.stream.packs import NothingUsable, StreamOptions
from megamm.data.streaming import pieces
from megamm.data.streaming.first_rows import first_rows
from megamm.errors import UserError
from tests.support.shards import SUFFIXES, Streamer, listed, write_shard

OPTIONS = StreamOptions(64)


@pytest.fixture(autouse=True)
def small_scale(monkeypatch):
    monkeypatch.setattr(StreamOptions, "window_rows", 10)
    monkeypatch.setattr(pieces, "_SMALL", 0)


def write(path, count, prefix=""):
    names = [f"{prefix}{path.parent.name}/{path.name}:{row}" for row in range(count)]
    write_shard(path, [{"text": f"#{name}#"} for name in names])
    return names


def write_folder(folder, shards=8, rows=20):
    return [name for shard in range(shards) for name in write(folder / f"{shard}.jsonl", rows)]


def flat(steps):
    return [name for step in steps for pack in step for name in pack]


@pytest.mark.parametrize("seed", range(8))
def test_each_row_comes_once_an_epoch_and_any_resume_goes_on_exactly(tmp_path, seed):
    chance, names = random.Random(seed), []
    for shard in range(chance.randint(1, 7)):
        path = tmp_path / chance.choice("ab") / f"{shard}{chance.choice(SUFFIXES + SUFFIXES[:3])}"
        names += write(path, chance.choice((1, 8, 16, chance.randint(1, 40))))
    write(tmp_path / "a" / "unusable.jsonl", chance.randint(1, 30), "bad")
    write(tmp_path / "a" / "empty.jsonl", 0)
    folders = [folder for folder in (tmp_path / "a", tmp_path / "b") if folder.exists()]
    dataset = listed(folders, tmp_path / "cache", chance.randint(1, 4), chance.choice((4, 8, 24)))
    options = StreamOptions(64, seed, shuffle=seed % 4 > 0, packing=seed % 3 > 0)

    by_epochs = Streamer(dataset, options, whole_epochs=True)
    epochs = [by_epochs.rest_of_epoch() for _ in range(2)]
    assert list(map(sorted, epochs)) == [sorted(names)] * 2
    assert (epochs[0] != epochs[1]) == options.shuffle or len(names) < 3

    streamer, steps, states = Streamer(dataset, options), [], []
    while streamer.mixture.epoch < 2:
        states.append(streamer.state())
        steps.append(streamer.step(looks_ahead=True))
    assert flat(steps)[: 2 * len(names)] == epochs[0] + epochs[1]
    for at in chance.sample(range(len(steps)), min(4, len(steps))):
        resumed = Streamer(dataset, options, states[at])
        assert [resumed.step() for _ in steps[at : at + 5]] == steps[at : at + 5]
        assert resumed.state() == [*states, streamer.state()][min(at + 5, len(steps))] and not resumed.notices


def test_rows_are_shuffled_over_shards_and_within_them_and_a_resume_reads_only_its_buffer(tmp_path):
    write_folder(tmp_path / "a", shards=24)
    dataset = listed([tmp_path / "a"], tmp_path / "cache", shards=4, rows=80)
    streamer = Streamer(dataset, OPTIONS, whole_epochs=True)
    epochs = [[name.split(":") for name in streamer.rest_of_epoch()] for _ in range(2)]
    firsts = [list(dict.fromkeys(shard for shard, _ in epoch)) for epoch in epochs]
    assert set(firsts[0][:8]) != set(firsts[1][:8]) and set(firsts[0][:8]) != {f"a/{n}.jsonl" for n in range(8)}
    assert np.mean([one[0] != other[0] for one, other in itertools.pairwise(epochs[0])]) > 0.6
    within = [int(row) for _, row in sorted(epochs[0], key=lambda name: name[0])]
    assert abs(np.corrcoef(within, np.arange(len(within)) % 20)[0, 1]) < 0.2
    for _ in range(15):
        streamer.step()
    resumed = Streamer(dataset, OPTIONS, streamer.state(), packs=1)
    resumed.step()
    assert len(resumed.fetcher.names) == 80


def test_without_shuffling_rows_keep_the_order_and_the_split_that_they_have_unstreamed(tmp_path):
    for number, suffix in enumerate(SUFFIXES):
        write(tmp_path / "a" / f"{number}{suffix}", 23)
    write(tmp_path / "alone.jsonl", 30)
    words, options = [tmp_path / "a", tmp_path / "alone.jsonl"], StreamOptions(64, shuffle=False)
    indexed = open_dataset("", list(map(str, words))).split([7, 2, 1])
    for whole, streamed in zip(indexed, listed(words, tmp_path / "cache", rows=9).split([7, 2, 1]), strict=True):
        wanted = [whole.unparsed(row)[0]["text"].strip("#") for row in range(len(whole))]
        assert Streamer(streamed, options, whole_epochs=True).rest_of_epoch() == wanted


def test_the_commands_that_do_not_train_see_the_runs_first_packs(tmp_path):
    write_folder(tmp_path / "a"), write_folder(tmp_path / "b")
    dataset = listed([2, tmp_path / "a", 1, tmp_path / "b"], tmp_path / "cache", rows=48).split([4, 1])[0]
    streamer, first = Streamer(dataset, OPTIONS, packs=9), first_rows(dataset, OPTIONS, by_source=False)
    wanted = streamer.step()
    numbers = {name: row for row, name in streamer.fetcher.names.items()}
    names = [first.unparsed(row)[0]["text"].strip("#") for row in range(len(first))]
    mixture = Mixture(
        first, lambda x: streamer(np.array([numbers[names[n]] for n in x])), OPTIONS, StepShape(9, 1, False)
    )
    assert [[names[row] for row in pack] for pack in mixture.step().packs] == wanted
    assert Counter(pack[0][0] for pack in wanted) == {"a": 6, "b": 3}
    assert len(first) < len(first_rows(dataset, OPTIONS, by_source=False, whole=True)) == pytest.approx(256, abs=8)


CHANGES = {
    "length": ("a b", "a b", {"seq_length": 40}),
    "seed": ("a b", "a b", {"seed": 5}),
    "order": ("a b", "b a", {"shuffle": False, "packing": False}),
    "source added": ("a", "b a", {}),
    "source removed": ("a b", "b", {}),
    "weights dropped": ("1 a 2 b", "a b", {}),
    "weighted source removed": ("1 a 2 b", "b", {}),
    "source replaced": ("a", "b", {}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_after_other_sources_or_settings_each_unread_row_gets_its_turn_and_no_other(tmp_path, monkeypatch, change):
    monkeypatch.chdir(tmp_path)
    names, (before, after, options) = write_folder(tmp_path / "a") + write_folder(tmp_path / "b", 9), CHANGES[change]
    streamer, trained = Streamer(listed(before.split(), tmp_path / "cache"), OPTIONS), []
    for _ in range(3):
        trained += flat([streamer.step(), streamer.step()])
        dataset = listed(after.split(), tmp_path / "cache", shards=2, rows=30)
        resumed = Streamer(dataset, dataclasses.replace(OPTIONS, **options), streamer.state(), whole_epochs=True)
        wanted = [name for name in names if name[0] in after and name not in trained]
        assert sorted(resumed.rest_of_epoch()) == sorted(wanted)


def test_a_source_that_gets_a_weight_goes_on_and_new_weights_hold_at_once(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    names = write_folder(a) + write_folder(b, 9)
    streamer = Streamer(listed([a, b], tmp_path / "cache"), OPTIONS)
    trained = flat(streamer.step() for _ in range(5))
    resumed = Streamer(listed([3, a, 1, b], tmp_path / "cache"), OPTIONS, streamer.state())
    steps = [resumed.step() for _ in range(60)]
    assert all(Counter(pack[0][0] for pack in step) == {"a": 3, "b": 1} for step in steps)
    for source in "ab":
        left = [name for name in names if name[0] == source and name not in trained]
        assert sorted([name for name in flat(steps) if name[0] == source][: len(left)]) == sorted(left)


@pytest.mark.parametrize("shuffle", [True, False])
def test_after_shards_come_go_or_are_edited_only_an_edited_one_repeats_rows(tmp_path, shuffle):
    names, options = write_folder(folder := tmp_path / "a", 12), StreamOptions(64, shuffle=shuffle)
    streamer = Streamer(before := listed([folder], tmp_path / "cache", rows=12), options)
    trained = flat(streamer.step() for _ in range(5))
    open_ones = [shard["name"] for shard in json.loads(streamer.state())["shards"].values()]
    edited, gone = open_ones[0], open_ones[1] if shuffle else "0.jsonl"
    (folder / gone).unlink()
    again, added = write(folder / edited, 21), [name for n in range(8) for name in write(folder / f"x{n}.jsonl", 5)]
    after = listed([folder], tmp_path / "cache", rows=12)
    assert after.describe() != before.describe()
    resumed = Streamer(after, options, streamer.state(), whole_epochs=True)
    kept = [name for name in names if not name.startswith((f"a/{gone}", f"a/{edited}"))]
    rest = resumed.rest_of_epoch()
    assert sorted(name for name in rest if name not in added) == sorted(again + [x for x in kept if x not in trained])
    assert len(set(rest)) == len(rest) and set(rest) & set(added)
    assert "have changed" in resumed.notices[0] and f"{edited} was being read" in resumed.notices[1]
    assert sorted(resumed.rest_of_epoch()) == sorted(kept + again + added)


def test_a_set_with_nothing_to_train_on_ends_the_run(tmp_path):
    (
        write(tmp_path / "empty.jsonl", 0),
        write(tmp_path / "few.jsonl", 3, "bad"),
        write(tmp_path / "many.jsonl", 999, "bad"),
    )
    with pytest.raises(UserError, match=r"empty\.jsonl has no rows"):
        Streamer(listed([tmp_path / "empty.jsonl"], tmp_path / "cache"), OPTIONS).step()
    with pytest.raises(UserError, match="--split leaves one of its sets no row"):
        Streamer(listed([tmp_path / "few.jsonl"], tmp_path / "cache").split([99, 1])[1], OPTIONS).step()
    for name in ("few.jsonl", "many.jsonl"):
        with pytest.raises(NothingUsable):
            (streamer := Streamer(listed([tmp_path / name], tmp_path / "cache"), OPTIONS)).step()
        assert len(streamer.fetcher.names) < 100
