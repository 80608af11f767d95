"""Writes shards of any container, and streams them in this process with made-up lengths."""

import base64
import csv
import gzip
import json
import pickle
import re
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import webdataset

from megamm.data.loader.skipped_rows import Counts
from megamm.data.sources.paths import ReadOptions
from megamm.data.stream.mixture import StepShape
from megamm.data.streaming.carry import carry_streams
from megamm.data.streaming.listing import list_set
from megamm.data.streaming.mixture import StreamedMixture
from megamm.data.streaming.pieces import fetch_piece, read_rows
from megamm.data.streaming.position import StreamedPosition
from megamm.data.streaming.shard_cache import ShardCache
from megamm.data.streaming.shard_list import Mixing

SUFFIXES = (".tar", ".parquet", ".jsonl", ".jsonl.gz", ".tar.gz", ".arrow", ".json")


def write_shard(path, rows, group_rows=7):
    """Each row has a `caption` or `text`, and may have an `image`'s bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    suffix = path.name.removesuffix(".gz").rpartition(".")[2]
    if suffix == "tar":
        with webdataset.TarWriter(str(path), encoder=False, mtime=0) as writer:
            for number, row in enumerate(rows):
                fields = json.dumps({name: value for name, value in row.items() if name != "image"}).encode()
                writer.write(
                    {"__key__": f"{number}", "json": fields} | ({"png": row["image"]} if "image" in row else {})
                )
    elif suffix in ("parquet", "arrow"):
        table = pa.table({name: [row.get(name) for row in rows] for name in sorted(set().union(*rows))})
        if suffix == "parquet":
            pq.write_table(table, path, row_group_size=group_rows)
        else:
            with pa.ipc.new_file(path, table.schema) as writer:
                writer.write_table(table)
    elif suffix == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([["text"], *([row["text"]] for row in rows)])
    else:
        texts = [json.dumps(row, default=_data_url) for row in rows] if suffix != "txt" else [x["text"] for x in rows]
        content = ("[" + ",\n".join(texts) + "]" if suffix == "json" else "".join(f"{x}\n" for x in texts)).encode()
        path.write_bytes(gzip.compress(content, mtime=0) if path.suffix == ".gz" else content)
    return path


def _data_url(image):
    return f"data:image/png;base64,{base64.b64encode(image).decode()}"


def listed(words, cache, shards=3, rows=24, limit=2**30):
    mixing, cache = Mixing(shards, rows), ShardCache(cache, limit)
    return list_set("--data-path", list(map(str, words)), ReadOptions(), mixing=mixing, cache=cache)


class Streamer:
    """Stands in for the loader. A row is known by the #name# in it, and is unusable if that begins with "bad"."""

    def __init__(self, dataset, options, state=None, packs=4, whole_epochs=False):
        self.dataset, self.fetcher, self._options = dataset, _Fetcher(dataset), options
        self.notices, progress = [], ()
        if state:
            progress, self.notices = carry_streams(StreamedPosition.from_json(json.loads(state)), dataset, options)
        self.mixture = StreamedMixture(self, options, StepShape(packs, 1, whole_epochs), progress)

    def __call__(self, rows):
        names = [self.fetcher.names[row] for row in rows.tolist()]
        return [0 if name.startswith("bad") else 1 + zlib.crc32(name.encode()) % 30 for name in names]

    def keep_only(self, rows):
        pass

    def step(self, looks_ahead=False):
        packs = [[self.fetcher.names[row] for row in pack] for pack in self.mixture.step().packs]
        if looks_ahead:
            self.mixture.upcoming_rows()
        return packs

    def rest_of_epoch(self):
        epoch, names = self.mixture.epoch, []
        while self.mixture.epoch == epoch:
            names += [name for pack in self.step() for name in pack]
        return names

    def state(self):
        return json.dumps(StreamedPosition.of(self.dataset, self.mixture.progress, self._options, Counts()).to_json())


class _Fetcher:
    def __init__(self, dataset):
        self.dataset, self.names = dataset, {}

    def __call__(self, cursors):
        pieces = [fetch_piece(self.dataset, cursor)[0] for cursor in cursors]
        for piece in pieces:
            for row, sent in read_rows(self.dataset, piece, piece.rows).items():
                self.names[row] = re.search(r"#(.*?)#", str(pickle.loads(sent.content)))[1]
        return lambda: pieces

    def keep_only(self, pieces):
        pass
