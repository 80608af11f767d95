"""Seeded properties of a stream in which some rows are split."""

import itertools
import json
import random

import pytest

from megamm.data.segments import row_of, sample_keys, segment_of
from megamm.data.stream.packs import PackStream, StreamOptions
from megamm.data.stream.window import WindowLengths


def draw(chance):
    return (
        tuple(chance.randint(1, 50) for _ in range(chance.randint(2, 5)))
        if chance.random() < 0.3
        else chance.randint(0, 50)
    )


def keys_of(lengths):
    return {
        key for row, x in enumerate(lengths) if x for key in sample_keys(row, len(x) if isinstance(x, tuple) else 1)
    }


def resumed(stream, lengths, options):
    stored = WindowLengths(json.loads(json.dumps(stream.packed_from))).rows
    return PackStream(
        range(len(lengths)), lambda rows: [lengths[row] for row in rows], options, stream.position, stored
    )


def rest_of_epoch(stream):
    packs = []
    while stream.position.epoch == 0:
        packs += stream.take(7, stop_at_epoch_end=True)
    return list(filter(None, packs))


@pytest.mark.parametrize("seed", range(10))
def test_each_segment_has_one_turn_through_resumes_and_edits(seed):
    chance = random.Random(seed)
    options = StreamOptions(50, seed, shuffle=seed % 3 > 0, packing=seed % 4 > 0)
    lengths = [draw(chance) for _ in range(chance.choice([300, 1100]))]

    def started():
        return PackStream(range(len(lengths)), lambda rows: [lengths[row] for row in rows], options)

    packs = rest_of_epoch(started())
    assert sorted(itertools.chain(*packs)) == sorted(keys_of(lengths))
    for pack in packs:
        assert sum(lengths[row_of(key)][segment_of(key) - 1] if segment_of(key) else lengths[key] for key in pack) <= 50
    stream = started()
    first = stream.take(60)
    assert first + rest_of_epoch(resumed(stream, lengths, options)) == packs
    unfinished = {row_of(key) for key in keys_of(lengths).difference(*first)}
    assert not stream.passed()[list(unfinished)].any() and stream.passed().any()

    edited = set(chance.sample(range(len(lengths)), 20))
    lengths = [(50, 50, 7) if row in edited else length for row, length in enumerate(lengths)]
    stream = resumed(stream, lengths, options)
    second = stream.take(30)
    later = list(itertools.chain(*second, *rest_of_epoch(resumed(stream, lengths, options))))
    trained = {key for key in itertools.chain(*first) if row_of(key) not in edited & unfinished}
    done = {row_of(key) for key in trained} & edited
    assert sorted(later) == sorted(key for key in keys_of(lengths) - trained if row_of(key) not in done)
