"""A piece of a shard is a small file in the cache, which the container's usual reader opens."""

import contextlib
import functools
import io
import json
import pickle
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from megamm.data import limits
from megamm.data.cache import name_for
from megamm.data.sources.containers import Rows, arrow_rows, is_tar, open_rows
from megamm.data.sources.containers.json_rows import JsonRows
from megamm.data.sources.containers.tar_rows import TarRows
from megamm.data.stream.shuffle import permutation
from megamm.data.streaming.cutting import cut_records
from megamm.data.streaming.row_groups import Run, read_footer, runs_of, unpack_run
from megamm.data.streaming.shard_bytes import GrowingCopy, ShardBytes
from megamm.data.streaming.shard_cache import Facts, size_of
from megamm.data.streaming.shard_list import ROWS_A_SHARD, SentRow, StreamedSet
from megamm.data.streaming.shard_order import Cursor, Piece
from megamm.data.streaming.token_runs import TokenRuns, token_runs
from megamm.errors import BadSample, UserError

_SMALL = 2**14  # Up to this many bytes, a shard is one piece.
_HEAD = 512  # bytes that tell a shard's kind
_PLACE = re.compile(r"(, (?:line|sample|row|document) )(\d+)")


def fetch_piece(dataset: StreamedSet, cursor: Cursor) -> tuple[Piece, list[str]]:
    """Brings the piece into the cache, and returns it with its container's notices."""
    with PieceFile(dataset, cursor).opened() as file:
        return file.piece, file.notices


def read_rows(dataset: StreamedSet, piece: Piece, rows: Sequence[int]) -> dict[int, SentRow]:
    sent = {}
    with reopened(dataset, piece) as file:
        for row in rows:
            where = file.where(row - piece.rows.start)
            try:
                sent[row] = SentRow(where, pickle.dumps(file[row - piece.rows.start]))
            except BadSample as error:
                sent[row] = SentRow(where, fault=str(error))
    return sent


@contextlib.contextmanager
def reopened(dataset: StreamedSet, piece: Piece, is_expected: bool = True) -> Iterator["PieceFile"]:
    """Yields a piece that was fetched earlier. If the cache has dropped it, it is fetched again."""
    with PieceFile(dataset, piece.cursor).opened() as file:
        if file.piece != piece:
            raise UserError(f"{file.path} changed while it was in use. Start the run again.")
        if file.was_fetched and is_expected:
            _say_once(
                "notice: rows that are in use had left the cache, and are fetched again. Raise --streaming-cache-gib."
            )
        yield file


class PieceFile:
    """A piece's rows, numbered from 0, and named by their places in the shard."""

    piece: Piece
    notices: list[str]

    def __init__(self, dataset: StreamedSet, cursor: Cursor) -> None:
        self._shard, self._cache, self._cursor = dataset.shards[cursor.shard], dataset.cache, cursor
        self._bytes = ShardBytes(self._shard, self._cache)
        self.path, self.was_fetched = self._shard.path, False
        if cursor.size not in (None, self._bytes.size):
            raise UserError(
                f"{self.path} has changed since it was opened. Restore it, or rename it and pass --on-changed-data "
                "continue."
            )
        self._kind, self._head = "whole", b""
        self._runs: list[Run] | TokenRuns = token_runs(self._bytes, cursor.piece_rows) or []
        if self._runs:
            self._kind = "tokens"
        elif self._bytes.size > _SMALL:
            with self._cache.entry(f"head-{self._bytes.identity}", self._read_head) as (folder, facts):
                self._kind, self._head = facts["kind"], (folder / "head").read_bytes()
        if self._kind == "parquet":
            self._runs = runs_of(self._bytes, self._head, cursor.piece_rows)

    @contextlib.contextmanager
    def opened(self) -> Iterator["PieceFile"]:
        cursor, shard = self._cursor, self._shard
        extent = self._run if self._runs else () if self._kind == "whole" else (cursor.offset, cursor.piece_rows)
        name = name_for(self._bytes.identity, extent, shard.file.excluded, shard.options.columns.describe())
        with self._cache.entry(f"piece-{name}", self._fill) as (folder, facts), self._opened_rows(folder) as self._rows:
            first, after = self._first_row, None
            if facts["stop"] is not None:
                rows, records = first + len(self._rows), cursor.records + facts["records"]
                after = cursor._replace(offset=facts["stop"], rows=rows, records=records, size=self._bytes.size)
            elif cursor.offset + 1 < len(self._runs):
                after = cursor._replace(offset=cursor.offset + 1, size=self._bytes.size)
            first += cursor.shard * ROWS_A_SHARD
            self.piece = Piece(cursor, range(first, first + len(self._rows)), facts["size"], after)
            self.notices = [self._renamed(notice) for notice in getattr(self._rows, "notices", ())]
            yield self

    def __getitem__(self, index: int) -> Any:
        return self._rows[index]

    def where(self, index: int) -> str:
        before = self._first_row if self._runs else self._cursor.records
        place = self._rows.where(index).removeprefix(str(self._copy))
        return str(self.path) + _PLACE.sub(lambda found: f"{found[1]}{int(found[2]) + before}", place, count=1)

    @functools.cached_property
    def _run(self) -> Run:
        offset, salt = self._cursor.offset, self._cursor.salt
        return self._runs[offset if salt is None else permutation(len(self._runs), salt)[offset]]

    @property
    def _first_row(self) -> int:
        return self._run.first_row if self._runs else self._cursor.rows

    def _read_head(self, folder: Path) -> Facts:
        """Keeps a Parquet file's footer, or what was read of another's start, which its first piece begins with."""
        with (folder / "head").open("w+b") as file:
            kind = _kind_of(self.path.name, io.BufferedReader(GrowingCopy(self._bytes, 0, file)))
        if kind == "parquet":
            (folder / "head").write_bytes(read_footer(self._bytes))
        return {"kind": kind}

    def _fill(self, folder: Path) -> Facts:
        cursor, shard, copy = self._cursor, self._bytes, self._copy_in(folder)
        self.was_fetched, records, stop = True, 0, None
        copy.parent.mkdir()
        if self._runs:
            self._cache.check_fits(f"a piece of {self.path}", size := self._run.stop - self._run.start)
            if isinstance(self._runs, TokenRuns):
                self._runs.copy(shard, self._run, copy)
            else:
                unpack_run(shard, self._head, self._run, copy)
        else:
            with copy.open("w+b") as file:
                file.write(b"" if cursor.offset else self._head)
                if self._kind == "whole":
                    self._cache.check_fits(self.path, shard.size)
                    shard.copy(len(self._head), shard.size, file)
                else:
                    records, stop = cut_records(shard, cursor, file, is_tar=self._kind == "tar")
            size = (stop or shard.size) - cursor.offset
        with self._opened_rows(folder):  # Its index and unpacked copy count towards the limit.
            self._cache.check_fits(f"a piece of {self.path}", size_of(folder))
        return {"records": records, "stop": stop, "size": size}

    def _copy_in(self, folder: Path) -> Path:
        return folder / "copy" / self.path.name[-100:]  # Text and tables are known by their names.

    @contextlib.contextmanager
    def _opened_rows(self, folder: Path) -> Iterator[Rows]:
        self._copy = self._copy_in(folder)
        shard = replace(self._shard.file, path=self._copy)
        try:
            if self._kind == "tar":
                yield TarRows(shard, folder)
            elif self._kind in ("lines", "text"):
                yield JsonRows(self._copy, folder, is_text=self._kind == "text", by_lines=True)
            else:
                yield open_rows(shard, folder, self._shard.options.columns)
        except UserError as error:
            raise type(error)(self._renamed(str(error))) from None
        finally:
            arrow_rows.unmap_tables()  # or a piece that has left the cache would keep its space on the disk

    def _renamed(self, text: str) -> str:
        return text.replace(str(self._copy), str(self.path))


def _kind_of(name: str, file: io.BufferedReader) -> str:
    """Returns "whole" for all that cannot be cut, or that only its reader can judge."""
    head = file.read(_HEAD)
    if is_tar(head):
        return "tar"
    if head.startswith(b"PAR1"):
        return "parquet"
    if b"\0" in head or not json.detect_encoding(head).startswith("utf-8"):  # Nearly any packed file has a zero there.
        return "whole"
    text = head.decode("utf-8-sig", errors="replace")
    if name.lower().endswith(".txt") and not re.match(r'[\s[]*{\s*"', text):
        return "whole" if "\N{REPLACEMENT CHARACTER}" in text[:-1] else "text"
    if re.match(r'[ \t]*{[ \t]*"', text):
        file.seek(0)
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(file.readline(limits.ROW_BYTES))
            return "lines"
    return "whole"


@functools.cache
def _say_once(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
