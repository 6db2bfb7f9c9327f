"""Each trainer's way to write a record gives the ids and labels of the same record in OpenAI's form."""

import json

import pytest

import varprep
from tests.encode.test_supervised import END, TOOLS
from tests.samples import manifest, table, tiny_tokenizer, write_jsonl
from varprep.errors import UsageError, VarprepError


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments, name="sum"):
    return {"name": name, "arguments": arguments}


def calling(content, *calls, **more):
    return said("assistant", content, tool_calls=[{"type": "function", "function": one} for one in calls], **more)


ASK, GOOD, BAD = said("user", "Add"), said("assistant", "Three"), said("assistant", "Nine")
SCHEMA = {"type": "object", "properties": {"a": {"type": "number"}, "b": {"type": "number"}}}
FUNCTION = {"name": "sum", "description": "Adds.", "parameters": SCHEMA}
OFFERED = [{"type": "function", "function": FUNCTION}]
ONE, TWO = call({"a": 1}), call({"b": 2})
RESULT = said("tool", "3")
EARLIER = [said("user", "Hi"), said("assistant", "Yo")]

CHATS = {
    "ms-swift's calls": (
        {"messages": [ASK, said("assistant", "Wait"), *(said("tool_call", json.dumps(one)) for one in (ONE, TWO))]},
        {"messages": [ASK, calling("Wait", ONE, TWO)]},
    ),
    "ms-swift's untrained calls": (
        {
            "messages": [
                ASK,
                said("tool_call", ONE, loss=False),
                said("tool_call", TWO),
                said("tool_response", ["3"]),
                GOOD,
            ]
        },
        {"messages": [ASK, calling("", ONE, TWO, weight=0), said("tool", '["3"]'), GOOD]},
    ),
    "OpenAI's functions": (
        {
            "functions": [FUNCTION],
            "messages": [ASK, {"role": "assistant", "function_call": ONE}, said("function", "3"), GOOD],
        },
        {"tools": OFFERED, "messages": [ASK, calling("", ONE), RESULT, GOOD]},
    ),
    "Anthropic": (
        {
            "system": [{"type": "text", "text": "Be brief"}],
            "tools": [{"name": "sum", "description": "Adds.", "input_schema": SCHEMA}],
            "messages": [
                ASK,
                said("assistant", ["Wait", {"type": "tool_use", "id": "x", "name": "sum", "input": {"a": 1}}]),
                said("user", [{"type": "tool_result", "content": [{"type": "text", "text": "3"}]}, "Add"]),
                GOOD,
            ],
        },
        {"tools": OFFERED, "messages": [said("system", "Be brief"), ASK, calling("Wait", ONE), RESULT, ASK, GOOD]},
    ),
    "LLaMA-Factory's reasoning": (
        {"conversations": [ASK, said("function_call", f"<think>\nHm\n</think>\n\n{json.dumps([ONE, TWO])}")]},
        {"messages": [ASK, calling("", ONE, TWO, reasoning_content="Hm")]},
    ),
    "LLaMA-Factory's tags": (
        {"conversations": [ASK, said("function_call", f"Wait\n<tool_call>\n{json.dumps(ONE)}\n</tool_call>")]},
        {"messages": [ASK, calling("Wait", ONE)]},
    ),
    "rounds": (
        {"conversation": [{"human": "Hi", "assistant": "Yo", "loss": False}, {"user": "Add", "bot": "Three"}]},
        {"messages": [EARLIER[0], EARLIER[1] | {"weight": 0}, ASK, GOOD]},
    ),
    "history": (
        {"system_prompt": "S", "query": "Add", "response": "Three", "history": "[('Hi', 'Yo')]"},
        {"messages": [said("system", "S"), *EARLIER, ASK, GOOD]},
    ),
    "question": ({"Question": "Add", "Answer": "Three"}, {"messages": [ASK, GOOD]}),
    "input": ({"input": "Add", "output": "Three"}, {"messages": [ASK, GOOD]}),
    "instruction": ({"instruction": "Add", "input": "", "response": "Three"}, {"messages": [ASK, GOOD]}),
    "an array from pandas": ({"messages": f"[{ASK!r}\n {GOOD!r}]"}, {"messages": [ASK, GOOD]}),
}
PAIRS = {
    "rejected_response": {"messages": [*EARLIER, ASK, GOOD], "rejected_response": "Nine"},
    "rejected_response as messages": {"messages": [*EARLIER, ASK, GOOD], "rejected_response": [BAD]},
    "rejected_messages": {"messages": [*EARLIER, ASK, GOOD], "rejected_messages": [*EARLIER, ASK, BAD]},
    "query": {"query": "Add", "history": [["Hi", "Yo"]], "response": "Three", "rejected_response": "Nine"},
    "chosen_messages": {"chosen_messages": [*EARLIER, ASK, GOOD], "rejected_messages": [*EARLIER, ASK, BAD]},
    "OpenAI": {"input": {"messages": [*EARLIER, ASK]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "repr": {"prompt": repr([*EARLIER, ASK]), "chosen": repr([GOOD]), "rejected": repr([BAD])},
}


@pytest.mark.parametrize("name", CHATS)
def test_a_chat_is_read_as_its_trainer_reads_it(encode, name):
    result, expected = (encode([record], template=TOOLS) for record in CHATS[name])
    assert len(result.ids) == 1 and (result.text(), result.labels) == (expected.text(), expected.labels)
    assert not result.warnings


@pytest.mark.parametrize("name", PAIRS)
def test_a_pair_is_read_as_its_trainer_reads_it(encode, name):
    result = encode([PAIRS[name]])
    prompt, *answers = result.sides()
    assert prompt == encode([{"messages": [*EARLIER, ASK, GOOD]}]).text().partition("Three")[0]
    assert answers == [f"Three{END}\n", f"Nine{END}\n"] and not result.warnings


def test_an_openai_pair_has_the_tools_of_its_request(encode):
    record = PAIRS["OpenAI"] | {"input": {"messages": [ASK], "tools": OFFERED, "parallel_tool_calls": True}}
    assert json.dumps(OFFERED) in encode([record], template=TOOLS).sides()[0]


def test_flags_name_the_sides_of_a_pair(encode):
    records = [{"prompt": "Add:", "good": " 3", "bad": " 9"}]
    result = encode(records, chosen_column="good", rejected_column="bad")
    assert result.sides() == ["Add:", f" 3{END}", f" 9{END}"]
    assert "(prompt: 'prompt', chosen: 'good', rejected: 'bad')" in result.encoder.notes[0]
    with pytest.raises(VarprepError, match=r"no column 'rejected'.*--rejected-column"):
        encode(records, chosen_column="good")
    with pytest.raises(UsageError, match="are for pairs"):
        encode(records, chosen_column="good", text_column="bad")


def test_a_rejected_answer_that_comes_only_later_is_not_dropped(encode):
    chat = {"messages": [ASK, GOOD]}
    assert encode([chat, PAIRS["rejected_response"]], sample=[chat]).reasons == {1: "another shape"}


def test_a_question_and_its_answer_are_plain_text_without_a_template(encode):
    result = encode([{"question": "Add?", "answer": "Three"}], "gpt2")
    assert result.text() == "Add?\nThree<|endoftext|>" and result.trained() == ["Three<|endoftext|>"]
    assert "(prompt: 'question', answer: 'answer'), joined as plain text" in result.encoder.notes[0]


def test_content_is_the_text_beside_the_metadata_of_a_file(encode):
    result = encode([{"path": "a.py", "lang": "Python", "licenses": ["MIT"], "content": "pass"}])
    assert result.text() == f"pass{END}" and "left out the text in 'path', 'licenses'" in result.encoder.notes


@pytest.mark.parametrize(
    "record",
    [ASK, {"question": "a", "content": "b"}, {"problem": "a", "solution": "b", "answer": "c"}],
)
def test_columns_that_could_be_read_in_two_ways_need_a_flag(encode, record):
    with pytest.raises(UsageError, match="can't tell"):
        encode([record])


def test_a_column_is_messages_or_text_as_a_whole(encode):
    records = [{"prompt": "Add", "completion": text} for text in (repr([GOOD])[:-4], repr([GOOD]), "Three")]
    result = encode(records)
    assert result.reasons[0] == "broken JSON" and result.trained() == [f"Three{END}"]
    spelled = json.dumps([ASK, GOOD])
    assert encode([{"instruction": "Write a chat", "output": spelled}]).trained() == [spelled + END]
    late = {"prompt": "Write a chat", "completion": spelled}
    assert encode([records[2], records[2], late], as_chat=True).trained(2) == [spelled + END]


def test_the_nulls_that_a_table_adds_are_dropped_and_written_ones_stay(encode):
    import pyarrow as pa

    other = {"name": "neg", "description": "Negates.", "parameters": {"properties": {"c": {"type": "number"}}}}
    records = [
        {"tools": OFFERED, "messages": [ASK, calling("", call({"a": 1, "b": None}))]},
        {"tools": [{"type": "function", "function": other}], "messages": [ASK, calling("", call({"c": 1}, "neg"))]},
    ]
    result = encode(pa.Table.from_pylist(records).to_pylist(), template=TOOLS)
    assert [result.trained(0), result.trained(1)] == [[f'sum{{"a": 1, "b": null}}{END}'], [f'neg{{"c": 1}}{END}']]
    assert "null" not in result.text(1)
    typed = encode([{"messages": [ASK, calling("", call('{"z": null}'))]}], template=TOOLS)
    assert typed.trained() == [f'sum{{"z": null}}{END}']


def test_text_and_its_call_cannot_have_different_marks(encode):
    messages = [ASK, said("assistant", "Wait", loss=False), said("tool_call", ONE)]
    assert encode([{"messages": messages}], template=TOOLS).reasons == {0: "wrong weight"}


def test_a_column_can_switch_thinking(encode):
    template = TOOLS.replace("suffix if m.role == 'user'", "'/no' if enable_thinking is false and m.role == 'user'")
    result = encode([{"messages": [ASK, GOOD], "enable_thinking": on} for on in (False, True)], template=template)
    assert ["/no" in result.text(example) for example in (0, 1)] == [True, False]


@pytest.mark.parametrize("train_on", ["each", "assistant", "last", "all"])
def test_a_blank_answer_is_not_trained(encode, chat, train_on):
    records = [{"messages": chat("q", *answers)} for answers in ([""], [" \n"], ["one", "r", " "])]
    result = encode(records, train_on=train_on)
    assert result.encoded.empty == [0, 1] and "blank answers in 3 records" in result.warnings
    assert f"one{END}" in result.trained()[0] and result.labels[0][-2] == -100


def test_plain_blanks_are_dropped_or_refused(encode):
    result = encode([{"prompt": "", "completion": "a"}, {"prompt": "a", "completion": " "}], "gpt2")
    assert result.encoded.empty == [1] and result.reasons == {0: "blank prompt"}


def test_each_file_is_read_by_its_own_shape(tmp_path, caplog):
    import pyarrow as pa
    import pyarrow.parquet

    files = [
        write_jsonl(tmp_path / "a.jsonl", [{"instruction": "w1", "output": "w2"}]),
        write_jsonl(tmp_path / "b.jsonl", [{"conversations": [said("human", "w3"), said("gpt", "w4")]}]),
        tmp_path / "c.parquet",
    ]
    pa.parquet.write_table(pa.table({"instruction": ["w5"], "output": ["w6"], "system": ["w7"]}), files[2])
    with caplog.at_level("INFO", "varprep"):
        out = varprep.tokenize(files, tokenizer=tiny_tokenizer(), output=tmp_path / "out")
    assert table(out)["input_ids"].to_pylist() == [
        [1, 4, 7, 2, 5, 8, 2],
        [1, 4, 9, 2, 5, 10, 2],
        [1, 3, 13, 2, 4, 11, 2, 5, 12, 2],
    ]
    assert "b.jsonl: found ShareGPT conversations" in caplog.text
    assert manifest(out)["sources"][0]["encoder"]["other_shapes"] == ["alpaca", "sharegpt"]
    assert varprep.verify(out, source="all")["ok"]
    write_jsonl(files[1], [PAIRS["OpenAI"]])
    assert not varprep.verify(out, source="all")["ok"]
    with pytest.raises(VarprepError, match=r"b\.jsonl line 1: this record fits the shape pairs"):
        varprep.tokenize(files, tokenizer=tiny_tokenizer(), output=tmp_path / "mixed")
