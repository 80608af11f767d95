"""Data behind URLs gives what the same files give from a disk."""

import gzip
import io
import json
import random
import tarfile
from functools import partial
from http.server import SimpleHTTPRequestHandler

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from megamm import UserError
from megamm.data import limits
from megamm.data.media.audio import decode_audio, read_audio_header
from megamm.data.media.ffmpeg import read_stream
from megamm.data.media.identity import content_name
from megamm.data.media.images import decode_image
from megamm.data.sample import Media, Url
from megamm.data.sources.formats.locate import Locator
from megamm.errors import BadSample
from megamm.storage import Changed, Refused, as_path
from tests.support.conversations import chat, noise_image, write_rows
from tests.support.reading import open_data, samples, texts
from tests.support.recordings import write_sound, write_video
from tests.support.stores import QuietServer


def rows(name, count=4, size=4):
    chance = random.Random(name)
    return [{"text": f"{name} {number} {chance.randbytes(size).hex()}"} for number in range(count)]


def write_tar(path, content, mode="w"):
    with tarfile.open(path, mode) as tar:
        for number, row in enumerate(content):
            info = tarfile.TarInfo(f"{number}.json")
            info.size = len(member := json.dumps(row).encode())
            tar.addfile(info, io.BytesIO(member))


@pytest.fixture(scope="module")
def stored(tmp_path_factory, s3_server):
    """(a folder, a bucket with the same files). Those in large/ are beyond what is held in memory."""
    root = tmp_path_factory.mktemp("set")
    for name, size in (("small", 4), ("large", 8000)):
        (folder := root / name).mkdir()
        content = rows(name, 12, size)
        table = pa.Table.from_pylist(content)
        write_rows(folder / "a.jsonl", content)
        (folder / "b.json.gz").write_bytes(gzip.compress(json.dumps(content).encode()))
        pq.write_table(table, folder / "c.parquet", row_group_size=5)
        pyarrow.feather.write_feather(table, folder / "d.feather")
        with pa.ipc.new_stream(folder / "e.arrow", table.schema) as writer:
            writer.write_table(table)
        write_tar(folder / "f.tar", content)
        write_tar(folder / "g.tgz", content, "w:gz")
        (folder / "h.csv").write_text("text\n" + "".join(row["text"] + "\n" for row in content))
        book = openpyxl.Workbook()
        for cell in ["text", *(row["text"] for row in content)]:
            book.active.append([cell])
        book.save(folder / "i.xlsx")
    for name in ["splits/train/x", "splits/train-b/y", "splits/test/x", *(f"many/s-{n:02}" for n in range(40))]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(root / f"{name}.jsonl", rows(name))
    (root / "energon/.nv-meta").mkdir(parents=True)
    write_tar(root / "energon/s0.tar", rows("energon"))
    (root / "energon/.nv-meta/dataset.yaml").write_text("field_map: {text: 'json[text]'}")
    (root / "energon/.nv-meta/split.yaml").write_text("split_parts: {train: [s0.tar]}\nexclude: [s0.tar/1]")
    (root / "llava.yaml").write_text("datasets: [{json_path: small/a.jsonl, sampling_strategy: 'random:5'}]")
    (root / "blend.yaml").write_text("splits: {train: {blend: [{path: energon, weight: 3}, {path: small/f.tar}]}}")
    (root / "meta.json").write_text('{"one": {"annotation": "large/a.jsonl", "root": ".", "repeat_time": 1.5}}')
    return root, s3_server.bucket(root)


def outline(dataset):
    """All that decides a run's rows: their order, their splits, and what a checkpoint knows them by."""
    return [texts(part) for part in dataset.split([2, 1])], dataset.describe()


@pytest.mark.parametrize(
    "path",
    [
        "[sl][ma]*/*",
        "large/a.jsonl",
        "small",
        "splits",
        "**/x.jsonl",
        "many/s-{02..39}.jsonl",
        "energon",
        "llava.yaml",
        "blend.yaml",
        "meta.json",
    ],
)
def test_a_url_changes_neither_rows_nor_splits(s3, stored, tmp_path, path):
    local, bucket = stored
    assert outline(open_data(f"{bucket}/{path}", cache=tmp_path)) == outline(open_data(local / path, cache=tmp_path))


def test_web_servers_with_and_without_ranges_give_the_same(s3, stored, tmp_path):
    (local, bucket), path = stored, "large/{a.jsonl,c.parquet,e.arrow,f.tar}"
    plain = QuietServer(partial(SimpleHTTPRequestHandler, directory=local))
    for url in (f"{s3.over_http(bucket)}/{path}?Token=SECRET", f"{plain.url}/{path}"):
        dataset = open_data(url, cache=tmp_path)
        assert outline(dataset) == outline(open_data(local / path, cache=tmp_path))
        assert "SECRET" not in dataset.where(0) + dataset.sources[0].name
    for name, message in {"large/": "is a web page", "large/*.tar": "lists no files", "no.tar": "no data file"}.items():
        with pytest.raises(UserError, match=message):
            open_data(f"{plain.url}/{name}")
    plain.stop()


def test_a_row_is_one_ranged_request_and_a_replaced_file_is_noticed(s3, tmp_path):
    content = write_rows(tmp_path / "a.jsonl", rows("a", 100, 1000)).read_bytes()
    s3.put(url := f"{s3.bucket()}/a.jsonl", content)
    dataset = open_data(url, cache=tmp_path)
    s3.reset()
    assert dataset[50].turns[0].parts[0].startswith("a 50 ")
    assert [request.sent for request in s3.requests] == [len(content.splitlines(keepends=True)[50])]
    s3.put(url, content.replace(b"a 70", b"b 70"))
    with pytest.raises(Changed):
        dataset[70]
    assert texts(open_data(url, cache=tmp_path))[70].startswith("b 70 ")


def test_a_missing_name_and_a_set_too_large_to_index_are_refused(s3, stored, monkeypatch, capsys):
    local, bucket = stored
    for path, missing in {
        "many/s-{00..40}.jsonl": "many/s-40",
        "many/s-{39,77}.jsonl": "many/s-77",
        "no": "no",
    }.items():
        with pytest.raises(UserError, match=f"no data file at {bucket}/{missing}"):
            open_data(f"{bucket}/{path}")
    monkeypatch.setattr(limits, "INDEXED_FILES", 39)
    with pytest.raises(UserError, match=r"too large to index, with 40 files.*--streaming"):
        open_data(f"{bucket}/many")
    assert len(open_data(local / "many")) == 160 and "--streaming" in capsys.readouterr().err


def test_media_beside_the_file_is_read_and_other_urls_are_guarded(s3, tmp_path):
    (folder := tmp_path / "set/frames").mkdir(parents=True)
    image = noise_image(folder / "a 1.png", (300, 200))
    noise_image(folder / "a 2.png", (300, 200), seed=1)
    bucket = s3.bucket(tmp_path)
    names = ["frames/a 1.png", "../set/frames\\a 1.png", f"{bucket}/set/frames/a 1.png", str(image)]
    s3.put(f"{bucket}/set/a.jsonl", write_rows(tmp_path / "a", [chat("q", "a", name) for name in names]).read_bytes())
    for sample in samples(open_data(f"{bucket}/set/a.jsonl")):
        assert decode_image(sample.media[0]) == decode_image(Media("image", image))
    root = as_path(bucket) / "set"
    assert content_name(Media("video", root / "frames")) == content_name(Media("video", folder))
    for url in (f"{bucket}/other/a.png", f"{bucket}/setting/a.png", "https://host/a.png"):
        with pytest.raises(BadSample, match="--fetch-urls"):
            Locator(root).media("image", url)
    assert decode_image(Locator(downloads=tmp_path).media("image", names[2])).size == (300, 200)
    for name, message in {"b.png": "does not exist", "frames": "is not a file", "a\0": "is no name"}.items():
        with pytest.raises(BadSample, match=message):
            decode_image(Media("image", root / name))
    assert str(Media("image", Url("https://me:pw@host/a.png?sig=1", tmp_path))) == "image https://host/a.png?hidden"


def test_a_fault_of_the_store_at_any_request_is_no_bad_sample(s3, tmp_path, capfd):
    noise = np.random.default_rng(0)
    noise_image(tmp_path / "a.png", (300, 200))
    write_video(tmp_path / "a.mp4", list(noise.integers(0, 255, (8, 240, 320, 3), np.uint8)))
    write_sound(tmp_path / "a.wav", noise.uniform(-1, 1, (1, 80_000)), 16_000)
    bucket = as_path(s3.bucket(tmp_path))
    readers = {
        ("image", "a.png"): lambda media: decode_image(media).tobytes(),
        ("video", "a.mp4"): lambda media: read_stream(media, lambda file, stream: len(list(file.decode(stream)))),
        ("audio", "a.wav"): lambda media: decode_audio(media, read_audio_header(media, 16_000)).tobytes(),
    }
    for (kind, name), read in readers.items():
        s3.reset()
        assert read(Media(kind, bucket / name)) == read(Media(kind, tmp_path / name))
        ranges = {request.range for request in s3.requests if not str(request.range).startswith("bytes=0-")}
        assert len(ranges) > 1
        for spoilt in ranges:
            s3.fault = lambda request, spoilt=spoilt: "403" if request.range == spoilt else None
            with pytest.raises(Refused):
                read(Media(kind, bucket / name))
    assert "Traceback" not in capfd.readouterr().err
