"""A small S3 server on loopback, which makes its listings and shards up on request and counts every byte it sends.

A shard repeats one block of 1,000 rows, from 6 to 14 times. Its folder's name is its container's.
"""

import functools
import io
import itertools
import json
import multiprocessing
import os
import random
import re
import tarfile
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import photo_set

CONTAINERS = ("tar", "parquet", "jsonl")
SHARDS, BLOCK_ROWS = 100_000, 1000
BLOCKS = {"billion": (6, 9, 11, 14), "tenth": (1,)}  # of each shard in turn, by the name of the bucket
_PAGE = 1000
_MODIFIED = "Wed, 01 Jan 2025 00:00:00 GMT"


class Shard(NamedTuple):
    head: bytes
    block: bytes
    repeats: int
    tail: bytes

    @property
    def size(self) -> int:
        return len(self.head) + self.repeats * len(self.block) + len(self.tail)

    def read(self, start: int, stop: int) -> bytes:
        found, at = [], 0
        for part in (self.head, *[self.block] * self.repeats, self.tail):
            found.append(part[max(start - at, 0) : max(stop - at, 0)])
            at += len(part)
        return b"".join(found)


@functools.cache
def _rows() -> list[dict[str, Any]]:
    """Text of log-normal length. Every fourth row has a JPEG of 320 x 240."""
    chance, rows = random.Random(0), list[dict[str, Any]]()
    for row in range(BLOCK_ROWS):
        text = " ".join(chance.choices(photo_set.WORDS, k=1 + min(400, int(chance.lognormvariate(3.5, 0.8)))))
        rows.append({"text": text, "image": None if row % 4 else photo_set.photo(chance, 320, 240)})
    return rows


@functools.cache
def shard_of(container: str, repeats: int) -> Shard:
    if container == "parquet":  # Equal row groups have equal bytes.
        table = pa.Table.from_pylist(_rows())
        with pq.ParquetWriter(file := io.BytesIO(), table.schema) as writer:
            for _ in range(repeats):
                writer.write_table(table)
        content = file.getvalue()
        footer = int.from_bytes(content[-8:-4], "little") + 8
        block = content[4 : 4 + (len(content) - 4 - footer) // repeats]
        assert content[4:-footer] == block * repeats
        return Shard(content[:4], block, repeats, content[-footer:])
    if container == "tar":
        return Shard(b"", b"".join(_members()), repeats, bytes(2 * tarfile.BLOCKSIZE))
    lines = (json.dumps(row, default=lambda x: f"data:image/jpeg;base64,{b64encode(x).decode()}") for row in _rows())
    return Shard(b"", "".join(f"{line}\n" for line in lines).encode(), repeats, b"")


def _members() -> Iterator[bytes]:
    for number, row in enumerate(_rows()):
        for suffix, content in (("json", json.dumps({"text": row["text"]}).encode()), ("jpg", row["image"])):
            if content:
                info = tarfile.TarInfo(f"{number}.{suffix}")
                info.size = len(content)
                yield info.tobuf() + content + bytes(-len(content) % tarfile.BLOCKSIZE)


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: Any

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        bucket, _, key = url.path.strip("/").partition("/")
        if not key:
            self._reply(200, self._listing(bucket, dict(parse_qsl(url.query))).encode())
        elif not (found := re.fullmatch(r"(\w+)/(\d{5})\.\1", key)):
            self._reply(404, b"<Error><Code>NoSuchKey</Code></Error>")
        else:
            shard = _shard(bucket, found[1], int(found[2]))
            asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            start, stop = (int(asked[1]), min(int(asked[2]) + 1, shard.size)) if asked else (0, shard.size)
            headers = {"ETag": f'"{int(found[2]):032x}"', "Last-Modified": _MODIFIED, "Content-Length": stop - start}
            if asked:
                headers["Content-Range"] = f"bytes {start}-{stop - 1}/{shard.size}"
            self._reply(206 if asked else 200, shard.read(start, stop) if self.command == "GET" else b"", **headers)

    do_HEAD = do_GET

    def log_message(self, *args: Any) -> None:
        """Logs nothing."""

    def _listing(self, bucket: str, query: dict[str, str]) -> str:
        container, first = query.get("prefix", "").removesuffix("/"), int(query.get("continuation-token", 0))
        stop = min(first + min(int(query.get("max-keys", _PAGE)), _PAGE), SHARDS) if container in CONTAINERS else 0
        entries = "".join(
            f"<Contents><Key>{container}/{number:05}.{container}</Key><LastModified>2025-01-01T00:00:00.000Z"
            f"</LastModified><ETag>&quot;{number:032x}&quot;</ETag>"
            f"<Size>{_shard(bucket, container, number).size}</Size><StorageClass>STANDARD</StorageClass></Contents>"
            for number in range(first, stop)
        )
        more = f"<NextContinuationToken>{stop}</NextContinuationToken>" if 0 < stop < SHARDS else ""
        return (
            f'<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/"><KeyCount>{stop - first}</KeyCount>'
            f"<IsTruncated>{str(bool(more)).lower()}</IsTruncated>{more}{entries}</ListBucketResult>"
        )

    def _reply(self, status: int, body: bytes, **headers: object) -> None:
        lines = "".join(f"{name}: {value}\r\n" for name, value in ({"Content-Length": len(body)} | headers).items())
        reply = f"HTTP/1.1 {status} -\r\n{lines}\r\n".encode() + (body if self.command == "GET" else b"")
        with self.server.sent.get_lock():
            self.server.sent.value += len(reply)
        self.wfile.write(reply)


def _shard(bucket: str, container: str, number: int) -> Shard:
    return shard_of(container, BLOCKS[bucket][number % len(BLOCKS[bucket])])


@contextmanager
def serving(containers: list[str]) -> Iterator[Any]:
    """Points this process's environment at the server, and yields its count of bytes."""
    for container, repeats in itertools.product(containers, itertools.chain(*BLOCKS.values())):
        shard_of(container, repeats)
    context = multiprocessing.get_context("fork")
    server: Any = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.sent = context.Value("q")
    server.socket.listen(128)
    os.environ.pop("AWS_PROFILE", None)
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.server_port}",
        AWS_ENDPOINT_URL_S3=f"http://127.0.0.1:{server.server_port}",
        AWS_ACCESS_KEY_ID="made-up",
        AWS_SECRET_ACCESS_KEY="made-up",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
    (process := context.Process(target=server.serve_forever, daemon=True)).start()
    try:
        yield server.sent
    finally:
        process.kill()
        server.server_close()
