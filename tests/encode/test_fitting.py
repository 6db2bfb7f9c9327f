"""A chat reaches each template in the form that it knows, and what it leaves out makes a bad record."""

import pytest

from tests.encode.remedies import remedies_in
from tests.encode.test_dialects import ASK, GOOD, OFFERED, ONE, RESULT, calling, said
from tests.encode.test_supervised import END, TOOLS

TEXT = "{{ m.content }}"


def test_a_developer_is_the_system_unless_the_template_knows_that_role(encode):
    record = {"messages": [said("system", "Be kind"), said("developer", "Be brief"), ASK, GOOD]}
    assert encode([record]).text().startswith(f"<|im_start|>system\nBe kind\n\nBe brief{END}")
    knowing = TOOLS.replace(TEXT, TEXT + "{{ '!' if m.role == 'developer' }}")
    assert "developer\nBe brief!" in encode([record], template=knowing).text()


def test_a_thought_in_the_content_takes_the_templates_own_form(encode):
    own = TOOLS.replace("<think>", "[analysis]").replace("</think>", "[final]")
    for content in ("<think>\nHm\n</think>\n\nThree", "Hm\n</think>\n\nThree"):
        record = {"messages": [ASK, said("assistant", content)]}
        assert encode([record], template=own).trained() == [f"[analysis]Hm[final]Three{END}"]
        assert encode([record]).trained() == [content + END]
        assert encode([record], ignore="reasoning").trained() == [f"Three{END}"]


@pytest.mark.parametrize("train_on", ["each", "assistant"])
@pytest.mark.parametrize("answer", ["End it with `</think>`.", "Use <think> and </think>."])
def test_an_answer_that_mentions_the_closing_tag_is_whole_or_refused(encode, answer, train_on):
    cutting = TOOLS.replace(TEXT, "{{ m.content if m.reasoning_content else m.content.split('</think>')[-1] }}")
    record = {"messages": [ASK, said("assistant", answer)]}
    assert encode([record], train_on=train_on).trained() == [answer + END]
    result = encode([record], template=cutting, train_on=train_on)
    assert (result.reasons, remedies_in(result.errors)) == ({0: "stray tag"}, [])


def test_a_result_is_wrapped_once(encode):
    wrapping = TOOLS.replace(
        TEXT, "{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}"
    )
    results = said("tool", "<tool_response>\n3\n</tool_response>\n<tool_response>\n4\n</tool_response>")
    record = {"messages": [ASK, said("assistant", "<tool_call>"), results, GOOD]}
    text = encode([record], template=wrapping).text()
    assert text.count("<tool_response>") == 2 and "<tool_response>4</tool_response>" in text
    assert results["content"] in encode([record]).text()


def test_parts_keep_a_line_break_unless_the_template_joins_them(encode):
    record = {"messages": [said("user", [{"type": "text", "text": text} for text in ("A file", "Ferries")]), GOOD]}
    assert "A file\nFerries" in encode([record]).text()
    joining = TOOLS.replace(
        TEXT, "{{ m.content if m.content is string else m.content | map(attribute='text') | join(' ') }}"
    )
    assert "A file Ferries" in encode([record], template=joining).text()


def test_a_key_that_only_the_template_knows_is_trained_as_it_writes_it(encode):
    own = TOOLS.replace(TEXT, TEXT + "{{ m.functions }}{{ m.function_calls if m.role == 'assistant' }}")
    own = own.replace("{{ suffix", "{{ '>' if m.role == 'environment' }}{{ suffix")
    messages = [said("system", "S", functions="[sum]"), ASK, said("assistant", None, function_calls="sum(a=1)")]
    result = encode([{"messages": [*messages, said("environment", "3"), GOOD]}], template=own)
    assert result.trained() == [f"sum(a=1){END}", f"Three{END}"] and "S[sum]" in result.text()
    misplaced = {"messages": [ASK | {"function_calls": "sum(a=1)"}, GOOD]}
    assert "'function_calls' in message 1" in encode([misplaced], template=own).errors


FULL = {
    "tools": OFFERED,
    "chat_template_kwargs": {"suffix": " in a word or two"},
    "messages": [
        said("system", "Be brief"),
        ASK,
        calling("", ONE, ONE | {"arguments": {"b": "second"}}),
        RESULT | {"content": "It is high"},
        RESULT | {"content": "It is low"},
        GOOD | {"reasoning_content": "Hm"},
    ],
}


@pytest.mark.parametrize("train_on", ["each", "last", "assistant", "all"])
@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("{{ tools | tojson }}", "", "the tools"),
        ("{{ tools | tojson }}", "{{ tools[0].function.name }}", "the tools"),
        ("in m.tool_calls", "in (m.tool_calls or [])[:1]", "tool calls"),
        ("{{ call.function.arguments | tojson }}", "", "tool calls"),
        ("m in messages", "m in messages if m.role != 'tool'", "tool result"),
        ("m in messages", "m in messages if m.role != 'system'", "system text"),
        ("<think>{{ m.reasoning_content }}</think>", "", "reasoning"),
        ("{{ suffix if m.role == 'user' }}", "", "'suffix'"),
        ("suffix if m.role == 'user'", "suffix if m.role == 'nobody'", "'suffix'"),
    ],
)
def test_whatever_a_template_drops_makes_a_bad_record(encode, train_on, old, new, named):
    assert encode([FULL], template=TOOLS, train_on=train_on).ids
    dropping = TOOLS.replace(old, new)
    result = encode([FULL], template=dropping, train_on=train_on)
    assert not result.ids and named in result.errors
    for options in remedies_in(result.errors):
        assert encode([FULL], template=dropping, train_on=train_on, **options).ids


def test_a_template_argument_that_is_never_read_may_be_misspelt(encode):
    assert "never reads sufix" in encode([{"messages": [ASK, GOOD]}], template=TOOLS, template_arg=["sufix=!"]).warnings
