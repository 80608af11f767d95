"""A shard's pieces hold the rows that its reader gives unstreamed, cost about their own bytes, and fit in the cache."""

import functools
import http.server
import multiprocessing
import pickle
import random

import pytest

from megamm.data.sources.paths import open_dataset
from megamm.data.streaming.pieces import fetch_piece, read_rows
from megamm.data.streaming.shard_cache import size_of
from megamm.data.streaming.shard_order import Cursor
from megamm.errors import BadSample, UserError
from tests.support.shards import SUFFIXES, listed, write_shard
from tests.support.stores import QuietServer


def rows_of(count, with_images=True):
    chance = random.Random(0)
    rows = [{"text": f"#{row}# é {chance.randbytes(chance.randint(100, 400)).hex()}"} for row in range(count)]
    return [row | {"image": chance.randbytes(chance.randint(1, 4000))} for row in rows] if with_images else rows


def pieces_of(dataset, piece_rows=16, salt=None):
    cursor = Cursor(0, piece_rows, salt)
    while cursor:
        yield (piece := fetch_piece(dataset, cursor)[0])
        cursor = piece.after


def streamed(dataset, **how):
    sent = {row: x for piece in pieces_of(dataset, **how) for row, x in read_rows(dataset, piece, piece.rows).items()}
    return [(sent[row].where, sent[row].fault or pickle.loads(sent[row].content)) for row in range(len(sent))]


def unstreamed(path):
    def read(row):
        try:
            return dataset.unparsed(row)[0]
        except BadSample as error:
            return str(error)

    dataset = open_dataset("", [str(path)])
    return [(dataset.where(row), read(row)) for row in range(len(dataset))]


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".txt", ".csv"])
def test_rows_and_their_places_are_those_of_the_whole_file(tmp_path, suffix):
    path = write_shard(tmp_path / f"a{suffix}", rows_of(64, with_images=suffix not in (".txt", ".csv")))
    dataset = listed([path], tmp_path / "cache")
    assert streamed(dataset, salt=1) == unstreamed(path)
    firsts = [piece.rows.start for piece in pieces_of(dataset, salt=1)]
    assert (len(firsts) >= 4) == (suffix in (".tar", ".parquet", ".jsonl", ".txt"))
    assert (firsts != sorted(firsts)) == (suffix == ".parquet")


def test_lines_as_people_save_them_are_read_alike_wherever_a_piece_starts(tmp_path):
    row = b'{"text": "%s"}' % (b"a" * 3000)
    odd = [
        b"",
        b'{"text": "a"} {',
        b"[broken",
        b"junk",
        b"[%s, %s]" % (row, row),
        b"\xef\xbb\xbf" + row,
        b"  ",
        b"\xff",
    ]
    (path := tmp_path / "a.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([row, *odd, row, row, row, b'{"cut']))
    for piece_rows in (1, 2, 3):
        assert streamed(listed([path], tmp_path / "cache"), piece_rows=piece_rows) == unstreamed(path)
    for content in (b'{\n "text": "%s"\n}\n' % (b"a" * 3000) * 9, (row.decode() + "\n").encode("utf-16") * 1, row * 9):
        path.write_bytes(content)
        assert streamed(listed([path], tmp_path / "cache"), piece_rows=2) == unstreamed(path)


@pytest.mark.parametrize("suffix", [".tar", ".parquet", ".jsonl.gz", ".arrow"])
def test_a_damaged_shard_is_named_and_never_just_ends(tmp_path, suffix):
    content = (path := write_shard(tmp_path / f"a{suffix}", rows_of(64))).read_bytes()
    damaged = [content[: len(content) // 2], content[: len(content) // 1024 * 512]]
    if suffix == ".tar":
        end = list(pieces_of(listed([path], tmp_path / "cache")))[2].cursor.offset
        damaged += [content[:end], content[:end] + b"x" * 512 + content[end + 512 :]]
    for broken in damaged:
        path.write_bytes(broken)
        with pytest.raises(UserError, match=f"^{path} is (a )?damaged"):
            streamed(listed([path], tmp_path / "cache"))


def test_a_shard_that_changes_or_goes_during_the_run_is_named(tmp_path):
    dataset = listed([path := write_shard(tmp_path / "a.jsonl", rows_of(40))], tmp_path / "cache")
    write_shard(path, rows_of(41))
    with pytest.raises(UserError, match=r"a\.jsonl changed while it was in use"):
        streamed(dataset)
    path.unlink()
    with pytest.raises(UserError, match=r"cannot read .*a\.jsonl"):
        streamed(dataset)


@pytest.mark.parametrize("suffix", [".tar", ".parquet", ".jsonl"])
def test_a_bucket_sends_a_piece_for_a_piece_and_nothing_that_the_cache_has(tmp_path, s3, suffix):
    path = write_shard(tmp_path / "set" / f"a{suffix}", rows_of(256), group_rows=32)
    dataset, size = listed([s3.bucket(path.parent)], tmp_path / "cache"), path.stat().st_size
    next(pieces_of(dataset, 64))
    assert sum(request.sent for request in s3.requests) < 0.35 * size
    assert [row for _, row in streamed(dataset, piece_rows=64)] == [row for _, row in unstreamed(path)]
    assert size * 0.98 < sum(request.sent for request in s3.requests) < 1.1 * size
    s3.reset()
    streamed(dataset, piece_rows=64)
    assert not s3.requests


def test_a_web_server_without_ranges_gives_the_same_pieces(tmp_path):
    path = write_shard(tmp_path / "a.tar", rows_of(40))
    server = QuietServer(functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path))
    try:
        local, remote = (list(pieces_of(listed([x], tmp_path / "cache"))) for x in (path, f"{server.url}/a.tar"))
    finally:
        server.stop()
    assert local == remote and len(local) == 3


def _read_within(dataset, wanted, most):
    for _ in range(2):
        assert streamed(dataset, piece_rows=8) == wanted
        assert size_of(dataset.cache.folder) <= most


def test_processes_share_a_cache_that_stays_within_its_limit(tmp_path, capsys):
    path, limit = write_shard(tmp_path / "a.tar", rows_of(100)), 120_000
    dataset, wanted = listed([path], tmp_path / "cache", limit=limit), unstreamed(path)
    first = next(pieces_of(dataset, 8))
    context, in_flight = multiprocessing.get_context("fork"), 2 * 60_000
    processes = [context.Process(target=_read_within, args=(dataset, wanted, limit + in_flight)) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 3
    assert limit / 2 < size_of(dataset.cache.folder) <= limit < path.stat().st_size / 3
    assert pickle.loads(read_rows(dataset, first, [3])[3].content) == wanted[3][1]
    assert "Raise --streaming-cache-gib" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"a\.tar takes .* more than --streaming-cache-gib"):
        next(pieces_of(dataset, 64))
