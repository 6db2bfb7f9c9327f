import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from varprep.errors import VarprepError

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
        (b'{"text": "open"', "broken JSON"),
        (b"{'text': 1}", "broken JSON"),
        (b"[1, 2]", "not an object"),
        (b"null", "not an object"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"a":' * 129 + b"1" + b"}" * 129, "nested too deeply"),
        (b'{"a":' + b"[" * 5000 + b"]" * 5000 + b"}", "nested too deeply"),
    ],
    ids=lambda value: str(value[:12]),
)
def test_a_bad_line_costs_only_itself(read, line, reason, place):
    lines = [b'{"text": "a"}'] * 3
    lines.insert(place, line)
    got = read("a.jsonl", b"\n".join(lines) + b"\n")
    assert (got.texts, got.bad) == (["a"] * 3, [(place + 1, reason)])


def test_two_broken_lines_do_not_pass_for_a_record(read):
    got = read("a.jsonl", '{"a": 0}\n' * 3 + '{"a": [1\n2]}\n{"a": 3}, {"a": 4}\n')
    assert (len(got.values), [line for line, _ in got.bad]) == (3, [4, 5, 6])


def test_a_bad_item_of_an_array_costs_only_itself(read):
    got = read("a.json", '[\n{"text": "a"},\n{"text": oops},\n7,\n{"text": "b"}\n]')
    assert (got.texts, got.lines, got.bad) == (["a", "b"], [2, 5], [(3, "broken JSON"), (4, "not an object")])


def test_an_item_that_never_closes_is_named_by_its_first_line(read):
    with pytest.raises(VarprepError, match="line 3: the JSON that starts here never ends"):
        read("a.json", '{\n"text": "a"}\n{\n"text": "b"\n{\n"text": "c"}\n')


@pytest.mark.parametrize("frame", ["%s\n%s", "[%s, %s]", "[\n%s,\n%s\n]\n"])
@pytest.mark.parametrize("name", ["a.json", "no-suffix"])
def test_a_record_that_is_an_array_of_objects_is_a_chat(read, frame, name):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert read(name, frame % (json.dumps(chat), json.dumps(chat))).values == [{"messages": chat}] * 2


def test_a_second_array_of_records_is_refused(read):
    with pytest.raises(VarprepError, match="line 4: more follows the end of the JSON array"):
        read("a.json", '[\n{"text": "a"}\n]\n' * 2)


def test_odd_but_harmless_records_are_read_unchanged(read):
    deepest = '{"a":' * 128 + "1" + "}" * 128
    got = read("a.jsonl", f'{{"x": "2024-01-05"}}\n{{"x": NaN}}\n\ufeff{{"x": [1]}}\n{{"x": "\\ud800"}}\n{deepest}')
    assert got.values.pop(1)["x"] is None
    assert got.values == [{"x": "2024-01-05"}, {"x": [1]}, {"x": "\ud800"}, json.loads(deepest)]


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
