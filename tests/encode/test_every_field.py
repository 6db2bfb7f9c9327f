"""A field reaches the example, is bookkeeping, is ignored by name, or makes a bad record whose remedy works."""

import copy
import json

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import varprep
from tests.encode.remedies import remedies_in
from tests.encode.test_api_forms import FORMS, REFERENCE
from tests.encode.test_dialects import ASK, CHATS, GOOD, OFFERED, PAIRS, said
from tests.encode.test_supervised import END, TOOLS
from tests.samples import tiny_tokenizer

RECORDS = [REFERENCE, *FORMS.values(), *PAIRS.values(), *(one for one, _ in CHATS.values())]
SECRET = "Zebras graze beside the old lighthouse"
BOOKKEEPING = {"usage", "token_usage", "usage_metadata", "metrics", "cache_control", "cachePoint", "artifact", "agent"}
SETTINGS = {"thinking", "tool_choice", "toolChoice", "generationConfig", "toolConfig", "functionCallingConfig"}
SETTINGS |= {"options", "config", "text", "reasoning", "__gemini_function_call_thought_signatures__"}
LIKELY = (
    "text value content data note body summary message output input args kwargs payload result reason thought "
    "caption title label details source model name metadata status refusal parts tools description"
)
KEYS = st.text("bcdfghjklmnpqrvwxzAE_ -", min_size=3, max_size=8).map("q{}q".format) | st.sampled_from(LIKELY.split())
VALUES = st.sampled_from([SECRET, [SECRET], {"inner": SECRET}, [{"deep": {"deeper": [SECRET]}}]])


def objects_in(value, name=""):
    """Every object inside a column, but for those that are bookkeeping or settings as a whole."""
    if isinstance(value, dict) and name not in BOOKKEEPING | SETTINGS:
        yield value
        for key, item in value.items():
            yield from objects_in(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from objects_in(item, name)


def places_in(record):
    return [place for name, column in record.items() for place in objects_in(column, name)]


@settings(max_examples=400)
@given(data=st.data(), key=KEYS, value=VALUES)
def test_text_under_any_key_at_any_depth_is_trained_or_refused(encode, data, key, value):
    clean = data.draw(st.sampled_from([record for record in RECORDS if places_in(record)]))
    record = json.loads(json.dumps(clean))
    place = data.draw(st.sampled_from(places_in(record)))
    if key in place:
        return
    place[key] = copy.deepcopy(value)
    result = encode([record], template=TOOLS, sample=[clean])
    if result.ids:
        assert any(SECRET in result.text(example) for example in range(len(result.ids)))
    elif key.startswith("q"):
        remedies = remedies_in(result.errors)
        assert remedies or result.reasons[0] in ("two prompts", "wrong type"), result.errors
        for options in remedies:
            assert encode([record], template=TOOLS, sample=[clean], **options).ids, result.errors


QA, CHAT = {"question": "When?", "answer": "At nine."}, {"messages": [ASK, GOOD]}
PLAIN, PAIR = {"prompt": "When? ", "completion": "At nine."}, {"prompt": [ASK], "chosen": "Three", "rejected": "Nine"}
STORY = "The ferry " + "and the other ferry " * 5 + "left the harbour."
NEEDED = [
    (QA, {"context": SECRET}),
    (QA, {"Retrieved Passages": [SECRET, "More"]}),
    (QA, {"scene": SECRET + STORY}),
    (QA, {"A": SECRET, "B": "Two"}),
    (QA, {"option_1": SECRET, "option_2": 2}),
    (QA, {"choices": [SECRET, "Two"]}),
    (QA, {"Complex_CoT": SECRET}),
    (QA, {"rejected_answer": SECRET}),
    (QA, {"source": SECRET + STORY}),
    (QA, {"code": SECRET}),
    (QA, {"task_prefix": SECRET}),
    (QA, {"metadata": {"context": SECRET + STORY}}),
    (CHAT, {"metadata": json.dumps({"retrieved_passages": [SECRET + STORY]})}),
    (CHAT, {"transcript": SECRET}),
    (CHAT, {"source": SECRET + STORY}),
    (QA, {"extras": {"context": SECRET}}),
    ({"instruction": "Add", "input": "1 2", "output": "3"}, {"context": SECRET}),
    (PLAIN, {"system": SECRET}),
    (PLAIN, {"input": SECRET}),
    (PAIR, {"context": SECRET}),
    (CHAT, {"response": SECRET}),
    (CHAT, {"tool_defs": json.dumps(OFFERED)}),
    (CHAT, {"kit": OFFERED}),
    (CHAT, {"followup": [ASK, said("assistant", SECRET)]}),
    (CHAT, {"reasoning_trace": SECRET}),
    (CHAT, {"sampleWeight": "0.5"}),
    (CHAT, {"loss_mask": [0, 1]}),
    (CHAT, {"is_train": False}),
    (CHAT, {"deleted": True}),
    (CHAT, {"image_path": "a.png"}),
    (CHAT, {"img": {"bytes": b"\x89PNG"}}),
    ({"messages": [said("user", "<image>What?"), GOOD]}, {"file": "cat.jpg"}),
    ({"messages": [said("system", "Be brief"), ASK, GOOD]}, {"system": SECRET}),
    ({"text": "Name a gull."}, {"response": SECRET}),
    ({"text": "Name a gull."}, {"role": "prompter"}),
    ({"text": "Name a gull."}, {"prompt_length": 5}),
    ({"input_ids": [5, 6, 7]}, {"answer_start_idx": 2}),
    ({"input_ids": [5, 6, 7]}, {"prompt_len": 1}),
    ({"input_ids": [5, 6, 7]}, {"actions": [0, 1, 1]}),
    ({"input_ids": [5, 6, 7]}, {"output_ids": [8]}),
]


@pytest.mark.parametrize(("usual", "more"), NEEDED)
def test_a_column_that_the_example_needs_is_refused_wherever_it_first_comes(encode, usual, more):
    result = encode([usual, usual | more], template=TOOLS, sample=[usual])
    assert list(result.reasons) == [1] and all(repr(name) in result.errors for name in more)
    remedies = remedies_in(result.errors)
    assert remedies[-1] == {"ignore": list(more)}
    for options in remedies:
        fixed = encode([usual | more], template=TOOLS, **options)
        assert fixed.ids and (SECRET in fixed.text()) == ("ignore" not in options and SECRET in str(more)), options


def test_the_remedy_for_a_late_context_suits_the_records_without_one(encode):
    records = [QA, QA | {"context": SECRET}]
    fixed = encode(records, sample=[QA], **remedies_in(encode(records, sample=[QA]).errors)[0])
    assert fixed.text(0) == encode([QA]).text() and f"{SECRET}\n\nWhen?" in fixed.text(1)


METADATA = {
    "id": "a-1",
    "prompt_id": "9f",
    "source": "The Book of Ferries and Other Boats",
    "url": "https://example.org/a.jpg",
    "title": "On the tides of the northern sea",
    "category": "math",
    "question_type": "open",
    "difficulty": "hard",
    "language": "en",
    "created_at": "Mon 3 Jan 2024 10:00",
    "score": 0.5,
    "tags": ["a", "b"],
    "metadata": {"context": "seed", "origin": STORY},
    "notes": STORY,
    "description": STORY,
    "code": "B-17",
    "country_code": "NO",
    "status": "in_progress",
    "options": {"temperature": 0.5, "num_ctx": 2048},
    "license": "CC BY 4.0",
    "embedding": [0.1, 0.2],
    "response_model": "m",
    "input_quality": "good",
    "completion_tokens": 7,
    "ref_rejected_logps": -3.5,
    "score_rejected": 3.0,
    "molecular_weight": 180.2,
    "weight": 1,
    "loss": 2.3,
    "ground_truth": "9",
    "finish_reason": "stop",
    "reasoning": "off",
    "context": None,
    "images": [],
    "deleted": False,
}


@pytest.mark.parametrize("usual", [QA, CHAT, PAIR, PLAIN, {"text": "Hi"}, {"input_ids": [5, 6, 7]}])
def test_plain_metadata_needs_no_flag_and_gives_no_warning(encode, usual):
    clean, result = encode([usual]), encode([usual | METADATA])
    assert (result.errors, result.labels, result.warnings) == ("", clean.labels, clean.warnings)


def test_bookkeeping_on_messages_and_columns_that_repeat_the_chat_need_no_flag(encode):
    kept = {
        "id": "m1",
        "name": "Ann",
        "timestamp": 1.5,
        "country": "United States",
        "toxic": False,
        "turn_identifier": 7,
    }
    record = {"messages": [ASK | kept, GOOD | kept | {"usage": {"tokens": 3}}], "prompt": " Add", "answer": "3"}
    result = encode([record])
    assert (result.labels, result.warnings) == (encode([CHAT]).labels, "")


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([ASK, GOOD | {"keep": False}], "unused field"),
        ([ASK, said("assistant", [{"type": "text", "text": "a", "w": 0.5}])], "unused field"),
        ([ASK, said("assistant", ["Three", {"type": "web_search_tool_result", "content": "x"}])], "unknown part"),
        ([ASK, {"type": "web_search_call", "action": {"query": "x"}}, GOOD], "unknown part"),
        ([said("user", ["Add", {"type": "image_url", "image_url": {"url": "a.png"}}]), GOOD], "not text"),
        ([said("user", ["Add", {"inlineData": {"data": "AA"}}]), GOOD], "not text"),
        ([ASK | {"image_path": "a.png"}, GOOD], "not text"),
        ([said("narrator", "Once"), ASK, GOOD], "unknown role"),
        ([ASK, GOOD | {"feedback": "down"}], "unused field"),
        ([ASK | {"file": {"id": "f1", "name": "a.pdf"}}, GOOD], "unused field"),
        ([ASK, GOOD | {"parsed": {"sum": 3}}], "unused field"),
        ([ASK, GOOD | {"provider_specific_fields": {"native_finish_reason": "max_tokens"}}], "unused field"),
        ([ASK | {"name": "Ann"}, ASK | {"name": "Ben"}, GOOD], "unused field"),
        ([ASK, GOOD, GOOD], "two answers in a row"),
        ([ASK | {"reasoning": "Hm"}, GOOD], "unused field"),
        ([said("user", " "), GOOD], "blank prompt"),
        ([ASK | {"weight": 1}, GOOD], "wrong weight"),
    ],
)
def test_a_chat_that_would_teach_something_else_is_refused(encode, messages, reason):
    result = encode([{"messages": messages}])
    assert result.reasons == {0: reason}
    for options in remedies_in(result.errors):
        assert encode([{"messages": messages}], **options).ids, options


def test_the_names_of_several_speakers_reach_a_template_that_writes_them(encode):
    record = {"messages": [ASK | {"name": "Ann"}, ASK | {"name": "Ben"}, GOOD]}
    naming = TOOLS.replace("{{ m.content }}", "{{ m.name + ': ' if m.name }}{{ m.content }}")
    assert f"Ann: Add{END}\n<|im_start|>user\nBen: Add" in encode([record], template=naming).text()
    assert encode([record], template=TOOLS).reasons == {0: "unused field"}


def test_sides_that_flags_name_cannot_overrule_a_preference(encode):
    record = {"context": [ASK], "one": "Nine", "two": "Three", "overall_preference": 3}
    result = encode([record], prompt_column="context", chosen_column="one", rejected_column="two")
    assert "'overall_preference'" in result.errors


def test_ignoring_a_column_leaves_keys_of_that_name_in_the_messages(encode):
    record = {"text": "x", "messages": [said("user", [{"type": "text", "text": "Add"}]), GOOD]}
    assert encode([record], ignore=["TEXT"]).labels == encode([CHAT]).labels


@pytest.mark.parametrize("usual", [{"text": "w1"}, {"question": "w1", "answer": "w2"}])
def test_a_tables_column_is_seen_though_the_first_file_lacks_it(tmp_path, usual):
    late = {"reply": "w3 w4"} if "text" in usual else {"context": "w3"}
    for name, records in {"a": [usual], "b": [usual | dict.fromkeys(late)] * 1500 + [usual | late]}.items():
        pa.parquet.write_table(pa.Table.from_pylist(records), tmp_path / f"{name}.parquet")
    with pytest.raises(varprep.VarprepError, match=r"b\.parquet row 1501: the column"):
        varprep.tokenize(tmp_path, tokenizer=tiny_tokenizer())
