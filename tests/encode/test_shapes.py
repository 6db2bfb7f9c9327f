import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.encode.test_supervised import TOOLS
from varprep.errors import UsageError, VarprepError

USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}
SHAPES = {
    "text": {"text": "Hi"},
    "tokenized": {"input_ids": [5]},
    "prompt-completion": {"prompt": "Hi", "completion": " Yo"},
    "alpaca": {"instruction": "Hi", "input": "", "output": "Yo"},
    "messages": {"messages": [USER, ANSWER]},
    "sharegpt": {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
    "pairs": {"prompt": [USER], "chosen": [ANSWER], "rejected": "No"},
    "unpaired": {"messages": [USER, ANSWER], "label": False},
}
KEYS = st.sampled_from(
    "text input_ids labels prompt completion instruction input output history system tools messages conversations "  # noqa: SIM905
    "chosen rejected label role content from value weight tool_calls function name arguments type "
    "reasoning_content chat_template_kwargs rejected_response functions enable_thinking human assistant loss".split()
)
WORDS = st.sampled_from(
    [
        "",
        "Hi",
        "user",
        "assistant",
        "function_call",
        "tool",
        "tool_use",
        "tool_result",
        "text",
        "[]",
        "{",
        "\ud800",
        "<|im_end|>",
    ]
)
VALUES = st.recursive(
    st.one_of(WORDS, st.sampled_from([None, True, 0, 1, 0.5, 2**70, USER, ANSWER])),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_is_found_in_any_letter_case_and_from_csv_cells(encode, shape):
    clean = encode([SHAPES[shape]])
    cells = {f" {key.title()} ": one if isinstance(one, str) else json.dumps(one) for key, one in SHAPES[shape].items()}
    messy = encode([cells])
    assert clean.encoder.shape == messy.encoder.shape == shape
    assert len(clean.ids) == 1 and (messy.ids, messy.labels) == (clean.ids, clean.labels)
    assert all(name in messy.encoder.columns for name in cells)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_record_of_another_shape_is_never_read_as_this_one(encode, shape):
    others = [record for name, record in SHAPES.items() if name != shape]
    assert encode([SHAPES[shape], *others], sample=[SHAPES[shape]]).encoded.records.tolist() == [0]


def test_a_later_record_that_fits_two_shapes_is_bad(encode):
    result = encode([SHAPES["text"], SHAPES["text"] | SHAPES["messages"]], sample=[SHAPES["text"]])
    assert result.reasons == {1: "another shape"}


def test_two_shapes_that_fit_ask_for_the_flag_that_settles_it(encode):
    records = [SHAPES["alpaca"] | {"text": "other"}]
    with pytest.raises(UsageError, match="--text-column text or --shape alpaca"):
        encode(records)
    assert encode(records, shape="alpaca").trained() == ["Yo<|im_end|>"]
    assert encode(records, text_column="text").text() == "other<|im_end|>"


def test_null_columns_and_a_bad_first_record_do_not_decide_the_shape(encode):
    result = encode([{"note": "a"}, SHAPES["messages"] | {"text": None}, SHAPES["messages"]])
    assert result.encoder.shape == "messages" and result.reasons == {0: "missing field"}


def test_the_only_string_column_is_the_text(encode):
    assert encode([{"id": 1, "body": "Hi"}]).text() == "Hi<|im_end|>"
    with pytest.raises(UsageError, match=r"'q', 'a'.*--prompt-column"):
        encode([{"q": "a", "a": "b"}])


@pytest.mark.parametrize("record", [{"id": "7", "dialog": [["Hi", "Yo"]]}, {"prompt": "Hi", "completion": None}])
def test_an_id_or_a_lone_prompt_is_not_taken_for_the_text(encode, record):
    with pytest.raises(UsageError, match="--messages-column"):
        encode([record])


def test_a_label_that_is_no_verdict_leaves_a_chat_supervised(encode):
    records = [SHAPES["messages"] | {"label": label} for label in (0, 1, 2)]
    assert encode(records).encoder.shape == "messages"
    assert encode(records[:2]).encoded.label.tolist() == [0, 1]
    assert encode(records[:2], shape="messages").encoder.kind == "supervised"


def test_a_missing_column_lists_those_that_are_there(encode):
    with pytest.raises(VarprepError, match=r"no column 'body': the records have 'text'.*--text-column"):
        encode([SHAPES["text"]], text_column="body")


@pytest.mark.parametrize(
    "options",
    [
        {"text_column": "prompt", "prompt_column": "prompt"},
        {"prompt_column": "prompt", "prompt_format": "{prompt}"},
        {"prompt_format": "{prompt"},
        {"prompt_format": "{}"},
        {"shape": "alpaca", "messages_column": "prompt"},
        {"system": "Be brief"},
    ],
)
def test_flags_that_make_no_sense_are_refused(encode, options):
    with pytest.raises(UsageError):
        encode([SHAPES["prompt-completion"]], **options)


def test_a_flag_without_effect_is_named(encode):
    assert "--train-on has no effect on plain text" in encode([SHAPES["text"]], train_on="last").warnings


@pytest.mark.parametrize("shape", SHAPES)
@given(changes=st.lists(st.dictionaries(KEYS, VALUES, max_size=2), min_size=1, max_size=4))
def test_any_record_is_accounted_for_and_leaves_its_neighbour_alone(encode, shape, changes):
    good = SHAPES[shape]
    odd = [good | change for change in changes] + [good | {"messages": [USER, ANSWER | change]} for change in changes]
    result = encode([*odd, good], "first", sample=[good])
    assert result.labels[-1] == encode([good], "first").labels[0]
    assert all("\n" not in message and message.encode() for _, _, message in result.encoded.bad)


@pytest.mark.parametrize(
    ("file", "shape", "count"),
    [
        ("c4_demo.jsonl", "text", 300),
        ("alpaca_en_demo.json", "alpaca", 999),
        ("glaive_toolcall_en_demo.json", "sharegpt", 300),
        ("v1_sft_demo.jsonl", "messages", 500),
        ("reason_tool_use_demo_50.jsonl", "messages", 50),
        ("dpo_en_demo.json", "pairs", 300),
        ("kto_en_demo.json", "unpaired", 300),
        ("mllm_demo.json", "messages", 0),
    ],
)
def test_public_datasets_need_no_flag(encode, data, file, shape, count):
    with open(data / file, encoding="utf-8") as stream:
        result = encode(json.load(stream) if file.endswith(".json") else list(map(json.loads, stream)), template=TOOLS)
    assert (result.encoder.shape, len({*result.encoded.records.tolist()})) == (shape, count)
    assert all("'images'" in message for _, _, message in result.encoded.bad)
