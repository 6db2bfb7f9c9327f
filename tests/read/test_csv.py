import csv
import io
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from varprep.errors import VarprepError

CLEAN = 'id,text\n007,NA\n8,"a, ""b""\nc"\n9,2024-01-05\n'
RECORDS = [{"id": "007", "text": "NA"}, {"id": "8", "text": 'a, "b"\nc'}, {"id": "9", "text": "2024-01-05"}]
cells = st.text('ab ,;\t"\n|é', max_size=8).map("x{}".format)


@given(
    st.lists(st.tuples(cells, cells, cells), max_size=8),
    st.sampled_from([["text"], ["id", "text"], ["Left one", "b", "c"]]),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([1, 16, None]),
)
def test_what_the_csv_module_writes_comes_back_with_its_lines(read, rows, names, separator, end, quoting, block):
    out, lines = io.StringIO(), []
    writer = csv.writer(out, delimiter=separator, lineterminator=end, quoting=quoting)
    writer.writerow(names)
    for row in rows:
        lines.append(out.getvalue().count("\n") + 1)
        writer.writerow(row[: len(names)])
    got = read("a.csv", out.getvalue(), block)
    assert (got.values, got.lines, got.bad) == ([dict(zip(names, row, strict=False)) for row in rows], lines, [])


@given(st.lists(st.sampled_from([*',;"\n\r a\0', "text", "sep=", "\xff"]), max_size=20), st.sampled_from([1, None]))
def test_any_bytes_give_records_bad_records_or_one_line(read, parts, block):
    try:
        got = read("a.csv", "".join(parts).encode("latin-1"), block)
        assert all(isinstance(cell, str) for value in got.values for cell in value.values())
    except VarprepError as error:
        assert "a.csv" in str(error) and "\n" not in str(error)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        "My export\n" + CLEAN,
        "My export,\n,\n" + CLEAN,
        "# made by a tool,v2\n" + CLEAN,
        "Made by a tool, v2\n" + CLEAN,
        "Exported,2024-01-05\n\n" + CLEAN,
        "\n\n" + CLEAN + ",\n\n",
        'sep=;\nid;text\n007;NA\n8;"a, ""b""\nc"\n9;2024-01-05',
        'id,text\r007,NA\r8,"a, ""b""\nc"\r9,2024-01-05\r',
        'id,text,\n007,NA,\n8,"a, ""b""\nc",\n9,2024-01-05,\n',
        ',id,text\n0,007,NA\n1,8,"a, ""b""\nc"\n2,9,2024-01-05\n',
        CLEAN.replace("9,", "\ufeffid,text\n9,"),
    ],
)
def test_files_as_people_save_them_give_the_same_cells(read, content):
    got = read("a.CSV", content)
    assert (got.values, got.bad) == (RECORDS, [])


@pytest.mark.parametrize("separator", ";\t|")
@pytest.mark.parametrize("title", ["", "My export, of May\n"])
def test_commas_in_prose_are_not_taken_for_the_separator(read, separator, title):
    rows = [f"Ann, Bob and Eve have {n} apples.{separator}Then, in all, they have {n}.\n" for n in range(30)]
    got = read("a.csv", f"{title}Question{separator}Answer\n" + "".join(rows))
    assert (len(got.values), got.bad, got.values[0]["Answer"]) == (30, [], "Then, in all, they have 0.")


def test_text_in_a_column_with_no_name_is_a_column_unless_it_labels_the_rows(read):
    got = read("a.csv", ",question,,answer\nr1,Who?,Ida sails.,Ida\nRead this first,Why?,,So\n")
    assert got.values == [
        {"question": "Who?", "column_3": "Ida sails.", "answer": "Ida"},
        {"column_1": "Read this first", "question": "Why?", "answer": "So"},
    ]


@pytest.mark.parametrize("separator", "^~:\x01")
def test_a_header_with_a_rare_separator_names_the_flag(read, separator):
    content = f"question{separator}answer\nWho?{separator}Ida\n"
    with pytest.raises(VarprepError, match=r"line 1: .*--csv-separator"):
        read("a.csv", content)
    assert read("a.csv", content, csv_separator=separator).values == [{"question": "Who?", "answer": "Ida"}]


def test_a_stray_quote_in_a_single_column_gives_a_message_that_can_be_printed(read):
    (message,) = read("a.csv", 'text\n"a" b\n').messages
    assert "--csv-separator" in message and message.isprintable()


def test_a_title_is_found_above_unusual_names(read):
    got = read("a.csv", "Survey\nwho;said\nann;yes, sure\nbob;no\n")
    assert (got.values, got.lines) == ([{"who": "ann", "said": "yes, sure"}, {"who": "bob", "said": "no"}], [3, 4])


def test_a_record_that_looks_like_a_header_is_a_record(read):
    assert read("a.csv", "who,said\nann,text\nbob,no\n").lines == [2, 3]


def test_spaces_are_text_unless_one_follows_every_separator(read):
    assert [row[" text"] for row in read("a.csv", "id, text\n1, a\n2,b \n").values] == [" a", "b "]
    assert [row[" text"] for row in read("a.csv", 'id, text\n1, a\n2, "b, c"\n').values] == ["a", "b, c"]
    assert [row[" text"] for row in read("a.csv", 'id, text\n1, a\n2," b"\n').values] == ["a", " b"]


@pytest.mark.parametrize("title", ["", "My export\n", "Export\n\n"])
def test_in_a_single_column_a_comma_is_text(read, title):
    assert read("a.csv", title + 'text\nwell, yes\nno, never\n""\n').texts == ["well, yes", "no, never", ""]


@pytest.mark.parametrize("rest", ["3,c\n4,d\n", '3,c\n4,"d"\n5,e\n'])
@pytest.mark.parametrize("block", [1, None])
def test_an_unclosed_quote_is_named_by_the_line_where_it_opened(read, rest, block):
    with pytest.raises(VarprepError, match=r"a\.csv line 4: a quote opens here"):
        read("a.csv", 'id,text\n1,a\n"2\n2","b\n' + rest, block)


def test_a_bad_row_costs_only_itself(read):
    got = read("a.csv", b'id,text\n1,a,b\n2\n3,"x" y\n4,caf\xe9\n5,5" tall\n')
    assert got.texts == ['5" tall']
    assert got.bad == [(2, "wrong number of cells"), (3, "wrong number of cells"), (4, "broken CSV"), (5, "not UTF-8")]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="its csv module refuses NUL")
def test_a_nul_is_text(read):
    assert read("a.csv", "id,text\n1,a\0b\n").texts == ["a\0b"]


def test_flags_settle_what_looking_cannot(read):
    assert read("a.tsv", 'id\ttext\n1\t"a\n2\t"b" c\n', csv_quotes="text").texts == ['"a', '"b" c']
    assert read("a.csv", "id:text\n1:a,b\n", csv_separator=":").texts == ["a,b"]
    assert read("a.csv", "1;a\n2;b\n", csv_columns="id,text").texts == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,It was a dark night.\n2,It rained.\n", "--csv-columns"),
        ("It was a dark night.\nIt rained.\n", "--csv-columns"),
        ("text,text\na,b\n", "two columns are named 'text'"),
        ("```csv\ntext\na\n```\n", "Markdown fence"),
    ],
)
def test_a_doubtful_header_is_refused(read, content, message):
    with pytest.raises(VarprepError, match=message):
        read("a.csv", content)


def test_a_cell_of_megabytes_is_read(read):
    assert read("a.csv", f'id,text\n1,"{"x" * 2_000_000}"\n').texts == ["x" * 2_000_000]


def test_the_first_line_end_outside_quotes_is_the_files(read):
    got = read("a.csv", 'prompt,completion\rq1 ,"a\nb\nc\nd"\rq2 ,"e\nf\ng"\r')
    assert [list(row.values()) for row in got.values] == [["q1 ", "a\nb\nc\nd"], ["q2 ", "e\nf\ng"]]
    assert read("a.csv", '1,"a\rb\rc\rd"\n', csv_columns=["id", "text"]).texts == ["a\rb\rc\rd"]


@pytest.mark.parametrize("separator", ",;")
@pytest.mark.parametrize(("name", "title"), [("a.csv", ""), ("a.csv", "My export\n")])
def test_a_header_may_be_longer_than_the_usual_look_at_the_start(read, separator, name, title):
    names = ["text", *(f"feature_{number}" for number in range(9000))]
    got = read(name, title + separator.join(names) + "\n" + (separator.join("a" * len(names)) + "\n") * 20)
    assert (got.values, got.bad) == ([dict.fromkeys(names, "a")] * 20, [])
