"""CSV, TSV and xlsx as spreadsheets save them."""

import csv
import datetime
import gzip
import io
import random
import zipfile

import openpyxl
import openpyxl.drawing.image
import pytest
from PIL import Image

from megamm.errors import BadSample, UserError
from tests.support.reading import contents, open_data, texts

HEADER = ["Image", "Question", "Answer"]
ROWS = [["a.png", 'Which "colour", é猫?', "Red; bright\n\nand\twarm"], ["b.png", "Total?", "007,50"]]
TABLE = [HEADER, *ROWS]
LAYOUTS = {
    "plain": TABLE,
    "title": [["Receipts, March; 2024"], [], *TABLE],
    "padded title": [["Answers", "", ""], ["", "", ""], *TABLE],
    "facts above": [["Exported", "Monday", "noon"], ["By", "Ann", "Lee"], *TABLE],
    "empty rows": [[], HEADER, ["", "", ""], ROWS[0], [" "], ["---", "---", "---"], ROWS[1], []],
    "empty columns": [["", "", *row, ""] for row in TABLE],
    "index": [[str(number or ""), *row] for number, row in enumerate(TABLE)],
    "joined": [HEADER, ROWS[0], HEADER, ROWS[1]],
    "spaces in the header": [[f"{name} " for name in HEADER], *ROWS],
}


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def book(rows, **other_sheets):
    workbook = openpyxl.Workbook()
    for sheet, table in [(workbook.active, rows), *((workbook.create_sheet(k), v) for k, v in other_sheets.items())]:
        for row in table:
            sheet.append(row)
    return workbook


@pytest.fixture
def read(tmp_path):
    def open_sheet(content, name="rows.csv", **columns):
        if isinstance(content, openpyxl.Workbook):
            content.save(tmp_path / (name := "rows.xlsx"))
        else:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_data(tmp_path / name, cache=tmp_path / "cache", **columns)

    return open_sheet


@pytest.fixture
def wanted(tmp_path):
    return [[tmp_path / image, question, answer] for image, question, answer in ROWS]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_table_is_found_in_any_layout_and_format(read, wanted, layout):
    for content in (book(LAYOUTS[layout]), *(as_csv(LAYOUTS[layout], delimiter=one) for one in ",;\t")):
        dataset = read(content)
        assert (contents(dataset), dataset[0].unread) == (wanted, ())


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (as_csv(TABLE).encode("utf-8-sig"), "a.CSV"),
        (as_csv(TABLE, delimiter="\t").encode("utf-16"), "a.tsv"),
        (as_csv(TABLE, lineterminator="\n").replace("\n", "\r\n"), "a.csv"),
        (as_csv(TABLE, lineterminator="\n").replace("\n", "\r"), "a.csv"),
        (as_csv(TABLE, quoting=csv.QUOTE_ALL).replace('","', '", "').strip(), "a.csv"),
        ("sep=:\r\n" + as_csv(TABLE, delimiter=":"), "a.csv"),
        (gzip.compress(as_csv(TABLE).encode()), "a.csv.gz"),
    ],
    ids=range(7),
)
def test_encodings_line_ends_and_quoting_change_nothing(read, wanted, content, name):
    assert contents(read(content, name)) == wanted


def test_any_text_comes_back_as_it_was_written(read):
    chance = random.Random(0)
    for separator, count in [(",", 3), (";", 40), ("\t", 3000)]:
        rows = [["x" + "".join(chance.choices('ab ,;\t|"\n0é', k=30)) for _ in "qa"] for _ in range(count)]
        dataset = read(as_csv([["q", "a"], *rows], delimiter=separator), mapped={"question": "q", "answer": "a"})
        assert contents(dataset) == rows


def test_one_column_keeps_its_commas_and_an_answer_is_no_header(read):
    assert texts(read("text\nHello, world\nYes, quite, so\n")) == ["Hello, world", "Yes, quite, so"]
    assert texts(read("question,answer\nWhat is it?,image\ntext,caption\n")) == ["image", "caption"]


def test_what_stands_above_the_header_is_reported_and_rows_are_named_by_their_line(read, capsys):
    assert read(as_csv(LAYOUTS["title"])).where(1).endswith("rows.csv, line 7")
    assert "line 3 is read as the header" in capsys.readouterr().err
    assert read(book(LAYOUTS["title"])).where(1).endswith("rows.xlsx, sheet Sheet, row 5")


def test_a_fence_is_refused_in_a_workbook_too_and_is_text_within_a_cell_or_a_single_column(read):
    with pytest.raises(UserError, match=r"rows\.xlsx, sheet Sheet, row 1: is a Markdown fence"):
        read(book([["```csv"], *TABLE, ["```"]]))
    assert texts(read(as_csv([["question", "answer"], ["q", "```\na\n```"], ["```", "b"]]))) == ["```\na\n```", "b"]
    assert texts(read("text\n```python\npass\n```\n")) == ["```python", "pass", "```"]


def test_a_row_with_a_cell_too_many_or_no_answer_is_one_bad_sample(read):
    dataset = read("question,answer\nTotal?,7,50\nq,\nq,a\n")
    for row, message in enumerate(["has 3 cells under a header of 2", "a question and its answer"]):
        with pytest.raises(BadSample, match=message):
            dataset[row]
    assert dataset[2].turns[1].parts == ("a",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('question,answer\nq,a\nq,"never closed\nq,a\n', "line 3: is not valid CSV"),
        ("question,answer\nq,é\n".encode("cp1252"), 'line 2: is not UTF-8 text. Save the file as "CSV UTF-8"'),
        ("question,answer,Answer\nq,a,b\n", "line 1: the header has `Answer` twice"),
        ("```csv\nquestion,answer\nq,a\n```\n", "line 1: is a Markdown fence"),
        ("Here it is:\n\n~~~\ntext\na\n~~~\n", "line 3: is a Markdown fence"),
        ("```\ntext\na\n```\n", "line 1: is a Markdown fence"),
        ("question,answer\n" + "q,a\n" * 200 + "```,\n", "line 202: is a Markdown fence"),
        ("question,answer\n", "has no rows"),
        ("", "has no rows"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "an old Excel workbook"),
    ],
)
def test_an_unusable_table_is_named_with_the_cause(read, content, message):
    with pytest.raises(UserError, match=rf"rows\.csv.*{message}"):
        read(content)


def test_a_workbook_s_cells_are_the_text_that_they_show(read):
    cells = [
        (7, "General", "7"),
        (0.1 + 0.2, "General", "0.3"),
        (7.5, "000.00", "007.50"),
        (-2.675, "0.00", "-2.68"),
        (0.125, "0.0%", "12.5%"),
        (1234.5, '#,##0.00 "€"', "1234.50"),
        (datetime.datetime(2024, 2, 1), "dd/mm/yyyy", "2024-02-01"),
        (True, "General", "TRUE"),
        ("a_x000D_\nb", "@", "a\nb"),
    ]
    workbook = book([["question", "answer"], *(["q", value] for value, _, _ in cells)])
    for row, (_, number_format, _) in enumerate(cells, 2):
        workbook.active.cell(row, 2).number_format = number_format
    assert texts(read(workbook)) == [shown for _, _, shown in cells]


def test_a_cell_that_is_merged_down_counts_in_each_row(read, tmp_path):
    workbook = book([HEADER, ["a.png", "q", "1"], [None, "r", "2"], [None, "s", "3"]])
    workbook.active.merge_cells("A2:A3")
    assert contents(read(workbook)) == [[tmp_path / "a.png", "q", "1"], [tmp_path / "a.png", "r", "2"], ["s", "3"]]


def rewritten(path, old, new):
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as copy:
        for name in archive.namelist():
            copy.writestr(name, archive.read(name).replace(old, new))
    return content.getvalue()


def test_a_formula_gives_its_stored_value_or_a_bad_sample(read, tmp_path):
    dataset = read(book([HEADER, ["a.png", "q", "=1+1"], ["#N/A", "q", "a"]]))
    for row, message in enumerate(["`Answer` a formula that was never computed", "`Image` the error #N/A"]):
        with pytest.raises(BadSample, match=message):
            dataset[row]
    no_value = b"<v></v>" if openpyxl.LXML else b"<v />"
    computed = rewritten(tmp_path / "rows.xlsx", b"<f>1+1</f>" + no_value, b"<f>1+1</f><v>2</v>")
    assert texts(read(computed, "computed.xlsx", ignored=("image",))) == ["2", "a"]


def test_sheets_with_the_table_s_header_are_read_and_others_reported(read, wanted, capsys):
    assert contents(read(book([["Read me"], ["first"]], March=TABLE[:2], April=[HEADER, ROWS[1]]))) == wanted
    assert "sheets with other columns than March are not read: Sheet" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"sheets of several splits \(Sheet, test\)"):
        read(book(TABLE, test=TABLE))


def test_pictures_on_a_sheet_are_refused(read, tmp_path):
    Image.new("RGB", (2, 2)).save(tmp_path / "a.png")
    workbook = book([row[1:] for row in TABLE])
    workbook.active.add_image(openpyxl.drawing.image.Image(tmp_path / "a.png"), "C2")
    with pytest.raises(UserError, match="has pictures on its sheets"):
        read(workbook)


def test_a_wrong_stated_size_cuts_nothing_off_and_a_damaged_workbook_is_named(read, wanted, tmp_path):
    read(book(TABLE))
    assert contents(read(rewritten(tmp_path / "rows.xlsx", b"A1:C3", b"A1:A1"), "small.xlsx")) == wanted
    with pytest.raises(UserError, match=r"bad\.xlsx is a damaged workbook"):
        read(rewritten(tmp_path / "rows.xlsx", b"</sheetData>", b""), "bad.xlsx")
