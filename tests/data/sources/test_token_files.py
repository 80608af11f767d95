"""Megatron's .bin and .idx, as its own builder writes them."""

import pickle
import random

import numpy as np
import pytest

from megamm.data.sources.paths import ReadOptions, open_dataset
from megamm.data.streaming.pieces import fetch_piece, read_rows
from megamm.data.streaming.shard_order import Cursor
from megamm.errors import UserError
from tests.support.conversations import write_rows
from tests.support.shards import listed
from tests.support.token_files import write_tokens

_CHANCE = random.Random(0)
DOCUMENTS = [[_CHANCE.randrange(120) for _ in range(length)] for length in (0, 5, 1, 0, 40, *range(2, 30), 0)]


def read(path, cache=None):
    dataset = open_dataset("--data-path", [str(path)], ReadOptions(cache=cache))
    return [dataset[row].tokens.array().tolist() for row in range(len(dataset))]


def streamed(path, cache):
    dataset, cursor, found = listed([path], cache), Cursor(0, 4, salt=7), {}
    while cursor:
        piece, _ = fetch_piece(dataset, cursor)
        for row, sent in read_rows(dataset, piece, piece.rows).items():
            assert sent.where.endswith(f".bin, document {row + 1}")
            found[row] = pickle.loads(sent.content).array().tolist()
        cursor = piece.after
    assert list(found) != sorted(found)
    return [found[row] for row in range(len(found))]


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64, np.uint8])
@pytest.mark.parametrize("sentence", [None, 3])
def test_a_row_is_a_document(tmp_path, dtype, sentence):
    prefix = write_tokens(tmp_path / "c4.v1_text_document", DOCUMENTS, dtype, sentence)
    assert read(prefix) == streamed(prefix, tmp_path / "cache") == DOCUMENTS


def test_sequences_are_rows_where_no_document_was_ended(tmp_path):
    assert read(write_tokens(tmp_path / "a", DOCUMENTS, ends_documents=False)) == list(filter(None, DOCUMENTS))


@pytest.mark.parametrize("given", ["a", "a.bin", "a.idx", "", "*", "*.idx", "a.{bin,idx}"])
def test_any_name_for_the_pair_reads_it_once(tmp_path, given):
    write_tokens(tmp_path / "set/a", DOCUMENTS)
    assert read(tmp_path / "set" / given) == DOCUMENTS


@pytest.mark.parametrize("names", [("train/a", "valid/a"), ("data/train/web/a", "data/valid/a")])
def test_subfolders_may_name_the_splits(tmp_path, names):
    write_tokens(tmp_path / names[0], DOCUMENTS)
    write_tokens(tmp_path / names[1], DOCUMENTS[:5])
    assert read(tmp_path) == DOCUMENTS
    assert len(open_dataset("--valid-data-path", [str(tmp_path)], split="valid")) == 5


def test_a_subfolder_of_token_ids_that_is_left_out_gets_a_notice(tmp_path, capsys):
    write_tokens(tmp_path / "train/a", DOCUMENTS)
    write_tokens(tmp_path / "books/a", DOCUMENTS)
    assert read(tmp_path) == DOCUMENTS
    assert "not read unless given by name: books" in capsys.readouterr().err


def test_a_streamed_resume_notices_a_name_that_splits_the_rows_otherwise(tmp_path):
    prefix = write_tokens(tmp_path / "set/a", DOCUMENTS)
    one, other = (listed([name], tmp_path / "cache") for name in (prefix, f"{prefix}.bin"))
    assert one.describe() == other.describe()
    one, other = one.share(0, 0.5), other.share(0, 0.5)
    assert (one.in_split(range(30)) != other.in_split(range(30))).any()
    assert one.describe() != other.describe()


def test_a_bucket_gives_the_same_documents(tmp_path, s3):
    write_tokens(tmp_path / "set/text/a", DOCUMENTS, np.uint16, sentence=3)
    bucket = s3.bucket(tmp_path / "set")
    for given in ("text/a", "text", "text/*"):
        assert read(f"{bucket}/{given}", tmp_path / "cache") == DOCUMENTS
    assert streamed(f"{bucket}/text/a", tmp_path / "shards") == DOCUMENTS


def test_beside_the_text_that_they_were_made_of_they_are_named_and_not_read(tmp_path, capsys):
    write_tokens(tmp_path / "a", DOCUMENTS), write_rows(tmp_path / "a.jsonl", [{"text": "a cat"}])
    assert len(open_dataset("--data-path", [str(tmp_path)])) == 1
    assert "not read unless given by name: a.bin" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("suffix", "damage", "given", "message"),
    [
        (".bin", lambda content: content[:-4], "a", "a.bin has .* bytes, and its index says"),
        (".idx", lambda content: content[:-8], "a", "a.idx has .* bytes, and its header says"),
        (".idx", lambda content: b"", "a", "a.idx is not an index of Megatron's"),
        (".idx", lambda content: content[:17] + b"\7" + content[18:], "a", "a.idx is not an index of Megatron's"),
        (".idx", lambda content: content[:-24] + b"\xff" * 8 + content[-16:], "a", "a.idx is damaged near document"),
        (".idx", None, "a", "a.bin has no .idx file"),
        (".bin", None, "a.idx", "put the .bin of the same name beside it"),
    ],
)
def test_a_damaged_or_missing_file_is_named(tmp_path, suffix, damage, given, message):
    file = write_tokens(tmp_path / "a", DOCUMENTS).with_suffix(suffix)
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(UserError, match=message):
        read(tmp_path / given)


def test_an_edit_changes_the_digest_and_is_noticed_by_a_run(tmp_path):
    before = open_dataset("--data-path", [str(write_tokens(tmp_path / "a", [[1, 2], [3, 4]]))])
    after = open_dataset("--data-path", [str(write_tokens(tmp_path / "a", [[1, 2], [3, 5]]))])
    assert before.describe() != after.describe()
    write_tokens(tmp_path / "a", [[1, 2, 3]])
    with pytest.raises(UserError, match="changed while it was in use"):
        after[0]
