import datetime
import decimal
import gzip
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from varprep.errors import VarprepError
from varprep.read import first_records, from_parquet

KINDS = ["parquet", "parquet.gz", "arrow", "feather"]


def saved(table, kind, rows=2):
    sink = io.BytesIO()
    if kind.startswith("parquet"):
        pq.write_table(table, sink, row_group_size=rows)
    else:
        with (pa.ipc.new_stream if kind == "arrow" else pa.ipc.new_file)(sink, table.schema) as writer:
            writer.write_table(table, rows)
    return gzip.compress(sink.getvalue()) if kind.endswith(".gz") else sink.getvalue()


messages = st.lists(st.dictionaries(st.sampled_from(["role", "content", "name"]), st.text(max_size=4)), max_size=3)
records = st.lists(st.fixed_dictionaries({"text": st.none() | st.text(max_size=9), "messages": messages}), max_size=9)
MESSAGE = pa.struct(dict.fromkeys(["role", "content", "name"], pa.string()))
SCHEMA = pa.schema({"text": pa.string(), "messages": pa.list_(MESSAGE)})


@given(records, st.sampled_from(KINDS), st.integers(1, 5), st.sampled_from([1, 300, None]))
def test_rows_come_back_without_the_null_keys_that_the_format_added(read, written, kind, rows, block):
    content = saved(pa.Table.from_pylist(written, SCHEMA), kind, rows)
    got = read(f"a.{kind}", content, block)
    assert (got.values, got.lines) == (written, list(range(1, len(written) + 1)))
    assert sum(one.size for one in got.blocks) == (len(content) if written else 0)


@pytest.mark.parametrize("kind", KINDS)
def test_every_column_type_becomes_a_type_of_json(read, kind):
    columns = {
        "category": pa.array(["a"]).dictionary_encode(),
        "view": pa.array([["b"]], pa.list_(pa.string_view())),
        "bytes": pa.array([b"c"]),
        "json": pa.array(['{"d": null}'], pa.json_()),
        "map": pa.array([[("e", 1)]], pa.map_(pa.string(), pa.int8())),
        "day": pa.array([datetime.date(2024, 1, 5)]),
        "time": pa.array([1], pa.timestamp("ns")),
        "price": pa.array([decimal.Decimal("1.5")]),
    }
    expected = ["a", ["b"], "c", {"d": None}, {"e": 1}, "2024-01-05", "1970-01-01 00:00:00.000000001", 1.5]
    assert read(f"a.{kind}", saved(pa.table(columns), kind)).values == [dict(zip(columns, expected, strict=True))]


@pytest.mark.parametrize("kind", KINDS)
def test_columns_that_are_not_asked_for_are_left_out(read, kind):
    (block,) = read(f"a.{kind}", saved(pa.table({"a.b": ["x", "y", "z"], "c": [1, 2, 3]}), kind)).blocks
    assert block.load().parse(["a.b", "absent"]).values == [{"a.b": text} for text in "xyz"]
    assert first_records(block, 9)[1] == 3


@pytest.mark.parametrize("kind", ["parquet", "arrow", "feather"])
def test_a_file_cut_anywhere_is_an_error(read, kind):
    content = saved(pa.table({"text": list("abcde")}), kind)
    for length in range(0, len(content), 4):
        with pytest.raises(VarprepError, match="cut off"):
            read(f"a.{kind}", content[:length])


def test_a_large_row_group_is_cut_into_blocks(read, monkeypatch):
    monkeypatch.setattr(from_parquet, "_LARGEST_GROUP", 10_000)
    texts = [f"{number:0100}" for number in range(2000)]
    got = read("a.parquet", saved(pa.table({"text": texts}), "parquet", 2000), 20_000)
    assert got.texts == texts
    assert max(len(block.load().parse().values) for block in got.blocks) < 400


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_equal_rows_have_equal_digests_wherever_they_lie(read, kind):
    blocks = read(f"a.{kind}", saved(pa.table({"text": list("ababac")}), kind), 1).blocks
    digests = {}
    for loaded in (block.load() for block in blocks):
        digests.setdefault(str(loaded.parse().values), set()).add(loaded.digest)
    assert len(blocks) > len(digests) == len(set().union(*digests.values())) > 1


@pytest.mark.parametrize(
    "odd",
    [
        pa.array([b"a", b"\xff", b"c"]).view(pa.string()),
        pa.array([{"seen": 0}, {"seen": 2**62}, None], pa.struct({"seen": pa.timestamp("us")})),
        pa.array([0, 2**31 - 1, 0], pa.date32()),
        pa.array(["{}", "{", "1"], pa.json_()),
    ],
    ids=["utf8", "far time", "far day", "json"],
)
def test_a_value_that_cannot_be_decoded_spoils_its_row_only_if_it_is_needed(read, odd):
    got = read("a.parquet", saved(pa.table({"text": list("abc"), "odd": odd}), "parquet", 9))
    assert (got.texts, got.bad, type(got.values[1]["odd"])) == (list("abc"), [], bytes)
    loaded = got.blocks[0].load()
    assert loaded.parse({"text"}).bad == []
    (bad,) = loaded.parse({"text", "odd"}).bad
    assert (bad.line, bad.reason) == (2, "unreadable value") and "'odd'" in bad.message


def test_arrow_streams_end_to_end_are_all_read(read):
    assert read("a.arrow", b"".join(saved(pa.table({"text": [t]}), "arrow") for t in "ab")).texts == ["a", "b"]


def test_nan_is_a_missing_value(read, tmp_path):
    pq.write_table(pa.table({"input": [float("nan"), 0.5]}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet").values == [{"input": None}, {"input": 0.5}]
