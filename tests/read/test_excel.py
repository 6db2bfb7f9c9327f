import datetime
import io
import re
import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from varprep.errors import VarprepError

pytest.importorskip("python_calamine")
cells = st.text('ab ,;\t"\n<&é😀', max_size=8).map("x{}".format)


def workbook(*rows, edit=lambda book: None):
    book, sink = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    edit(book)
    book.save(sink)
    return sink.getvalue()


@given(
    st.lists(st.none() | st.tuples(cells, cells), max_size=6),
    st.sampled_from([[], [[], []], [["My export"], []], [["Exported", datetime.date(2024, 1, 5)], []]]),
    st.sampled_from([[], [None]]),
    st.sampled_from([1, None]),
)
def test_rows_come_back_with_their_numbers_below_any_title_and_beside_any_margin(read, rows, title, margin, block):
    content = workbook(*title, [*margin, "Question", "Answer"], *([*margin, *(row or ())] for row in rows))
    got = read("a.XLSX", content, block)
    assert (got.values, got.bad) == ([{"Question": row[0], "Answer": row[1]} for row in rows if row], [])
    assert got.lines == [number for number, row in enumerate(rows, len(title) + 2) if row]
    assert sum(one.size for one in got.blocks) == len(content)


def test_every_cell_is_text(read):
    values = ["007", 7, 0.1 + 0.2, True, datetime.date(2024, 1, 5), datetime.datetime(2024, 1, 5, 9, 30), None]
    got = read("a.xlsx", workbook(["id", "text"], *([1, value] for value in values)))
    assert got.texts == ["007", "7", "0.3", "TRUE", "2024-01-05", "2024-01-05 09:30:00", ""]


def test_a_cell_that_is_merged_down_belongs_to_each_row(read):
    rows = ["question", "answer"], ["q", "a"], [None, "b"], [None, "c"]
    got = read("a.xlsx", workbook(*rows, edit=lambda book: book.active.merge_cells("A2:A3")))
    assert [tuple(record.values()) for record in got.values] == [("q", "a"), ("q", "b"), ("", "c")]


def test_an_error_or_a_cell_beside_the_table_is_a_bad_record(read):
    loaded = read("a.xlsx", workbook(["text", "score"], ["#N/A", 1], ["a", "#DIV/0!"], ["b", 1, "c"])).blocks[0].load()
    records = loaded.parse({"text"})
    assert [record["text"] for record in records.values] == ["a"]
    assert [(bad.line, bad.reason) for bad in records.bad] == [(2, "unreadable value"), (4, "wrong number of cells")]


@pytest.mark.parametrize("margin", [[], [None]])
def test_a_formula_with_no_saved_value_is_a_bad_record_in_a_column_that_is_needed(read, margin):
    rows = ["text", "size"], ["=Z1", 1], ["a", "=LEN(A3)"], ["=Z1", None]
    content = workbook(*([*margin, *row] for row in rows), edit=lambda book: book.create_sheet("Empty", 0))
    for columns in ({"text"}, None):
        records = read("a.xlsx", content).blocks[0].load().parse(columns)
        assert [record["text"] for record in records.values] == ["a"]
        assert [(bad.line, "formula with no saved value" in bad.message) for bad in records.bad] == [
            (2, True),
            (4, True),
        ]


@pytest.mark.parametrize(("saved", "text"), [(b"><f>Z1</f><v>7</v>", "7"), (b' t="str"><f>Z1</f><v></v>', "")])
def test_a_formula_gives_its_saved_value(read, saved, text):
    edited = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(workbook(["id", "text"], [1, "=Z1"]))) as old, zipfile.ZipFile(edited, "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb"><f>Z1</f><v(></v| ?/)>", saved, old.read(name)))
    assert read("a.xlsx", edited.getvalue()).texts == [text]


def test_several_sheets_need_a_choice_and_notes_or_hidden_ones_do_not_count(read):
    def add_sheets(book, state):
        book.create_sheet("Empty")
        book.create_sheet("Read me").append(["Exported in May."])
        other = book.create_sheet("Test")
        other.append(["text"])
        other.append(["b"])
        other.sheet_state = state

    assert read("a.xlsx", workbook(["text"], ["a"], edit=lambda book: add_sheets(book, "hidden"))).texts == ["a"]
    content = workbook(["text"], ["a"], edit=lambda book: add_sheets(book, "visible"))
    for sheet, message in ((None, "several sheets"), ("Other", "no sheet 'Other'")):
        with pytest.raises(VarprepError, match=f"{message}.*--sheet with one of: Sheet, .*Test"):
            read("a.xlsx", content, sheet=sheet)
    assert read("a.xlsx", content, sheet="test").texts == ["b"]


def test_a_sheet_with_no_header_needs_its_columns_named(read):
    content = workbook([1, "It was a dark night."], [2, "It rained."])
    with pytest.raises(VarprepError, match=r"a\.xlsx row 1: .*--csv-columns"):
        read("a.xlsx", content)
    assert read("a.xlsx", content, csv_columns="id,text").texts == ["It was a dark night.", "It rained."]


def test_a_workbook_that_is_cut_off_or_vast_is_refused(read):
    content = workbook(["text"], ["a"])
    vast = workbook(["text"], edit=lambda book: book.active.cell(1_048_576, 16_384, "far"))
    for damaged in (*(content[:length] for length in range(0, len(content) - 30, 500)), vast):
        with pytest.raises(VarprepError, match="can't be read as a workbook"):
            read("a.xlsx", damaged)
