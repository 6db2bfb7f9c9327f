"""One format written in many ways. The right spans are known by construction."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from varprep.errors import RecordError, VarprepError

PROMPT = "{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"
TURN = "<|go|>{{ m.role }}\n{{ m.content }}<|end|>\n"
SUM = "'<|go|>' + m.role + '\n' + m.content + '<|end|>\n'"
LOOP = "{% for m in messages %}" + TURN + "{% endfor %}"
WRITTEN_DIRECTLY = {
    "plain": LOOP,
    "macro for a turn": "{% macro turn(m) %}" + TURN + "{% endmacro %}{% for x in messages %}{{ turn(x) }}{% endfor %}",
    "call block": "{% macro turn(role) %}<|go|>{{ role }}\n{{ caller() }}<|end|>\n{% endmacro %}"
    "{% for m in messages %}{% call turn(m.role) %}{{ m.content }}{% endcall %}{% endfor %}",
    "indexes": "{% for i in range(messages|length) %}{% set m = messages[i] %}" + TURN + "{% endfor %}",
    "indexes of a slice": "{% set m = messages[0] %}" + TURN + "{% set rest = messages[1:] %}"
    "{% for i in range(rest|length) %}{% set m = rest[i] %}" + TURN + "{% endfor %}",
    "two slices": LOOP.replace("messages", "messages[:-1]") + LOOP.replace("messages", "messages[-1:]"),
    "filtered": LOOP.replace("messages", "messages if m.role != 'nobody'"),
    "selected": LOOP.replace("messages", "messages|rejectattr('role', 'eq', 'nobody')"),
    "batches": "{% for pair in messages|batch(2) %}" + LOOP.replace("messages", "pair") + "{% endfor %}",
    "set-block for a turn": "{% for m in messages %}{% set t %}" + TURN + "{% endset %}{{ t }}{% endfor %}",
    "copies": "{% set ns = namespace(all=[]) %}{% for m in messages %}{% set ns.all = ns.all + [dict(m)] %}{% endfor %}"
    + LOOP.replace("messages", "ns.all"),
    "continue": "{% for m in messages %}" + TURN + "{% continue %}never{% endfor %}",
    "stop written by the next turn": "{% for m in messages %}{% if loop.previtem %}<|end|>\n{% endif %}"
    "<|go|>{{ m.role }}\n{{ m.content }}{% endfor %}<|end|>\n",
    "a loop for each case": "{% if messages[0].role == 'system' %}" + LOOP + "{% else %}" + LOOP + "{% endif %}",
}
BUILT_FIRST = {
    "macro for the chat": "{% macro all() %}" + LOOP + "{% endmacro %}{{ all() }}",
    "set-block for the chat": "{% set text %}" + LOOP + "{% endset %}{{ text }}",
    "filter block": "{% filter replace('\x00', '') %}" + LOOP + "{% endfilter %}",
    "variable": "{% set ns = namespace(text='') %}{% for m in messages %}{% set ns.text = ns.text + "
    + SUM
    + " %}{% endfor %}{{ ns.text }}",
    "list": "{% set ns = namespace(parts=[]) %}{% for m in messages %}{% set ns.parts = ns.parts + ["
    + SUM
    + "] %}{% endfor %}{{ ns.parts|join }}",
}
PIECES = ["a", "é🙂", " ", "\n", "assistant", "<|go|>assistant\n", "<|end|>\n", "<|go|>assistant\na<|end|>\n"]
contents = st.lists(st.sampled_from(PIECES), max_size=3).map("".join)
messages = st.fixed_dictionaries({"role": st.sampled_from(["system", "user", "assistant"]), "content": contents})
chats = st.tuples(contents, st.lists(messages, max_size=5)).map(lambda c: [{"role": "user", "content": c[0]}, *c[1]])


def expected(chat):
    spans, position = [], 0
    for index, message in enumerate(chat):
        start = position + len(f"<|go|>{message['role']}\n")
        position = start + len(message["content"] + "<|end|>\n")
        if message["role"] == "assistant":
            spans.append((index, start, position - 1))
    return spans


@pytest.mark.parametrize("name", [*WRITTEN_DIRECTLY, *BUILT_FIRST])
def test_spans_are_exact_however_the_template_is_written(load, stock_jinja, name):
    source = (WRITTEN_DIRECTLY | BUILT_FIRST)[name] + PROMPT
    template, reference = load(source), stock_jinja(source)

    @settings(max_examples=30)
    @given(chats)
    def check(chat):
        assert template.render(chat) == (reference.render(messages=chat), expected(chat), ())

    check()


def test_a_chat_that_is_built_first_and_then_trimmed_is_followed(load, chat, trained):
    template = load("{% set text %}" + LOOP + PROMPT + "{% endset %}{{ bos_token }}{{ text|trim }}")
    assert trained(template.render(chat("a", "b", "c", "d"))) == [(1, "\nb<|end|>"), (3, "\nd<|end|>")]


def test_a_turn_that_could_be_in_two_places_is_refused(load, chat):
    template = load("{{ messages[0].name }}{% set text %}" + LOOP + "{% endset %}{{ text }}" + PROMPT)
    forged = template.render(chat("a", "b")).text
    with pytest.raises(RecordError, match="occurs twice"):
        template.render(chat({"role": "user", "content": "a", "name": forged}, "b"))


@pytest.mark.parametrize(
    "source",
    [
        LOOP.replace("messages", "messages[:-1]") + "{% set m = messages[-1] %}" + TURN,
        "{% for i in range(0, messages|length, 2) %}{% for j in [i, i + 1] %}{% if j < messages|length %}"
        "{% set m = messages[j] %}" + TURN + "{% endif %}{% endfor %}{% endfor %}",
        "{% macro rest(ms) %}{% if ms %}{% set m = ms[0] %}" + TURN + "{{ rest(ms[1:]) }}{% endif %}{% endmacro %}"
        "{{ rest(messages) }}",
        "{% for m in messages %}{% if m.role == 'assistant' %}<|go|>assistant\n{{ loop.previtem.content }}"
        "{{ m.content }}<|end|>{% endif %}{% endfor %}",
        LOOP.replace("messages", "messages|reverse"),
        LOOP + LOOP,
    ],
    ids=["last turn outside", "pairs", "recursion", "question in the answer", "backwards", "twice"],
)
def test_a_template_that_cannot_be_followed_is_refused_when_it_loads(load, source):
    with pytest.raises(VarprepError, match=r"^model: the chat template .*--chat-template\.$"):
        load(source + PROMPT)


@pytest.mark.parametrize(
    ("odd_turn", "cause"),
    [
        ("<|go|>robot\n{{ m.content }}<|end|>\n", "header"),
        ("<|go|>assistant\n{{ m.content }}\n", "stop token"),
    ],
)
def test_a_branch_that_no_probe_took_is_caught_in_the_record(load, chat, odd_turn, cause):
    template = load(LOOP.replace(TURN, "{% if m.content == 'odd' %}" + odd_turn + "{% else %}" + TURN + "{% endif %}"))
    with pytest.raises(RecordError, match=f"message 2 .*{cause}"):
        template.render(chat("a", "odd"))


def test_a_question_that_lands_inside_an_answer_is_caught_in_the_record(load, chat):
    template = load(
        "{% for m in messages if m.content != 'odd' %}<|go|>{{ m.role }}\n"
        "{{ 'odd' if messages[0].content == 'odd' }}{{ m.content }}<|end|>\n{% endfor %}" + PROMPT
    )
    with pytest.raises(RecordError, match="user's message"):
        template.render(chat("odd", "b"))
