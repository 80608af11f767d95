"""The rows of a JSON Lines file, a JSON array or a text file, gzipped or not. A pre-packed row counts as its items."""

import codecs
import contextlib
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from megamm.data import limits
from megamm.data.sources.containers.expansion import is_gzipped, open_unpacked
from megamm.data.sources.containers.index import Index, RowLocation, Summary
from megamm.data.sources.json_text import decode_text, parse_json
from megamm.errors import BadSample, UserError
from megamm.storage import AnyPath

_CHUNK = 2**20
_BOM = codecs.BOM_UTF8
_NOT_JSON = object()
_MESSAGE_KEYS = ({"role", "content"}, {"from", "value"}, {"role", "value"})
_SPACE = re.compile(r"[ \t\r\n]*")
_SPACE_OR_COMMA = re.compile(r"[ \t\r\n,]*")
# Scans read bytes as Latin-1, so that a place in the text is a place in the file.
_decode_at = json.JSONDecoder().raw_decode


class JsonRows:
    def __init__(self, path: AnyPath, cache: Path, is_text: bool, by_lines: bool = False) -> None:
        """With `is_text`, each line is a document. `by_lines` says that each is a row, whatever the first is like."""
        self._path, self._is_text = path, is_text
        self._index = Index(path, functools.partial(_scan, is_text, by_lines), cache)
        self.name, self.digest = path.name, self._index.digest

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Any:
        location = self._index[index]
        if location.stop - location.start > limits.ROW_BYTES:
            raise BadSample(f"is larger than {limits.ROW_BYTES >> 20} MiB. Split it, or save its media as files.")
        content = self._index.read(location).rstrip(b"\r\n")
        return {"text": decode_text(content)} if self._is_text else parse_json(content)

    def where(self, index: int) -> str:
        location = self._index[index]
        place = f"line {location.line}" if location.line else f"row {location.row}"
        if location.item:
            place += f", item {location.item}"
        return f"{self._path}, {place}"


def _scan(is_text: bool, by_lines: bool, path: AnyPath, copy: IO[bytes], summary: Summary) -> Iterator[RowLocation]:
    with open_unpacked(path) as file:
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        is_utf8 = encoding.startswith("utf-8")
        readable = file if is_utf8 and not is_gzipped(path) else copy
        chunks = iter(lambda: file.read(_CHUNK), b"")
        try:
            for chunk in chunks if is_utf8 else map(str.encode, codecs.iterdecode(chunks, encoding)):
                summary.update(chunk)
                if readable is copy:
                    copy.write(chunk)
        except UnicodeError:
            raise UserError(f"{path} starts as {encoding} text but does not stay so. Save it as UTF-8.") from None
        readable.seek(0)
        start = len(_BOM) if readable.read(len(_BOM)) == _BOM else 0
        readable.seek(start)
        by_lines = by_lines or is_text or _has_a_row_a_line(path, readable)
        readable.seek(start)
        yield from _scan_lines(readable, is_text) if by_lines else _Document(path, readable).scan()


def _has_a_row_a_line(path: AnyPath, file: IO[bytes]) -> bool:
    lines = (line for line in iter(lambda: file.readline(limits.ROW_BYTES), b"") if line.strip())
    first = next(lines, b"{}").strip().decode("latin-1")
    if _parsed(first) is not _NOT_JSON:
        return not first.startswith("[") or next(lines, None) is not None
    head = first + "\n" + file.read(_CHUNK).decode("latin-1")
    if not re.search(r"^[ \t]*[{[]", head, re.MULTILINE):
        raise UserError(
            f"{path} is not JSON, JSON Lines, Parquet, Arrow or a tar. Save it as one of those. "
            "A table's name must end in .csv or .tsv, and a mixture's in .yaml."
        )
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(_decode_at(head)[0], dict):  # objects that span lines or share one
            return False
    return not first.startswith("[")


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _NOT_JSON


def _scan_lines(file: IO[bytes], is_text: bool) -> Iterator[RowLocation]:
    stop = file.tell()
    for number, line in enumerate(iter(lambda: file.readline(limits.ROW_BYTES), b""), 1):
        start, stop, rest = stop, stop + len(line), line
        while len(rest) == limits.ROW_BYTES and not rest.endswith(b"\n"):
            rest = file.readline(limits.ROW_BYTES)
            stop += len(rest)
        if line[:1] == b"{":  # nearly always
            yield RowLocation(start, stop, number)
            continue
        opening = line.removeprefix(_BOM).lstrip()
        text = opening.decode("latin-1")
        if text.startswith("[") and not is_text and _is_pack(pack := _parsed(text)):
            yield from _items(text, len(pack), RowLocation(start + len(line) - len(opening), stop, line=number))
        elif opening:
            yield RowLocation(start, stop, number)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(keys <= value.keys() for keys in _MESSAGE_KEYS)


def _is_pack(value: Any) -> bool:
    """Returns whether the value lists several rows. Messages are one, and so is EasyDistill's text and image."""
    return isinstance(value, list) and bool(value) and not _is_message(value[0]) and not isinstance(value[0], str)


def _items(text: str, count: int, pack: RowLocation) -> Iterator[RowLocation]:
    stop = 1
    for item in range(1, count + 1):
        start = _SPACE_OR_COMMA.match(text, stop).end()  # type: ignore[union-attr]
        _, stop = _decode_at(text, start)
        yield pack._replace(start=pack.start + start, stop=pack.start + stop, item=item)


class _Document:
    """Arrays of rows, or rows that span lines. Python's own parser finds where each ends, a window at a time."""

    def __init__(self, path: AnyPath, file: IO[bytes]) -> None:
        self._path, self._file = path, file
        self._text, self._at = "", 0
        self._offset, self._lines = file.tell(), 0  # before the window
        self._rows = 0

    def scan(self) -> Iterator[RowLocation]:
        while opening := self._peek():
            yield from self._array() if opening == "[" else self._locations(*self._value())

    def _array(self) -> Iterator[RowLocation]:
        opened, is_conversation = self._offset + self._at, None
        self._at += 1
        while self._peek() != "]":
            if is_conversation is not None:
                if self._peek() != ",":
                    raise self._fault("expecting ',' or ']'", self._at)
                self._at += 1
            value, start = self._value()
            is_conversation = _is_message(value) if is_conversation is None else is_conversation
            if not is_conversation:
                yield from self._locations(value, start)
        self._at += 1
        if is_conversation:
            self._rows += 1
            yield RowLocation(opened, self._offset + self._at, row=self._rows)

    def _locations(self, value: Any, start: int) -> Iterator[RowLocation]:
        self._rows += 1
        location = RowLocation(self._offset + start, self._offset + self._at, row=self._rows)
        return _items(self._text[start : self._at], len(value), location) if _is_pack(value) else iter([location])

    def _peek(self) -> str:
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def _value(self) -> tuple[Any, int]:
        self._peek()
        while True:
            try:
                start = self._at
                value, self._at = _decode_at(self._text, start)
                return value, start
            except json.JSONDecodeError as error:  # The window may just end inside the row.
                within_row = error.pos - self._at  # Reading on moves the window.
                if len(self._text) - self._at > limits.ROW_BYTES:
                    raise self._fault(f"{error.msg}, or a row over {limits.ROW_BYTES >> 20} MiB", error.pos) from None
                if not self._read_on():
                    raise self._fault(error.msg, self._at + within_row) from None
            except (RecursionError, ValueError):
                raise self._fault(f"a huge number, or over {limits.NESTING} levels of nesting", self._at) from None

    def _read_on(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self._text) - self._at))
        self._lines += self._text.count("\n", 0, self._at)
        self._offset += self._at
        self._text, self._at = self._text[self._at :] + more.decode("latin-1"), 0
        return bool(more)

    def _fault(self, what: str, at: int) -> UserError:
        line = self._lines + self._text.count("\n", 0, at) + 1
        return UserError(
            f"{self._path}, line {line}: is not valid JSON ({what}, at byte {self._offset + at:,}). "
            "Fix the file, or save one JSON object a line."
        )
