"""One chat as each API's own SDK saves it gives the ids and labels of that chat in OpenAI's form."""

import json

import pyarrow as pa
import pytest

from tests.encode.remedies import remedies_in
from tests.encode.test_dialects import ASK, FUNCTION, GOOD, OFFERED, SCHEMA, said
from tests.encode.test_supervised import END, TOOLS

ARGUMENTS = json.dumps({"a": 1})
CALL = {"id": "c1", "type": "function", "function": {"name": "sum", "arguments": ARGUMENTS}}
RESULT = json.dumps({"output": 3})
HISTORY = [
    said("system", "Be brief"),
    ASK,
    said("assistant", "Wait", reasoning_content="Hm", tool_calls=[CALL]),
    said("tool", RESULT, tool_call_id="c1"),
]
REFERENCE = {"tools": OFFERED, "messages": [*HISTORY, GOOD]}
USAGE = {"input_tokens": 5, "output_tokens": 2}


def texts(text, kind="text", **more):
    return [{"type": kind, "text": text, **more}]


def langchain(kind, content, **more):
    return {"content": content, "additional_kwargs": {}, "response_metadata": {}, "type": kind, "id": kind, **more}


RESPONSES_ITEMS = [
    said("user", texts("Add", "input_text")),
    {"type": "reasoning", "id": "r", "summary": texts("Hm", "summary_text"), "encrypted_content": "gAAA"},
    said("assistant", texts("Wait", "output_text", annotations=[]), type="message", id="m", phase="commentary"),
    {"type": "function_call", "id": "f", "call_id": "c1", "name": "sum", "arguments": ARGUMENTS, "status": "completed"},
    {"type": "function_call_output", "call_id": "c1", "output": RESULT},
]
RESPONSES_REQUEST = {"instructions": "Be brief", "tools": [{"type": "function", **FUNCTION}], "input": RESPONSES_ITEMS}
RESPONSES_OUTPUT = [said("assistant", texts("Three", "output_text"), type="message", status="completed")]
RESPONSES_SETTINGS = {
    "text": {"format": {"type": "text"}, "verbosity": "low"},
    "reasoning": {"effort": "low", "summary": "auto", "context": "auto"},
    "previous_response_id": None,
    "truncation": "disabled",
}
ANTHROPIC = {
    "model": "m",
    "max_tokens": 99,
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "tool_choice": {"type": "auto"},
    "system": texts("Be brief", cache_control={"type": "ephemeral"}),
    "tools": [{"name": "sum", "description": "Adds.", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}],
    "messages": [
        ASK,
        said("assistant", [{"type": "thinking", "thinking": "Hm", "signature": "Eq=="}]),
        said("assistant", [{"type": "redacted_thinking", "data": "AA"}, *texts("Wait")]),
        said("assistant", [{"type": "tool_use", "id": "c1", "name": "sum", "input": {"a": 1}}]),
        said("user", [{"type": "tool_result", "tool_use_id": "c1", "content": texts(RESULT), "is_error": False}]),
    ],
}
GEMINI_SCHEMA = {"type": "OBJECT", "properties": {"a": {"type": "NUMBER"}, "b": {"type": "NUMBER"}}}
GEMINI = {
    "systemInstruction": {"parts": [{"text": "Be brief"}]},
    "tools": [{"functionDeclarations": [FUNCTION | {"parameters": GEMINI_SCHEMA}]}],
    "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}},
    "generationConfig": {"temperature": 1},
    "contents": [
        {"parts": [{"text": "Add"}]},
        {
            "role": "model",
            "parts": [
                {"text": "Hm", "thought": True},
                {"text": "Wait"},
                {"functionCall": {"name": "sum", "args": {"a": 1}}, "thoughtSignature": "Cg=="},
            ],
        },
        {"role": "user", "parts": [{"functionResponse": {"name": "sum", "response": {"output": 3}}}]},
    ],
}
GEMINI_ANSWER = {"role": "model", "parts": [{"text": "Three"}]}
BEDROCK = {
    "system": [{"text": "Be brief"}, {"cachePoint": {"type": "default"}}],
    "toolConfig": {
        "tools": [{"toolSpec": {"name": "sum", "description": "Adds.", "inputSchema": {"json": SCHEMA}}}],
        "toolChoice": {"auto": {}},
    },
    "messages": [
        said("user", [{"text": "Add"}]),
        said(
            "assistant",
            [
                {"reasoningContent": {"reasoningText": {"text": "Hm", "signature": "Eq=="}}},
                {"text": "Wait"},
                {"toolUse": {"toolUseId": "c1", "name": "sum", "input": {"a": 1}}},
            ],
        ),
        said("user", [{"toolResult": {"toolUseId": "c1", "content": [{"json": {"output": 3}}], "status": "success"}}]),
    ],
}
BEDROCK_ANSWER = said("assistant", [{"text": "Three"}])
LANGCHAIN = [
    langchain("system", "Be brief"),
    langchain("human", "Add"),
    langchain(
        "ai",
        "Wait",
        additional_kwargs={"reasoning_content": "Hm", "tool_calls": [CALL], "refusal": None},
        response_metadata={"finish_reason": "tool_calls", "model_name": "m", "token_usage": USAGE},
        tool_calls=[{"name": "sum", "args": {"a": 1}, "id": "c1", "type": "tool_call"}],
        invalid_tool_calls=[],
        usage_metadata=USAGE,
    ),
    langchain("tool", RESULT, tool_call_id="c1", artifact={"rows": 3}, status="success"),
    langchain("ai", "Three"),
]
COMPLETION = {
    "id": "x",
    "object": "chat.completion",
    "created": 1,
    "usage": USAGE,
    "choices": [{"index": 0, "finish_reason": "stop", "message": GOOD | {"refusal": None, "annotations": []}}],
}
DETAILS = [{"type": "reasoning.text", "text": "Hm", "format": "unknown", "index": 0}]

FORMS = {
    "OpenAI's batch": {"custom_id": "1", "method": "POST", "url": "/v1", "body": REFERENCE | {"temperature": 0}},
    "OpenAI's log": {"tools": OFFERED, "messages": HISTORY, "response": COMPLETION},
    "OpenRouter": {
        "tools": OFFERED,
        "messages": [
            *HISTORY[:2],
            said(
                "assistant", "Wait", reasoning_content="", reasoning="Hm", reasoning_details=DETAILS, tool_calls=[CALL]
            ),
            HISTORY[3],
            said("assistant", None, refusal="Three"),
        ],
    },
    "Responses": RESPONSES_REQUEST | {"input": RESPONSES_ITEMS + RESPONSES_OUTPUT},
    "Anthropic": ANTHROPIC
    | {"response": said("assistant", texts("Three"), type="message", id="m", stop_reason="end_turn", usage=USAGE)},
    "Gemini": GEMINI | {"contents": [*GEMINI["contents"], GEMINI_ANSWER]},
    "Gemini's log": GEMINI | {"candidates": [{"content": GEMINI_ANSWER, "finishReason": "STOP", "avgLogprobs": -1.0}]},
    "Bedrock": BEDROCK
    | {"schemaVersion": "bedrock-conversation-2024", "messages": [*BEDROCK["messages"], BEDROCK_ANSWER]},
    "Bedrock's log": BEDROCK | {"response": {"output": {"message": BEDROCK_ANSWER}, "stopReason": "end_turn"}},
    "harmony": {
        "messages": [
            said("system", [{"type": "system_content", "reasoning_effort": "Medium", "knowledge_cutoff": "2024-06"}]),
            said(
                "developer",
                [
                    {
                        "type": "developer_content",
                        "instructions": "Be brief",
                        "tools": {"functions": {"name": "functions", "tools": [FUNCTION]}},
                    }
                ],
            ),
            said("user", texts("Add"), name=None),
            said("assistant", texts("Hm"), channel="analysis"),
            said("assistant", texts("Wait"), channel="commentary"),
            said("assistant", texts(ARGUMENTS), channel="commentary", recipient="functions.sum", content_type="json"),
            said("tool", texts(RESULT), name="functions.sum", channel="commentary", recipient="assistant"),
            said("assistant", texts("Three"), channel="final"),
        ]
    },
    "LangChain's model_dump": {"tools": OFFERED, "messages": LANGCHAIN},
    "LangChain's messages_to_dict": {"tools": OFFERED, "messages": [{"type": m["type"], "data": m} for m in LANGCHAIN]},
    "LangChain's dumpd": {
        "tools": OFFERED,
        "messages": [{"lc": 1, "type": "constructor", "id": ["langchain", "schema"], "kwargs": m} for m in LANGCHAIN],
    },
    "ATIF": {
        "schema_version": "ATIF-v1.6",
        "session_id": "s",
        "agent": {"name": "a", "version": "1", "tool_definitions": OFFERED},
        "notes": "Run on the second day of the trial.",
        "steps": [
            {"step_id": 1, "source": "system", "message": "Be brief"},
            {"step_id": 2, "source": "user", "message": "Add", "timestamp": "2025-01-01T00:00:00Z"},
            {
                "step_id": 3,
                "source": "agent",
                "message": "Wait",
                "reasoning_content": "Hm",
                "tool_calls": [{"tool_call_id": "c1", "function_name": "sum", "arguments": {"a": 1}}],
                "observation": {"results": [{"source_call_id": "c1", "content": RESULT}]},
                "metrics": {"prompt_tokens": 9},
            },
            {"step_id": 4, "source": "agent", "message": texts("Three"), "model_name": "m"},
        ],
    },
    "tools on the system message": {"trajectory": [HISTORY[0] | {"tools": OFFERED}, *HISTORY[1:], GOOD]},
    "Responses' dump": RESPONSES_REQUEST | RESPONSES_SETTINGS | {"object": "response", "output": RESPONSES_OUTPUT},
    "Responses' settings": {
        "request": RESPONSES_REQUEST | RESPONSES_SETTINGS | {"include": ["reasoning.encrypted_content"]},
        "response": {"status": "completed", "output": RESPONSES_OUTPUT, "output_text": "Three"},
    },
    "Bedrock's batch": {"recordId": "1", "modelInput": ANTHROPIC, "modelOutput": said("assistant", texts("Three"))},
    "Gemini's SDK": {
        "contents": [*GEMINI["contents"], GEMINI_ANSWER],
        "config": {"system_instruction": "Be brief", "tools": GEMINI["tools"], "temperature": 1},
    },
    "Ollama": {
        "request": {
            "tools": OFFERED,
            "messages": [*HISTORY[:3], said("tool", RESULT, tool_name="sum")],
            "options": {"num_ctx": 2048},
            "think": True,
            "keep_alive": "5m",
        },
        "response": {"model": "m", "message": GOOD, "done": True, "done_reason": "stop", "eval_count": 2},
    },
    "vendors' repeats and signatures": {
        "tools": OFFERED,
        "messages": [
            *HISTORY[:2],
            HISTORY[2]
            | {
                "tool_calls": [
                    CALL
                    | {
                        "function": CALL["function"] | {"parsed_arguments": {"a": 1}},
                        "extra_content": {"google": {"thought_signature": "Cg=="}},
                    }
                ],
                "provider_specific_fields": {"thinking_blocks": [{"type": "thinking", "thinking": "Hm"}]},
            },
            HISTORY[3] | {"parsed": {"output": 3}},
            GOOD | {"feedback": "up", "provider_specific_fields": {"native_finish_reason": "end_turn"}},
        ],
    },
    "LangChain's stream": {
        "tools": OFFERED,
        "messages": [
            *LANGCHAIN[:2],
            LANGCHAIN[2]
            | {
                "type": "AIMessageChunk",
                "tool_call_chunks": [{"name": "sum", "args": ARGUMENTS, "index": 0, "type": "tool_call_chunk"}],
                "additional_kwargs": {
                    "reasoning_content": "Hm",
                    "function_call": CALL["function"],
                    "__gemini_function_call_thought_signatures__": {"c1": "Cg=="},
                },
            },
            LANGCHAIN[3],
            langchain("AIMessageChunk", "Three", chunk_position="last"),
        ],
    },
    "request and response": {"request": {"model": "m", "tools": OFFERED, "messages": HISTORY}, "response": COMPLETION},
    "Responses' log": RESPONSES_REQUEST | {"model": "m", "output": RESPONSES_OUTPUT},
    "Responses' request and response": {
        "request": RESPONSES_REQUEST | {"model": "m"},
        "response": {"object": "response", "status": "completed", "output": RESPONSES_OUTPUT, "usage": USAGE},
    },
}


@pytest.mark.parametrize("train_on", ["each", "last"])
@pytest.mark.parametrize("name", FORMS)
def test_a_form_gives_the_ids_of_the_same_chat(encode, name, train_on):
    result = encode([FORMS[name]], template=TOOLS, train_on=train_on)
    expected = encode([REFERENCE], template=TOOLS, train_on=train_on)
    assert (result.errors, result.warnings) == ("", "")
    assert [result.text(example) for example in range(len(result.ids))] == list(
        map(expected.text, range(len(expected.ids)))
    )
    assert result.labels == expected.labels and expected.all_trained()[-1] == f"Three{END}"


@pytest.mark.parametrize("name", ["Gemini", "Bedrock", "harmony", "LangChain's model_dump"])
def test_the_nulls_of_a_table_change_nothing(encode, name):
    (padded,) = pa.Table.from_pylist([FORMS[name]]).to_pylist()
    assert encode([padded], template=TOOLS).labels == encode([REFERENCE], template=TOOLS).labels


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASK, GOOD | {"finish_reason": "length"}]},
        {"messages": [ASK, GOOD], "finish_reason": "length"},
        {"messages": [ASK], "response": GOOD | {"stop_reason": "max_tokens"}},
        {"messages": [ASK], "response": {"object": "response", "status": "incomplete", "output": RESPONSES_OUTPUT}},
        {"input": "Add", "output": RESPONSES_OUTPUT, "status": "incomplete", "incomplete_details": {"reason": "max"}},
        {"input": [ASK], "output": RESPONSES_OUTPUT, "status": "failed"},
        {"request": {"messages": [ASK]}, "response": {"status": "cancelled", "output": RESPONSES_OUTPUT}},
        {"messages": [ASK, RESPONSES_OUTPUT[0] | {"status": "incomplete"}]},
        {"messages": [ASK], "candidates": [{"content": GEMINI_ANSWER, "finishReason": "MAX_TOKENS"}]},
        {"messages": [ASK, langchain("ai", "Three", response_metadata={"finish_reason": "length"})]},
        {"messages": [ASK, said("assistant", "<think>First we")]},
        {"messages": [ASK, said("assistant", "", reasoning_content="First we")]},
    ],
)
def test_an_unfinished_answer_is_not_trained_to_stop(encode, record):
    result = encode([record], template=TOOLS)
    assert result.reasons == {0: "cut-off answer"}
    for options in remedies_in(result.errors):
        assert encode([record], template=TOOLS, **options).trained() == [f"Three{END}"]


@pytest.mark.parametrize(
    "record",
    [
        {"previous_response_id": "r0", "input": "Add", "output": RESPONSES_OUTPUT},
        {"request": {"previous_response_id": "r0", "input": "Add"}, "response": GOOD},
        {"object": "response", "conversation": {"id": "conv_1"}, "input": [ASK], "output": RESPONSES_OUTPUT},
        {"request": {"model": "m", "prompt": {"id": "p1"}, "input": "Add"}, "response": GOOD},
        {"contents": [{"parts": [{"text": "Add"}]}, GEMINI_ANSWER], "config": {"cached_content": "cachedContents/1"}},
    ],
)
def test_a_request_whose_history_the_provider_keeps_is_refused(encode, record):
    result = encode([record])
    assert result.reasons == {0: "missing history"}
    (options,) = remedies_in(result.errors)
    assert encode([record], **options).trained() == [f"Three{END}"]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"input": RESPONSES_ITEMS[-1:], "output": RESPONSES_OUTPUT}, "unmatched result"),
        ({"messages": [ASK], "choices": COMPLETION["choices"] * 2}, "several answers"),
        ({"request": {"messages": [ASK]}, "response": {"choices": COMPLETION["choices"] * 2}}, "several answers"),
        ({"messages": [ASK], "candidates": [{"content": GEMINI_ANSWER}] * 2}, "several answers"),
        ({"request": {"messages": [ASK, said("assistant", "It is")]}, "response": GOOD}, "two answers in a row"),
        ({"messages": [ASK, *(langchain("AIMessageChunk", text) for text in ("Th", "ree"))]}, "two answers in a row"),
        ({"messages": [{"author": {"role": role}, "content": [{}]} for role in ("user", "assistant")]}, "null field"),
    ],
)
def test_a_log_that_is_not_one_whole_chat_is_refused_with_no_flag_to_train_it(encode, record, reason):
    result = encode([record], template=TOOLS)
    assert (result.reasons, remedies_in(result.errors)) == ({0: reason}, [])


@pytest.mark.parametrize("mark", [{"is_error": True}, {"status": "error"}])
def test_a_failure_that_only_a_flag_of_the_result_tells_is_not_dropped(encode, mark):
    def record(text):
        return {"tools": OFFERED, "messages": [*HISTORY[:3], said("tool", text, **mark), GOOD]}

    assert repr(*mark) in encode([record("")], template=TOOLS).errors
    assert encode([record("No such tool")], template=TOOLS).errors == ""


def test_harmony_keeps_its_date_and_needs_no_flag_for_its_usual_identity(encode):
    settings = {
        "model_identity": "You are ChatGPT, a large language model trained by OpenAI.",
        "conversation_start_date": "2021-03-04",
    }
    turns = {"system": settings, "user": {"text": "Add"}, "assistant": {"text": "Three"}}
    record = {"messages": [{"author": {"role": role}, "content": [part]} for role, part in turns.items()]}
    assert encode([record], template=TOOLS).labels == encode([{"messages": [ASK, GOOD]}], template=TOOLS).labels
    assert encode([record], template="{{ strftime_now('%d %b %Y') }}" + TOOLS).text().startswith("04 Mar 2021<")


def test_a_step_that_was_copied_for_context_is_not_trained(encode):
    steps = [{"source": source, "message": text} for source in ("user", "agent") for text in ("Add",)] * 2
    steps[1] = {"source": "agent", "message": "Old", "is_copied_context": True}
    assert encode([{"schema_version": "ATIF-v1.5", "steps": steps}]).trained() == [f"Add{END}"]


BY_ID = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{% if m.role == 'tool' %}{% for other in messages %}{% for call in other.tool_calls %}"
    "{{ ' from ' + call.function.name if call.id == m.tool_call_id }}{% endfor %}{% endfor %}{% endif %}"
    "<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def two_calls(ids, *results):
    calls = [{"id": one, "name": name, "arguments": {}} for one, name in zip(ids, ("tide", "wind"), strict=True)]
    return {"messages": [ASK, said("assistant", "", tool_calls=calls), *results, GOOD]}


@pytest.mark.parametrize(
    "record",
    [
        two_calls("ab", said("tool", "gale", tool_call_id="b"), said("tool", "high", tool_call_id="a")),
        two_calls("ab", said("tool", "high"), said("tool", "gale")),
        two_calls([None, None], said("tool", "high"), said("tool", "gale")),
        two_calls([None, None], said("tool", "gale", name="wind"), said("tool", "high", name="tide")),
        two_calls("aa", said("tool", "high", tool_call_id="a"), said("tool", "gale", tool_call_id="a")),
    ],
)
def test_each_result_follows_its_call(encode, record):
    assert f"high from tide{END}<|im_start|>tool\ngale from wind{END}" in encode([record], template=BY_ID).text()


@pytest.mark.parametrize(
    "results",
    [[said("tool", "gale", tool_call_id="b")], [said("tool", "x", tool_call_id="z")], [said("tool", "x")] * 3],
)
def test_a_result_that_would_be_taken_for_another_calls_is_refused(encode, results):
    assert encode([two_calls("ab", *results)], template=BY_ID).reasons == {0: "unmatched result"}
