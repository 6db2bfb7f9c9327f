import copy

import pytest
from huggingface_hub import hf_hub_download

from varprep.encode.chat.losses import Loss
from varprep.errors import RecordError

PROMPT = "{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"
THINKER = (
    "{% for m in messages %}<|go|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|go|>assistant\n{{ '<think></think>' if think is false }}{% endif %}"
)
CALL = {"type": "function", "id": "1", "function": {"name": "add", "arguments": {"to": "é"}}}
CALLS = "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments|tojson }}</call>{% endfor %}"
CALLED = '<call>add{"to": "é"}</call>'
TOOL_CHAT = [
    {"role": "user", "content": "q"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "42"},
    {"role": "assistant", "content": "It is 42."},
]


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def test_without_tags_the_mask_is_neither_all_ones_nor_all_zeros(load, chatml, chat, trained):
    rendered = load(chatml).render(chat("Hi", "Hello", "Bye", "See you", "Wait"))
    assert trained(rendered) == [(1, "Hello<|end|>"), (3, "See you<|end|>")]


def test_the_mask_does_not_shift_when_earlier_reasoning_is_removed(load, chat, trained):
    messages = chat("q", answer("one", reasoning_content="long " * 9), "r", answer("two", reasoning_content="hm"))
    rendered = load(THINKER).render(messages)
    assert trained(rendered) == [(1, "one<|end|>"), (3, "<think>hm</think>two<|end|>")]
    assert rendered.lost == (Loss(1, "reasoning"),)


def test_reasoning_cut_from_the_content_is_lost_reasoning(load, chat, trained):
    rendered = load(THINKER).render(chat("q", "<think>hm</think>one", "r"))
    assert (trained(rendered), rendered.lost) == ([(1, "one<|end|>")], (Loss(1, "reasoning"),))


def test_what_the_generation_prompt_supplies_is_not_trained(load, chat, trained):
    messages = chat("q", "<thin ice", "r", "two")
    untrained = [(1, "<thin ice<|end|>"), (3, "two<|end|>")]
    assert trained(load(THINKER, think=False).render(messages)) == untrained
    template = load(THINKER)
    assert trained(template.render(messages, arguments={"think": False})) == untrained
    assert trained(template.render(messages))[1] == (3, "<think></think>two<|end|>")


def test_smollm2_trains_answers_and_not_its_default_system_message(load, chat, trained):
    with open(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer_config.json"), "rb") as file:
        files = {"tokenizer_config.json": file.read()}
    template = load(files, eos="<|im_end|>", added=["<|im_start|>", "<|im_end|>"])
    assert (template.stop, template.warnings, template.date) == ("<|im_end|>", [], None)
    rendered = template.render([answer("Welcome"), *chat("Hi", "Hello")])
    assert rendered.text == (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
        "<|im_start|>assistant\nWelcome<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
        "<|im_start|>assistant\nHello<|im_end|>\n"
    )
    assert trained(rendered) == [(0, "Welcome<|im_end|>"), (2, "Hello<|im_end|>")]


def test_a_template_without_a_generation_prompt_still_has_a_header(load, chatml, chat, trained):
    assert trained(load(chatml.removesuffix(PROMPT)).render(chat("q", "a"))) == [(1, "a<|end|>")]


def test_a_header_written_with_the_question_and_a_marker_after_eos_are_not_trained(load, chat, trained):
    source = (
        "<s>{% for m in messages %}{% if m.role == 'user' %}[Q] {{ m.content }} [A]"
        "{% else %} {{ m.content }}</s><s>{% endif %}{% endfor %}"
    )
    assert trained(load(source, eos="</s>").render(chat("q", "a", "r", "b"))) == [(1, " a</s>"), (3, " b</s>")]


def test_a_turn_ended_by_the_next_header_trains_it_and_gets_one_at_the_end(load, trained):
    template = load(
        "{% for m in messages %}<|{{ 'bot' if m.role == 'assistant' else m.role }}|>{{ m.content }}" + CALLS
        + "{% endfor %}{% if add_generation_prompt %}<|bot|>{% endif %}"
    )  # fmt: skip
    assert trained(template.render(TOOL_CHAT)) == [(1, CALLED + "<|tool|>"), (3, "It is 42.<|user|>")]
    assert template.render(TOOL_CHAT[:2]).text == f"<|user|>q<|bot|>{CALLED}<|tool|>"


def test_a_tool_result_inside_the_assistants_turn_is_not_trained(load, trained):
    template = load(
        "{% for m in messages %}{% if m.role != 'tool' %}"
        "{% if not loop.previtem or loop.previtem.role != 'tool' %}<|go|>{{ m.role }}\n{% endif %}{{ m.content }}"
        + CALLS + "{% if not m.tool_calls %}<|end|>{% elif loop.last %}<got>"
        "{% else %}<got>{{ loop.nextitem.content }}</got>{% endif %}{% endif %}{% endfor %}" + PROMPT
    )  # fmt: skip
    rendered = template.render(TOOL_CHAT)
    assert (trained(rendered), rendered.lost) == ([(1, CALLED + "<got>"), (3, "It is 42.<|end|>")], ())
    looks_like_a_header = "<|go|>assistant\nx"
    assert trained(template.render([*TOOL_CHAT[:3], answer(looks_like_a_header)]))[1][1].startswith(looks_like_a_header)
    with pytest.raises(RecordError, match="another number"):
        template.render([*TOOL_CHAT[:2], {"role": "tool", "content": "</got>"}])


def test_answers_that_the_template_joins_keep_a_span_each(load, chat, trained):
    template = load(
        "{% set ns = namespace(all=[]) %}{% for m in messages %}{% if ns.all and ns.all[-1].role == m.role %}"
        "{% set ns.all = ns.all[:-1] + [dict(m, content=ns.all[-1].content + ' ' + m.content)] %}"
        "{% else %}{% set ns.all = ns.all + [m] %}{% endif %}{% endfor %}"
        "{% for m in ns.all %}<|go|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}" + PROMPT
    )
    assert trained(template.render(chat("q", "a", answer("a")))) == [(1, "a"), (2, " a<|end|>")]


@pytest.mark.parametrize(
    ("turn", "spans"),
    [
        ("{% generation %}<|go|>assistant\n{{ m.content }}<|end|>\n{% endgeneration %}", ["a<|end|>", "b<|end|>"]),
        ("<|go|>assistant\n{% generation %}{{ m.content }}{% endgeneration %}<|end|>\n", ["a<|end|>", "b<|end|>"]),
        ("<|go|>assistant\nSo: {% generation %}{{ m.content }}<|end|>{% endgeneration %}", ["a<|end|>", "b<|end|>"]),
        (
            "<|go|>assistant\n{% if loop.last %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
            "{% else %}{{ m.content }}<|end|>{% endif %}",
            ["b<|end|>"],
        ),
    ],
    ids=["too wide", "without the stop token", "narrow", "last turn only"],
)
def test_tags_are_honoured_within_the_rule(load, chat, trained, turn, spans):
    source = "{% for m in messages %}{% if m.role != 'assistant' %}<|user|>{{ m.content }}{% else %}" + turn
    template = load(source + "{% endif %}{% endfor %}" + PROMPT)
    assert [text for _, text in trained(template.render(chat("q", "a", "r", "b")))] == spans


def test_a_dropped_call_and_result_are_reported_though_the_answer_repeats_the_result(load, chatml):
    template = load(chatml.replace("in messages", "in messages if m.role != 'tool'"))
    assert template.render(TOOL_CHAT).lost == (Loss(1, "tool calls"), Loss(2, "content"))


def test_a_dropped_system_message_is_reported_and_an_escaped_one_is_not(load, chatml, chat):
    messages = [{"role": "system", "content": ' Say "é"\nonly. '}, *chat("q", "a")]
    assert load(chatml.replace("in messages", "in messages if m.role != 'system'")).render(messages).lost == (
        Loss(0, "content"),
    )
    escaping = chatml.replace("m.content", "m.content|tojson(ensure_ascii=true) if m.role == 'system' else m.content")
    assert load(escaping).render(messages).lost == ()


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_reaches_the_key_that_the_template_reads(load, chatml, chat, trained, key):
    rendered = load(chatml.replace("m.content", f"m.{key} ~ m.content")).render(
        chat("q", answer("a", reasoning_content="hm, "))
    )
    assert (trained(rendered), rendered.lost) == ([(1, "hm, a<|end|>")], ())


def test_a_template_that_needs_parts_gets_them(load, chatml, chat, trained):
    assert trained(load(chatml.replace("m.content", "m.content[0].text")).render(chat("q", "a"))) == [(1, "a<|end|>")]


@pytest.mark.parametrize("arguments", ["c.function.arguments|tojson", "'' + c.function.arguments"])
def test_tool_arguments_are_encoded_once_and_the_record_is_not_changed(load, chatml, trained, arguments):
    calls = CALLS.replace("c.function.arguments|tojson", arguments)
    messages = copy.deepcopy(TOOL_CHAT)
    rendered = load(chatml.replace("{{ m.content }}", "{{ '' + m.content }}" + calls)).render(messages)
    assert trained(rendered)[0] == (1, CALLED + "<|end|>")
    assert messages == TOOL_CHAT
