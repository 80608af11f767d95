"""The cells of an Excel workbook, as the text that they show."""

import contextlib
import datetime
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

import openpyxl
from openpyxl.utils import range_boundaries
from openpyxl.utils.escape import unescape

from megamm.data.sources.containers.expansion import check_expansion
from megamm.data.sources.containers.sheet_table import Fault, SheetLine, filled
from megamm.errors import UserError
from megamm.storage import AnyPath, size_of

_LAST_ROW = 2**20  # of any sheet
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})["']""")
_DECORATION = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].')
_DIGITS = re.compile(r"[^0#?]*[#,]*(0+)(?:\.(0+))?[^0#?Ee/,]*")
_UNCOMPUTED = Fault("a formula that was never computed. Open the file in a spreadsheet and save it.")


class Workbook:
    def __init__(self, path: AnyPath, stack: contextlib.ExitStack) -> None:
        archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(path.open("rb"))))
        check_expansion(path, size_of(path), sum(member.file_size for member in archive.infolist()))
        self.has_pictures = any(name.startswith("xl/media/") and name[-1] != "/" for name in archive.namelist())
        self._path, self._stack = path, stack
        self._formulas, self._values = self._load(data_only=False), None
        self.titles = [sheet.title for sheet in self._formulas.worksheets if sheet.sheet_state == "visible"]

    def records(self, title: str) -> Iterator[SheetLine]:
        """Yields a sheet's filled rows. Cells that are merged down a column all have the value of the first."""
        merged_until = _merged_down(self._formulas[title])
        carried: dict[int, tuple[str, int]] = {}  # column -> text, last row
        for number, cells in self._texts(title):
            carried = {column: held for column, held in carried.items() if held[1] >= number}
            if not any(cells):
                continue
            cells += [""] * (max(carried, default=0) - len(cells))
            for column, (text, _) in carried.items():
                cells[column - 1] = text
            for column, last in merged_until.get(number, ()):
                if column <= len(cells):
                    carried[column] = cells[column - 1], last
            yield from filled([SheetLine(number, cells)])

    def _load(self, data_only: bool) -> Any:
        file = self._stack.enter_context(self._path.open("rb"))  # Given a path, openpyxl would go by its name.
        return openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)

    def _texts(self, title: str) -> Iterator[tuple[int, list[str]]]:
        """Yields each row's number and texts. Read for their values alone, uncomputed formulas would pass for empty."""
        computed = None
        for number, row in _rows(self._formulas[title]):
            if any(cell.data_type == "f" for cell in row):
                self._values = self._values or self._load(data_only=True)
                computed = computed or _rows(self._values[title])
                values = next(cells for at, cells in computed if at == number)
                yield number, [_text(new, old.data_type == "f") for old, new in zip(row, values, strict=True)]
            else:
                yield number, [_text(cell, False) for cell in row]


@contextlib.contextmanager
def open_workbook(path: AnyPath) -> Iterator[Workbook]:
    try:
        with contextlib.ExitStack() as stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it leaves out
            yield Workbook(path, stack)
    except (zipfile.BadZipFile, zlib.error, SyntaxError, LookupError, TypeError, ValueError, EOFError) as error:
        raise UserError(f"{path} is a damaged workbook ({str(error)[:120]}). Save it again, as xlsx or CSV.") from None


def _rows(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # Some writers state wrong ones, which would cut the sheet off.
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > _LAST_ROW:
            raise ValueError(f"it has more than {_LAST_ROW:,} rows")
        yield number, row


def _merged_down(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """Returns (column, last row) by first row. openpyxl gives merged cells only for a sheet that it loads whole."""
    ranges, tail = set(), b""
    with sheet._get_source() as source:
        while chunk := source.read(2**20):
            ranges.update(_MERGED.findall(tail + chunk))
            tail = chunk[-100:]
    merged: dict[int, list[tuple[int, int]]] = {}
    for column, first, _, last in (range_boundaries(cells.decode()) for cells in ranges):
        merged.setdefault(first, []).append((column, last))
    return merged


def _text(cell: Any, is_formula: bool) -> str:
    value = cell.value
    if value is None:
        return _UNCOMPUTED if is_formula and cell.data_type == "n" else ""
    if cell.data_type == "e":
        return Fault(f"the error {value}, or a picture. Give text there, or a picture's path.")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _number(value: float, number_format: str) -> str:
    """Writes a number with its format's zeros and percent sign. Separators and currencies depend on the locale."""
    number = Decimal(f"{value:.15g}" if isinstance(value, float) else value)  # Excel keeps 15 digits.
    pattern = _DECORATION.sub("", number_format).partition(";")[0]
    if not (digits := _DIGITS.fullmatch(pattern)) or not number.is_finite():
        return f"{number:f}"
    percent = "%" if "%" in pattern else ""
    places = len(digits[2] or "")
    number = number * 100 if percent else number
    number = number.quantize(Decimal(1).scaleb(-places), ROUND_HALF_UP, Context(prec=1000))
    width = len(digits[1]) + (places + 1 if places else 0) + (1 if number < 0 else 0)
    return f"{number:0{width}f}{percent}"
