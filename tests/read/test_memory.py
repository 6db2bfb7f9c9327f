import datetime
import itertools
import json
import types

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import varprep
from tests.samples import chats, table, tiny_tokenizer, write_jsonl
from varprep.errors import UsageError, VarprepError
from varprep.options.reading import ReadOptions
from varprep.read import find_inputs, from_memory

Dataset = datasets.Dataset
HOLDERS = {
    "list": list,
    "generator": lambda rows: (row for row in rows),
    "mappings": lambda rows: map(types.MappingProxyType, rows),
    "Table": pa.Table.from_pylist,
    "RecordBatch": pa.RecordBatch.from_pylist,
    "RecordBatchReader": lambda rows: pa.Table.from_pylist(rows).to_reader(2),
    "DataFrame": lambda rows: pd.DataFrame(rows, index=range(len(rows), 0, -1)),
    "DataFrame from Arrow": lambda rows: pa.Table.from_pylist(rows).to_pandas(),
    "Dataset": Dataset.from_list,
    "Dataset with indices": lambda rows: Dataset.from_list(rows[::-1] * 2).select(range(len(rows) - 1, -1, -1)),
    "Dataset for NumPy": lambda rows: Dataset.from_list(rows).with_format("numpy"),
    "DatasetDict": lambda rows: datasets.DatasetDict(train=Dataset.from_list(rows)),
    "IterableDataset": lambda rows: Dataset.from_list(rows).to_iterable_dataset(),
    "mapped IterableDataset": lambda rows: Dataset.from_list(rows).to_iterable_dataset().map(dict),
    "two tables": lambda rows: [pa.Table.from_pylist(rows[:2]), Dataset.from_list(rows[2:])],
}
TEXTS = [{"text": text} for text in ("a b", "café\n😀", "007")]


@pytest.fixture(scope="session")
def records_of(read_sources):
    return lambda given, **options: read_sources(
        find_inputs(from_memory.as_inputs(given), ReadOptions(**options)).train
    )


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(
    "rows", [TEXTS, chats(5), [{"input_ids": [n, 2, 3]} for n in range(3)]], ids=["text", "chats", "ids"]
)
def test_every_holder_gives_its_records(records_of, holder, rows):
    got = records_of(HOLDERS[holder](rows))
    assert (got.values, got.bad) == (rows, [])


@pytest.mark.parametrize("holder", ["generator", "DataFrame", "Dataset with indices"])
def test_the_ids_are_those_of_the_same_records_in_a_file(holder, smollm, tmp_path, monkeypatch):
    monkeypatch.setattr(from_memory, "STREAM_BLOCK", 2000)
    rows, options = chats(40), {"tokenizer": smollm, "workers": 2}
    expected = varprep.tokenize(write_jsonl(tmp_path / "a.jsonl", rows), output=tmp_path / "file", **options)
    got = varprep.tokenize(HOLDERS[holder](rows), output=tmp_path / "memory", **options)
    assert table(got).to_pylist() == table(expected).to_pylist()
    assert varprep.verify(got)["ok"]
    (problem,) = varprep.verify(got, source="all")["problems"]
    assert "there is no file to compare with" in problem["message"]
    assert varprep.verify(got, source="all", input=tmp_path / "a.jsonl")["ok"]


values = st.recursive(
    st.text(max_size=4) | st.integers(-(2**70), 2**70) | st.floats(allow_infinity=False) | st.none() | st.booleans(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=2), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(st.fixed_dictionaries({"a": values}, optional={"b": values}), min_size=1, max_size=4))
def test_dicts_keep_the_types_and_key_order_that_a_file_keeps(records_of, read, rows):
    in_file = read("a.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    assert repr(records_of(rows).values) == repr(in_file.values)


def test_a_data_frames_dicts_are_not_made_alike_and_its_gaps_are_null(records_of):
    frame = pd.DataFrame({"a": [{"x": 1, "y": 2}, {"y": 2.5, "x": 1}], "b": [pd.NA, np.nan], "c": [pd.NaT, pd.NaT]})
    assert repr(records_of(frame).values) == repr([{"a": a, "b": None, "c": None} for a in frame["a"]])


def test_values_that_json_lacks_become_what_a_table_gives(records_of):
    row = {"ids": np.arange(2), "n": np.int8(1), "day": datetime.date(2024, 1, 5), "raw": b"a"}
    assert records_of([row]).values == [{"ids": [0, 1], "n": 1, "day": "2024-01-05", "raw": "a"}]


def test_a_dataset_gives_the_rows_that_it_shows(records_of):
    dataset = Dataset.from_dict({"text": ["a"], "hidden": [1]})
    assert records_of(dataset.with_format(columns=["text"])).values == [{"text": "a"}]
    shouting = dataset.with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]})
    assert records_of(shouting).values == [{"text": "A"}]


def test_splits_are_chosen_as_in_a_folder(read_sources):
    splits = datasets.DatasetDict(train=Dataset.from_list(TEXTS[:2]), test=Dataset.from_list(TEXTS[2:]))
    with pytest.raises(UsageError, match="one of: train, test"):
        find_inputs([splits], ReadOptions())
    found = find_inputs([splits], ReadOptions(validation_split="test"))
    assert (read_sources(found.train).values, read_sources(found.validation).values) == (TEXTS[:2], TEXTS[2:])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([*TEXTS, {"text": "a", "tags": {1}}], r"<list> row 4: a value can't be read \(its type is set\)"),
        ([*TEXTS, "a"], "<list> row 4: the record is a string"),
        (pa.table({"text": ["a", None]}), "<Table> row 2: "),
        (pd.DataFrame({"text": ["a", "b", 7]}), "<DataFrame> row 3: "),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns of the DataFrame have the same name"),
        (Dataset.from_list([]), "<Dataset> has no records"),
        ({"text": ["a"]}, "<dict> is not a path, a table or an iterable of dicts"),
        (None, "<NoneType> is not a path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_with_its_row(given, message, gpt2):
    with pytest.raises(VarprepError, match=message):
        varprep.tokenize(given, tokenizer=gpt2)


def test_a_limit_ends_an_endless_generator(gpt2, tmp_path):
    endless = ({"text": f"record {number}"} for number in itertools.count())
    assert len(table(varprep.tokenize(endless, tokenizer=gpt2, limit=7, output=tmp_path / "out"))) == 7


def test_a_generator_of_paths_is_still_paths(records_of, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", TEXTS)
    assert records_of(tmp_path.glob("*.jsonl")).values == TEXTS


def test_each_table_is_read_by_its_own_shape_and_columns(tmp_path):
    plain, answered = chats(2), [{"instruction": "w1", "output": "w2"}]
    with_system = [chat | {"system": "w9"} for chat in chats(3) if chat["messages"][0]["role"] != "system"]
    parts = [plain, answered, with_system]
    files = [write_jsonl(tmp_path / f"{number}.jsonl", part) for number, part in enumerate(parts)]
    varprep.tokenize(files, tokenizer=tiny_tokenizer(), output=tmp_path / "files")
    readers = [pa.Table.from_pylist(part).to_reader() for part in parts]
    varprep.tokenize(readers, tokenizer=tiny_tokenizer(), output=tmp_path / "tables")
    assert with_system and table(tmp_path / "tables") == table(tmp_path / "files")


def test_an_error_at_the_start_of_a_later_table_is_not_lost():
    tables = [pd.DataFrame(chats(2)), pd.DataFrame([{"instruction": "w1 " * 900, "output": "w2"}])]
    with pytest.raises(VarprepError, match="<DataFrame 2> row 1"):
        varprep.tokenize(tables, tokenizer=tiny_tokenizer(), max_record_size=2000)
