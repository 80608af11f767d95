"""The cells of a CSV or TSV file, as text."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import IO, Any

from megamm.data import limits
from megamm.data.sources.containers.expansion import is_gzipped, open_unpacked
from megamm.data.sources.containers.sheet_table import SAMPLE, SheetLine, filled, find_header
from megamm.errors import UserError
from megamm.storage import AnyPath

_SEPARATORS = ",;\t|"
_SAMPLED_LINES = 2000
_UNDECODED = re.compile("[\udc80-\udcff]")
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*')  # Excel's


def read_csv(path: AnyPath, known: Collection[str]) -> Iterator[SheetLine]:
    """Returns the filled lines. The separator is the one under which the first lines best form a table."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))
    with open_unpacked(path) as file:
        encoding = json.detect_encoding(file.read(4))
        while is_gzipped(path) and file.read(2**20):
            pass  # One that expands too far is refused now, and not after millions of rows.
        file.seek(0)
        lines = _lines(path, io.TextIOWrapper(file, encoding, "surrogateescape"))
        head = _head(lines)
        is_tsv = path.name.lower().removesuffix(".gz").endswith(".tsv")
        separators = "\t" + _SEPARATORS if is_tsv else _SEPARATORS
        if head and (declared := _SEPARATOR_LINE.fullmatch(head[0])):
            head[0], separators = "\n", declared[1]
        _, dialect = max((_try_separator(head, one, known) for one in separators), key=lambda tried: tried[0])
        last = 0
        try:
            reader = csv.reader(itertools.chain(head, lines), strict=True, **dialect)
            for cells in reader:
                yield from filled([SheetLine(last + 1, cells)])
                last = reader.line_num
        except csv.Error as error:
            raise UserError(
                f"{path}, line {last + 1}: is not valid CSV ({error}). A cell that starts with a quote must end with "
                "one, and has each quote within it twice."
            ) from None


def _lines(path: AnyPath, text: IO[str]) -> Iterator[str]:
    number = 0
    try:
        for number, line in enumerate(iter(lambda: text.readline(limits.ROW_BYTES), ""), 1):
            if len(line) == limits.ROW_BYTES:
                raise UserError(f"{path}, line {number}: is longer than {limits.ROW_BYTES >> 20} MiB. Split it.")
            if _UNDECODED.search(line):
                raise UserError(f'{path}, line {number}: is not UTF-8 text. Save the file as "CSV UTF-8", or as xlsx.')
            yield line
    except UnicodeError:
        raise UserError(f'{path} is damaged after line {number}. Save it again as "CSV UTF-8".') from None


def _head(lines: Iterable[str]) -> list[str]:
    head, size = [], 0
    for line in lines:
        head.append(line)
        size += len(line)
        if len(head) == _SAMPLED_LINES or size > 2**20:
            break
    return head


def _try_separator(head: list[str], separator: str, known: Collection[str]) -> tuple[tuple[float, ...], dict[str, Any]]:
    """Returns how well the lines form a table, and the options of the reader that gives it."""
    records, last = [], 0
    reader = csv.reader(head, delimiter=separator)
    with contextlib.suppress(csv.Error):
        for cells in reader:
            records.append(SheetLine(last + 1, cells))
            last = reader.line_num
    if not (sample := list(itertools.islice(filled(records), SAMPLE))):
        return (), {"delimiter": separator}
    header, *rows = sample[find_header(sample, known) :]
    fitting = sum(row.span <= len(header.cells) for row in rows) / max(len(rows), 1)
    is_spaced = header.span > 1 and all(cell.startswith(" ") for cell in header.cells[1 : header.span])
    score = (header.count_known(known), header.span > 1, fitting, -header.line, header.span)
    return score, {"delimiter": separator, "skipinitialspace": is_spaced}
