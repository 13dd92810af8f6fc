"""Tables as people save them: where the header is, and what a workbook's cells show."""

import json

import openpyxl
import pytest

from data_utils.readers.reading import ReadSettings
from data_utils.readers.records import read_records
from data_utils.support.errors import UserError

LINES = ["the lamp does not work", "please send a new cable", "where is my second parcel"]


def cells(path, **settings):
    return [list(record.values()) for _, record in read_records(path, ReadSettings(**settings))]


@pytest.fixture
def save(tmp_path):
    def save(rows, change=lambda sheet: None, **sheets):
        book = openpyxl.Workbook()
        for title, own in {"Sheet": rows, **sheets}.items():
            sheet = book[title] if title in book else book.create_sheet(title)
            for row in own:
                sheet.append(row)
        change(book.active)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return save


@pytest.mark.parametrize("words", [LINES, ["hi", "thanks", "bye"]])
def test_a_cell_that_says_text_does_not_become_the_header(write, words):
    rows = [["a", "photo", words[0]], ["b", "text", words[1]], ["c", "text", words[2]]]
    content = "key,medium,said\n" + "".join(",".join(row) + "\n" for row in rows)
    assert cells(write("a.csv", content)) == rows


@pytest.mark.parametrize(
    "above",
    [
        "Tickets of the third week of May\n\n",
        "Feedback\n",
        "# Exported by the support desk\n# Source: CRM\n",
        "Exported by,Ann\nOn,2024-05-01\n\n",
        "Customer,Ours\n",
    ],
)
def test_what_stands_above_the_header_is_not_data(write, above):
    content = above + "text,label\n" + "".join(f"{line},a\n" for line in LINES)
    assert cells(write("a.csv", content)) == [[line, "a"] for line in LINES]


@pytest.mark.parametrize(
    "above", ["", "Tickets of the third week\n\n", "# Source: CRM\n", "sep=,\n"]
)
def test_a_lone_column_keeps_its_gaps_commas_and_semicolons(write, above):
    content = f'{above}text\nyes; no\n\n""\nwell, well\ntext\nup; down\n\n\n'
    wanted = ["yes; no", "", "", "well, well", "text", "up; down"]
    assert cells(write("a.csv", content)) == [[cell] for cell in wanted]


def test_a_surveys_long_questions_are_a_header(write):
    question = "What would you like to tell us about your last order?"
    content = f"When,{question}\n" + "".join(f"2024-05-01 10:00,{line}\n" for line in LINES)
    assert [
        row[question] for _, row in read_records(write("a.csv", content), ReadSettings())
    ] == LINES


def test_a_nul_and_a_huge_id_are_read(write):
    content = "".join(f"{number},{line}\0\n" for number, line in enumerate(LINES * 9)).replace(
        "\0", "", 26
    )
    assert cells(write("a.csv", content))[-1] == ["26", LINES[2] + "\0"]
    assert cells(write("a.json", json.dumps([{"id": 2**63}, {"id": 1}]))) == [[2**63], [1]]


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (2134, "00000", "02134"),
        (1234567, "000-00-0000", "001-23-4567"),
        (42, '"T-"0000', "T-0042"),
        (5551234567, "(000) 000-0000", "(555) 123-4567"),
        (-1200.5, "#,##0.00", "-1,200.50"),
        (-1200.5, "#,##0.00_);[Red](#,##0.00)", "(1,200.50)"),
        (2.5, "[$€-407] 0", "€ 3"),
        (0.256, "0.0%", "25.6%"),
        (1.5, "0.0#", "1.5"),
        (100, "0", "100"),
        (0.1 + 0.2, "General", "0.3"),
        (1200, "0.0E+00", "1200"),
        (True, "General", "TRUE"),
    ],
)
def test_a_number_is_read_as_excel_shows_it(save, value, number_format, shown):
    path = save(
        [["text", "n"], ["a", value]],
        lambda sheet: setattr(sheet["B2"], "number_format", number_format),
    )
    assert cells(path) == [["a", shown]]


def test_merged_cells_fill_their_rows_and_hidden_columns_stay_out(save):
    def change(sheet):
        sheet.merge_cells("D2:D3")
        sheet.column_dimensions.group("B", "C", hidden=True)

    rows = [["text", "pay", "bonus", "label"], *([line, 1, 2] for line in LINES)]
    rows[1].append("a")
    assert cells(save(rows, change)) == [[LINES[0], "a"], [LINES[1], "a"], [LINES[2], ""]]


def test_a_cell_beyond_the_header_gets_a_column(save):
    rows = [["text"], *([line] for line in LINES * 100), ["last", None, "call back"]]
    assert cells(save(rows))[-2:] == [[LINES[2], "", ""], ["last", "", "call back"]]


@pytest.mark.parametrize("other", [[["id", "said"], [7, LINES[0]]], [[n, "ok"] for n in range(12)]])
def test_no_sheet_of_data_is_dropped(save, other):
    path = save(
        [["id", "text"], [1, LINES[1]]], More=other, Notes=[["Exported on Monday by the desk"]]
    )
    with pytest.raises(UserError, match=r"Set sheet to one of: 'Sheet', 'More'\."):
        cells(path)
    assert cells(path, sheet="Sheet") == [["1", LINES[1]]]
    with pytest.raises(UserError, match="no sheet 'Less'"):
        cells(path, sheet="Less")


def test_a_formula_with_no_result_is_named(save, read):
    with pytest.raises(UserError, match="row 3: 'text' holds a formula"):
        read("a.xlsx", save([["text"], [LINES[0]], ["=A2"]]).read_bytes())
