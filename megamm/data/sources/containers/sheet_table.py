"""Finds the table in a sheet's cells: its header below any title, and its rows."""

import re
import statistics
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from megamm.errors import UserError

SAMPLE = 100  # filled lines, among which the header is looked for
_RULE = re.compile(r"\s*([-=_])\1{2,}\s*")
_FENCE = re.compile(r"\s*(`{3,}|~{3,}) ?\w*\s*")


class Fault(str):
    """Stands for a cell that has no usable value, and says why."""


class SheetLine(NamedTuple):
    line: int
    cells: list[str]

    @property
    def span(self) -> int:
        """Returns the number of cells up to the last that is filled."""
        return next((place for place in range(len(self.cells), 0, -1) if self.cells[place - 1].strip()), 0)

    def count_known(self, known: Collection[str]) -> int:
        return len({name for cell in self.cells if (name := cell.strip().lower()) in known})


def filled(records: Iterable[SheetLine]) -> Iterator[SheetLine]:
    """Leaves out empty lines, and lines of dashes."""
    for record in records:
        cells = [cell for cell in record.cells if cell.strip()]
        if cells and not (len(cells) > 1 and all(map(_RULE.fullmatch, cells))):
            yield record


def find_header(sample: Sequence[SheetLine], known: Collection[str]) -> int:
    """Returns the header's place among the first filled lines. `known` has the names of columns that can be read.

    A title is narrower than the table. Lines such as `Exported;Monday` may be as wide, so known names go first. One
    such name could also be an answer, and counts only where a table could begin.
    """
    spans = [record.span for record in sample]
    is_wide = [span >= statistics.median_low(spans[place + 1 :] or [0]) for place, span in enumerate(spans)]
    for place, record in enumerate(sample):
        begins = place == 0 or not is_wide[place - 1] or record.line > sample[place - 1].line + 1
        count = record.count_known(known)
        if count > 1 or (count and is_wide[place] and begins):
            return place
    return is_wide.index(True)


def without_fences(records: Iterable[SheetLine], subject: str) -> Iterator[SheetLine]:
    """Refuses a line such as ```csv, which comes along when a table is copied from a Markdown page."""
    for record in records:
        if _FENCE.fullmatch(record.cells[0]) and record.span == 1:
            raise UserError(f"{subject} {record.line}: is a Markdown fence. Delete the fences, and all outside them.")
        yield record


def column_names(header: SheetLine, subject: str) -> list[str]:
    names = [cell.strip() or f"column {place + 1}" for place, cell in enumerate(header.cells)]
    if not header.cells[0].strip() and header.cells[1].strip():
        names[0] = "Unnamed: 0"  # the index that pandas writes, under the name that it reads it by
    seen = set()
    for name in names:
        if name.lower() in seen:
            raise UserError(f"{subject} {header.line}: the header has `{name[:80]}` twice. Rename one of the columns.")
        seen.add(name.lower())
    return names


def table_rows(
    header: SheetLine, names: list[str], records: Iterable[SheetLine], ignored: Collection[str], is_grid: bool
) -> Iterator[tuple[int, dict[str, Any] | str]]:
    """Yields each line's number, with its filled cells by column or with why it cannot be read.

    In a grid, a cell beyond the header is a column of its own. In text it is a sign of a cell that was cut in two.
    """
    for record in records:
        span = record.span
        if span > 1 and record.cells[:span] == header.cells[: header.span]:  # tables that were joined
            continue
        if span > len(names) and not is_grid:
            remedy = "Quote a cell that holds the separator."
            yield record.line, f"has {span} cells under a header of {len(names)}. {remedy}"
            continue
        columns = [*names, *(f"column {place + 1}" for place in range(len(names), span))]
        cells = {name: cell for name, cell in zip(columns, record.cells, strict=False) if cell.strip()}
        faults = [name for name, cell in cells.items() if isinstance(cell, Fault) and name.lower() not in ignored]
        yield record.line, f"has in `{faults[0]}` {cells[faults[0]]}" if faults else cells
