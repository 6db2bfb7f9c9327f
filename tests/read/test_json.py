import io
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from varprep.errors import VarprepError
from varprep.options.stages import TokenizeOptions
from varprep.read import find_inputs

texts = st.text('ab \n\r"\\{}[],:é\u2028😀', max_size=12)
values = st.recursive(
    texts | st.integers(-9, 9) | st.none() | st.booleans(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)
records = st.lists(st.dictionaries(texts, values, min_size=1, max_size=3), max_size=6)
blocks = st.sampled_from([1, 2, 7, 64, None])


@given(records, blocks, st.sampled_from(["\n", "\r\n", "\n\n", "\n \r\n"]), st.booleans(), st.booleans())
def test_json_lines_come_back_as_written_with_their_lines(read, written, block, end, last_newline, marked):
    text = "\ufeff" * marked + end.join(json.dumps(one, ensure_ascii=False) for one in written) + end * last_newline
    got = read("a.jsonl", text, block)
    assert (got.values, got.bad) == (written, [])
    assert got.lines == [1 + index * end.count("\n") for index in range(len(written))]
    assert sum(one.size for one in got.blocks) == len(text.encode())


@given(records, blocks, st.sampled_from([None, 0, 2, "\t"]), st.sampled_from(["[%s]", "\n\n[\n%s\n]\n"]))
def test_an_array_gives_its_items_with_their_first_lines(read, written, block, indent, frame):
    items = [json.dumps(one, indent=indent) for one in written]
    got = read("a.jsonl", frame % ",\n".join(items), block)
    assert (got.values, got.bad) == (written, [])
    first = 1 + frame.partition("%")[0].count("\n")
    assert got.lines == [first + sum(item.count("\n") + 1 for item in items[:index]) for index in range(len(items))]


@given(records, blocks, st.sampled_from([None, 0, 2]), st.sampled_from(["", "\n", ",\n", " "]))
def test_objects_in_a_row_are_records_in_any_layout(read, written, block, indent, between):
    got = read("a.json", between.join(json.dumps(one, indent=indent) for one in written), block)
    assert (got.values, got.bad) == (written, [])


@given(records, st.data(), blocks)
def test_an_array_cut_anywhere_is_never_read_as_whole(read, written, data, block):
    text = json.dumps(written, indent=1)
    with pytest.raises(VarprepError, match=r"a\.json line \d+: .*cut off"):
        read("a.json", text[: data.draw(st.integers(1, len(text) - 1))], block)


@given(st.lists(st.sampled_from([*'{}[]",:\\\n\r 1', '"a"', '{"a":1}', "\xff", "\0"]), max_size=20), blocks)
def test_any_bytes_give_records_bad_records_or_one_line(read, parts, block):
    try:
        assert all(isinstance(value, dict) for value in read("a.json", "".join(parts).encode("latin-1"), block).values)
    except VarprepError as error:
        assert "a.json" in str(error) and "\n" not in str(error)


@pytest.mark.parametrize("place", [0, 1, 3])
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"text": "cut', "broken JSON"),
        (b'{"text": "a",', "broken JSON"),
        (b'{"text": "open"', "broken JSON"),
        (b"{'text': 1}", "broken JSON"),
        (b'{"text": "\\ud83d"}', "broken JSON"),
        (b"[1, 2]", "not an object"),
        (b"null", "not an object"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"a":' * 202 + b"1" + b"}" * 202, "nested too deeply"),
        (b'{"a":' + b"[" * 5000 + b"]" * 5000 + b"}", "nested too deeply"),
    ],
    ids=lambda value: str(value[:12]),
)
def test_a_bad_line_costs_only_itself(read, line, reason, place):
    lines = [b'{"text": "a"}'] * 3
    lines.insert(place, line)
    got = read("a.jsonl", b"\n".join(lines) + b"\n")
    assert (got.texts, got.bad) == (["a"] * 3, [(place + 1, reason)])


def test_a_file_of_broken_lines_is_bad_records(read):
    assert read("a.jsonl", "{broken\n" * 2).bad == [(1, "broken JSON"), (2, "broken JSON")]


def test_lines_may_end_in_a_carriage_return_alone(read):
    got = read("a.jsonl", '{"text": "a"}\r{"text": "b"}\r')
    assert (got.texts, got.lines) == (["a", "b"], [1, 2])


def test_two_broken_lines_do_not_pass_for_a_record(read):
    got = read("a.jsonl", '{"a": 0}\n' * 3 + '{"a": [1\n2]}\n{"a": 3}, {"a": 4}\n')
    assert (len(got.values), [line for line, _ in got.bad]) == (3, [4, 5, 6])


def test_an_item_that_is_no_record_costs_only_itself(read):
    got = read("a.json", b'[\n{"text": "a"},\n{"text": "caf\xe9"},\n7,\n{"text": "b"}\n]')
    assert (got.texts, got.lines, got.bad) == (["a", "b"], [2, 5], [(3, "not UTF-8"), (4, "not an object")])


@pytest.mark.parametrize("block", [1, None])
def test_a_broken_item_stops_the_file_at_its_line(read, block):
    with pytest.raises(VarprepError, match=r"line 4: broken JSON \(expecting value at 'oops"):
        read("a.json", '[\n{"text": "a"},\n{"id": 1,\n"text": oops},\n{"text": "b"}\n]', block)


@pytest.mark.parametrize("frame", ["%s\n%s", "[%s, %s]", "[\n%s,\n%s\n]\n"])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_record_that_is_an_array_of_objects_is_a_chat(read, frame, name):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert read(name, frame % (json.dumps(chat), json.dumps(chat))).values == [{"messages": chat}] * 2


def test_a_second_array_of_records_is_refused(read):
    with pytest.raises(VarprepError, match="line 4: more follows the end of the JSON array"):
        read("a.json", '[\n{"text": "a"}\n]\n' * 2)


def test_odd_but_harmless_records_are_read_unchanged(read):
    deepest = '{"a":' * 128 + "1" + "}" * 128
    got = read("a.jsonl", f'{{"x": "2024-01-05"}}\n{{"x": NaN}}\n\ufeff{{"x": [1]}}\n{{"x": {10**30}}}\n{deepest}')
    assert got.values.pop(1)["x"] is None
    assert got.values == [{"x": "2024-01-05"}, {"x": [1]}, {"x": 10**30}, json.loads(deepest)]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("frame", ["%s\n%s", "[%s,%s]"])
def test_a_record_of_megabytes_is_read(read, indent, frame):
    written = [{"text": "x" * 3_000_000}, {"text": "y"}]
    assert read("a.json", frame % tuple(json.dumps(one, indent=indent) for one in written)).values == written


def test_public_files_equal_what_the_standard_library_reads(read, data):
    for path in data.glob("*.json"):
        assert read(path).values == json.loads(path.read_bytes())
    for path in data.glob("*.jsonl"):
        assert read(path).values == [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize("around", ["{}\n", "[{}]"])
def test_nan_is_a_missing_value(read, around):
    assert read("a.json", around.format('{"input": NaN, "text": "NaN"}')).values == [{"input": None, "text": "NaN"}]


@given(
    records.filter(bool),
    st.dictionaries(texts.map("_{}".format), values, max_size=3),
    blocks,
    st.sampled_from([None, 1]),
)
def test_field_gives_the_list_under_a_key_whatever_lies_around_it(read, written, others, block, indent):
    text = json.dumps({**others, "a": {"dätä": written, **others}, "z": written}, indent=indent, ensure_ascii=False)
    got = read("a.json", text, block, field="a.dätä")
    assert [{key: one[key] for key in own} for one, own in zip(got.values, written, strict=True)] == written
    texts_around = {key: value for key, value in others.items() if isinstance(value, str)}
    assert not got.bad and all(texts_around.items() <= one.items() for one in got.values)


@pytest.mark.parametrize("block", [1, None])
@pytest.mark.parametrize("is_piped", [False, True])
@pytest.mark.parametrize("field", [None, "data"])
def test_the_other_keys_of_a_wrapper_are_columns_of_each_record(read, monkeypatch, field, is_piped, block):
    tools = [{"name": "sum", "parameters": {}}]
    rows = [{"q": "a"}, {"q": "b", "system": "Own"}, {"q": "c", "system": None}]
    text = json.dumps({"tools": tools, "data": rows, "system": "Sé", "sizes": [1] * 101}, indent=1, ensure_ascii=False)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    got = read("-", None, block, field=field) if is_piped else read("a.json", text, block, field=field)
    assert got.values == [
        {"q": q, "system": own, "tools": tools} for q, own in zip("abc", ["Sé", "Own", "Sé"], strict=True)
    ]


@pytest.mark.parametrize("block", [1, None])
def test_each_wrapper_of_a_file_gives_its_own_keys_and_no_other_list_of_records(read, block):
    wrappers = [{"data": [{"q": 1}], "test": [{"q": 0}], "context": "a"}, {"data": [{"q": 2}], "all": {"x": [{}]}}]
    got = read("a.jsonl", "\n".join(map(json.dumps, wrappers)), block, field="data")
    assert (got.values, got.lines) == ([{"q": 1, "context": "a"}, {"q": 2}], [1, 2])


@pytest.mark.parametrize("block", [1, None])
@pytest.mark.parametrize("key", ["data", "conversations", "Beispiele für"])
def test_the_only_list_of_records_is_found_with_its_lines(read, key, block):
    rows = [{"messages": [{"role": "user", "content": "a"}]}, {"messages": []}]
    lines = [
        '{"version": "1", "id": 3, "tags": ["x"],',
        f'"{key}": [',
        json.dumps(rows[0]) + ",",
        json.dumps(rows[1]),
        "]}",
    ]
    got = read("a.json", "\n".join(lines) + "\n", block)
    assert (got.values, got.lines) == ([row | {"version": "1", "id": 3, "tags": ["x"]} for row in rows], [3, 4])


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"id": 1, "log": [{"role": "user", "content": "a"}]}, {}),
        ({"schema_version": "ATIF-v1.6", "agent": {}, "steps": [{"step_id": 1, "source": "user", "message": "a"}]}, {}),
        ({"conversation": [{"input": "a", "output": "b"}]}, {}),
        ({"Text": "a", "entities": [{"text": "b"}]}, {}),
        ({"abstract": "a", "authors": [{"name": "b"}]}, {"text_column": "abstract"}),
        ({"abstract": "a", "authors": [{"name": "b"}]}, {"prompt_format": "Sum up: {abstract}"}),
        ({"left": [{"a": 1}], "right": [{"a": 2}]}, {"field": "."}),
    ],
)
def test_a_file_that_is_one_record_is_not_unwrapped(tmp_path, read_sources, record, options):
    (tmp_path / "a.json").write_text(json.dumps(record, indent=1))
    assert read_sources(find_inputs([tmp_path / "a.json"], TokenizeOptions(tokenizer="t", **options)).train).values == [
        record
    ]


def test_only_a_file_of_one_object_is_unwrapped(read):
    record = {"choices": [{"a": 1}]}
    assert read("a.json", json.dumps(record, indent=1) * 2, 1).values == [record] * 2
    assert read("a.jsonl", json.dumps(record) + "\n").values == [record]


@pytest.mark.parametrize(
    ("content", "field", "message"),
    [
        ('{"train": [{"a": 1}], "test": [{"a": 2}]}', None, "--field with one of: train, test"),
        ('{"version": 1, "data": [{"a": 1}]}', "rows", "no list under 'rows'.*version, data"),
        ('[{"a": 1}]', "data", "is an array"),
        ('{"data": [{"a": 1}]', "data", "cut off"),
    ],
)
def test_a_field_that_is_unclear_or_missing_is_refused(read, content, field, message):
    with pytest.raises(VarprepError, match=message):
        read("a.json", content, field=field)


def test_a_wrapper_above_the_record_limit_needs_only_the_field_said(read):
    content = json.dumps({"other": [{"text": "b"}] * 99, "data": [{"text": "a"}] * 99})
    with pytest.raises(VarprepError, match="--field"):
        read("a.json", content, 64, max_record_size=200)
    assert read("a.json", content, 64, max_record_size=200, field="data").texts == ["a"] * 99
