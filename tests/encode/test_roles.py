"""Which tokens of an example are the user's, the template's and so on."""

import itertools

import numpy as np
import pytest

from varprep.encode.encoder import make_encoder
from varprep.encode.tokenizer.loading import load_tokenizer
from varprep.model.segments import Role
from varprep.options.encoding import EncodeOptions

CHATML = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for d in documents or [] %}Read: {{ d.text }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content | tojson if m.role == 'tool' else m.content | trim }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SYSTEM_LAST = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{% if loop.revindex <= 2 and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content }} [/INST]{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


def said(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


@pytest.fixture
def parts(smollm, tmp_path):
    """The role and the trimmed text of each segment of a record's last example."""

    def of(record, template=CHATML, tokenizer=smollm, **flags):
        (tmp_path / "template.jinja").write_text(template)
        options = EncodeOptions(tokenizer=tokenizer, chat_template=tmp_path / "template.jinja", **flags)
        loaded = load_tokenizer(options)
        encoded = make_encoder([record], loaded, options).encode([record])
        assert not encoded.bad
        segments = encoded.segments.take(np.array([len(encoded.lengths) - 1]))
        ids, edges = encoded.ids[-encoded.lengths[-1] :], itertools.pairwise([0, *segments.length.cumsum()])
        return [(Role(r).name, loaded.decode(ids[a:b]).strip()) for r, (a, b) in zip(segments.role, edges, strict=True)]

    return of


def having(role, parts):
    return [text for name, text in parts if name == role]


def test_every_part_of_a_chat_has_its_role(parts):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    messages = [{"role": "system", "content": "Be brief."}, *said(" Météo à Zürich, aujourd'hui et demain ?\n"), call]
    messages += [{"role": "tool", "content": 'a "dry"\nday'}, {"role": "assistant", "content": "Sec."}]
    record = {"messages": messages, "tools": [{"name": "f", "description": "Gives the weather."}]}
    found = parts(record | {"documents": [{"text": "It never rains in May."}]})
    assert "Gives the weather." in found[0][1] and found[0][0] == "TEMPLATE"
    assert [part for part in found if part[0] not in ("TEMPLATE", "STOP")] == [
        ("SYSTEM", "It never rains in May."),
        ("SYSTEM", "Be brief."),
        ("USER", "Météo à Zürich, aujourd'hui et demain ?"),
        ("HEADER", "<|im_start|>assistant"),
        ("ANSWER", '{"name": "f", "arguments": {}}'),
        ("RESULT", r"a \"dry\"\nday"),
        ("HEADER", "<|im_start|>assistant"),
        ("ANSWER", "Sec."),
    ]


@pytest.mark.parametrize("text", ["e", "end", "user", "assistant", "im", "a <|im_end|> typed in a long message"])
def test_a_message_is_not_taken_for_the_markup_or_the_system_prompt_that_spells_it(parts, text):
    found = parts({"messages": [{"role": "system", "content": text}, *said(text, "x", text, "y")]})
    assert having("USER", found) == [text, text] and having("SYSTEM", found) == [text]
    assert [role for role, _ in found[:6]] == ["TEMPLATE", "SYSTEM", "TEMPLATE", "USER", "TEMPLATE", "HEADER"]


@pytest.mark.parametrize("tokenizer", ["openai-community/gpt2", "FacebookAI/xlm-roberta-base"])
def test_a_system_prompt_is_found_in_the_turn_that_the_template_moves_it_to(parts, tokenizer):
    messages = [{"role": "system", "content": "Be brief."}, *said("One?", "Un.", "Zwei 你好?", "Deux.")]
    found = [part for part in parts({"messages": messages}, SYSTEM_LAST, tokenizer) if part[0] in ("USER", "SYSTEM")]
    assert found == [("USER", "One?"), ("SYSTEM", "Be brief."), ("USER", "Zwei 你好?")]


@pytest.mark.parametrize("as_chat", [False, True])
def test_the_fixed_text_of_a_format_is_an_instruction(parts, as_chat):
    flags = {
        "prompt_format": r"Solve this: {q}\nUsing {tool}\nAnswer:",
        "completion_format": " {a}",
        "as_chat": as_chat,
    }
    found = parts({"q": "two and two", "tool": "fingers", "a": "Four"}, **flags)
    assert having("SYSTEM", found) == ["Solve this:", "Using", "Answer:"]
    assert having("USER", found) == ["two and two", "fingers"] and having("ANSWER", found) == ["Four"]


def test_both_sides_of_a_pair_have_their_roles(parts):
    found = parts({"prompt": said("Q"), "chosen": said("", "A", "More?", "B")[1:], "rejected": said("", "C")[1:]})
    assert having("USER", found) == ["Q", "More?"] and having("ANSWER", found) == ["A", "B", "C"]
