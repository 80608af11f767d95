"""The rows of a CSV or TSV file or of a workbook. The scan writes them to the cache as JSON, each cell as text."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from megamm.data.sources.containers.csv_cells import read_csv
from megamm.data.sources.containers.expansion import check_expansion
from megamm.data.sources.containers.index import Index, RowLocation, Summary
from megamm.data.sources.containers.sheet_table import (
    SAMPLE,
    SheetLine,
    column_names,
    find_header,
    table_rows,
    without_fences,
)
from megamm.data.sources.containers.split_names import split_of
from megamm.data.sources.formats import names
from megamm.data.sources.formats.columns import Columns
from megamm.data.sources.formats.fields import as_list, normal
from megamm.data.sources.formats.locate import kind_of
from megamm.errors import BadSample, UserError
from megamm.storage import AnyPath, size_of

_KNOWN = names.FIELDS.union(*names.OTHER_MEDIA.values(), ["file_name"])


class _Table(NamedTuple):
    title: str  # of its sheet, in a workbook
    sample: list[SheetLine]  # its first lines
    header: int  # a place in `sample`
    rest: Iterator[SheetLine]

    @property
    def columns(self) -> set[str]:
        return set(map(normal, self.sample[self.header].cells)) - {""}


class SheetRows:
    def __init__(self, path: AnyPath, cache: Path, columns: Columns, is_workbook: bool) -> None:
        mapped = sorted(normal(column) for given in columns.mapped.values() for column in as_list(given))
        self._known, self._ignored = _KNOWN.union(mapped), sorted(map(normal, columns.ignored))
        self._path, self._is_workbook = path, is_workbook
        scan = self._scan_workbook if is_workbook else self._scan_csv
        self._index = Index(path, scan, cache, ["sheet", mapped, self._ignored])
        self.name, self.digest = path.name, self._index.digest
        self.notices = [f"{path}: {notice}" for notice in self._index.notices]

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Any:
        _, row = json.loads(self._index.read(self._index[index]))
        if isinstance(row, str):
            raise BadSample(row)
        return row

    def where(self, index: int) -> str:
        location = self._index[index]
        if not self._is_workbook:
            return f"{self._path}, line {location.line}"
        title, _ = json.loads(self._index.read(location))
        return f"{self._path}, sheet {title}, row {location.line}"

    def _scan_csv(self, path: AnyPath, copy: IO[bytes], summary: Summary) -> Iterator[RowLocation]:
        if table := self._table("", read_csv(path, self._known)):
            yield from self._write(table, copy, summary)

    def _scan_workbook(self, path: AnyPath, copy: IO[bytes], summary: Summary) -> Iterator[RowLocation]:
        """Reads the sheet with the most known columns, and those with the same header."""
        from megamm.data.sources.containers.xlsx_cells import open_workbook  # It takes a while to import.

        with open_workbook(path) as workbook:
            tables = [table for title in workbook.titles if (table := self._table(title, workbook.records(title)))]
            if not tables:
                return
            main = max(tables, key=lambda table: table.sample[table.header].count_known(self._known))
            read = [table for table in tables if table.columns == main.columns]
            if len({split_of(table.title) or "train" for table in read}) > 1:
                titles = ", ".join(table.title for table in read)
                raise UserError(f"{path} has sheets of several splits ({titles}). Save each as a file of its own.")
            if others := [table.title for table in tables if table.columns != main.columns]:
                summary.notices.append(f"sheets with other columns than {main.title} are not read: {', '.join(others)}")
            if workbook.has_pictures:
                if not any("." in cell and kind_of(cell.strip()) for record in main.sample for cell in record.cells):
                    raise UserError(
                        f"{path} has pictures on its sheets, which are not read. Save them as files and give their "
                        "paths in a column, or delete them."
                    )
                summary.notices.append("the pictures on its sheets are not read")
            size = size_of(path)
            for table in read:
                for location in self._write(table, copy, summary):
                    check_expansion(path, size, location.stop)  # Any number of cells may share one stored text.
                    yield location

    def _table(self, title: str, records: Iterator[SheetLine]) -> _Table | None:
        sample = list(itertools.islice(records, SAMPLE))
        return _Table(title, sample, find_header(sample, self._known), records) if sample else None

    def _write(self, table: _Table, copy: IO[bytes], summary: Summary) -> Iterator[RowLocation]:
        place = f"sheet {table.title}, row" if table.title else "line"
        subject = f"{self._path}, {place}"
        *_, header = without_fences(table.sample[: table.header + 1], subject)
        records: Iterator[SheetLine] = itertools.chain(table.sample[table.header + 1 :], table.rest)
        if header.span > 1 or not header.count_known(self._known):  # One column of text may hold a page's lines.
            records = without_fences(records, subject)
        if table.header:
            summary.notices.append(f"{place} {header.line} is read as the header, and what stands above it is left out")
        columns = column_names(header, subject)
        for line, row in table_rows(header, columns, records, self._ignored, self._is_workbook):
            content = json.dumps([table.title, row], ensure_ascii=False).encode(errors="surrogatepass")
            summary.update(content)
            start = copy.tell()
            yield RowLocation(start, start + copy.write(content), line)
