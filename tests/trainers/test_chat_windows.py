"""Windows and shortened pairs, against transformers' rendering of the shorter chat, on each of TRL's templates."""

from collections import Counter
from itertools import pairwise

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import varprep
from tests.samples import IGNORE, table
from tests.trainers.test_templates import (
    KEYWORD,
    MARKER,
    SOURCES,
    TAG,
    TOKENS,
    answer,
    by_transformers,
    calls,
    load,
    result,
    system,
    tools_of,
    user,
)
from varprep.encode.chat.each import thinking_variables
from varprep.encode.chat.fitting import fit_to_template, has_reasoning
from varprep.encode.records.chats import Chat

MORE = " and so on" * 12


def exchanges(numbers):
    return [one for n in numbers for one in (user(f"UU{n}x{MORE}"), answer(f"AA{n}x{MORE}"))]


def steps(numbers, is_reasoned=False):
    thoughts = {n: {"reasoning_content": f"AR{n}x"} if is_reasoned else {} for n in numbers}
    return [one for n in numbers for one in (calls(n, content="", **thoughts[n]), result(n))]


CHATS = {
    "talk": [system("SS1x Be brief."), *exchanges(range(8))],
    "tools": [system("SS1x"), user("UU0x"), *steps(range(1, 13)), answer("AA0x")],
    "tools, asked again": [*exchanges(range(2)), user("UU2x"), *steps(range(3, 15)), answer("AA2x")],
    "tools, reasoned": [user("UU0x"), *steps(range(1, 13), True), answer("AA0x", reasoning_content="AR0x")],
}


def tokenizer_for(source):
    """One token for each byte and marker, so that every template fits it."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens(sorted({*MARKER.findall(source), *TOKENS.values()}))
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=source, **TOKENS)


def prompt_for(source, template, name, messages, text, thinks):
    """Transformers' prompt for those of the messages whose keywords are in the text, and those messages."""
    chat, _ = fit_to_template(Chat(messages, tools_of(name), None), template.habits, frozenset())
    found = set(KEYWORD.findall(text))
    kept = [at for at, one in enumerate(messages) if one["role"] == "system" or found & {*KEYWORD.findall(str(one))}]
    shown = template._default.markup.form.adapt([chat.messages[at] for at in kept])
    return by_transformers(source, shown, name, True, variables=thinking_variables(template, None, thinks))[0], kept


def check_windows(source, template, tokenizer, name, folder):
    messages = CHATS[name]
    try:
        examples = varprep.tokenize([{"messages": messages, "tools": tools_of(name)}], tokenizer=tokenizer, workers=1)
    except varprep.VarprepError:
        return False
    whole = varprep.stats(examples, widths=[2**20])["lengths"]["max"]
    out = varprep.truncate(examples, max_length=whole - 450, overflow="window", output=folder / name, workers=1)
    trained, shortened = Counter(), 0
    for row in table(out).to_pylist():
        is_trained = [label != IGNORE for label in row["labels"]]
        edges = [at for at, (a, b) in enumerate(pairwise([*is_trained, False]), 1) if a != b]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            before, own = (tokenizer.decode(ids) for ids in (row["input_ids"][:start], row["input_ids"][start:stop]))
            words = KEYWORD.findall(own)
            turn = next(at for at, one in enumerate(messages) if words[0] in str(one))
            prompt, kept = prompt_for(source, template, name, messages[:turn], before, has_reasoning(messages[turn]))
            assert before.rstrip() == prompt.rstrip(), (name, turn)
            roles = [messages[at]["role"] for at in kept]
            assert kept[:2] == [0, 1][:turn] or roles[0] == "user" == messages[0]["role"]
            assert kept[-1] == turn - 1
            assert max(at for at in range(turn) if messages[at]["role"] == "user") in kept
            assert all(at - 1 in kept for at in kept if messages[at]["role"] == "tool")
            assert all(at + 1 in kept for at in kept if "tool_calls" in messages[at])
            trained.update(set(words))
            shortened += len(kept) < turn
    assert trained == Counter(KEYWORD.findall(str([one for one in messages if one["role"] == "assistant"])))
    assert shortened
    return True


def check_pair(source, template, tokenizer, folder):
    prompt = CHATS["talk"][:-1]
    record = {"prompt": prompt, "chosen": [answer("AA8x")], "rejected": [answer("AA9x")]}
    try:
        pair = varprep.tokenize([record], tokenizer=tokenizer, workers=1)
    except varprep.VarprepError:
        return False
    width = varprep.stats(pair, widths=[2**20])["lengths"]["max"] - 450
    (row,) = table(varprep.truncate(pair, max_length=width, output=folder / "pair", workers=1)).to_pylist()
    text = tokenizer.decode(row["prompt_ids"] + row["chosen_ids"])
    expected, kept = prompt_for(source, template, "talk", prompt, text, False)
    assert text.startswith(expected.rstrip()) and "AA8x" in text
    assert kept[:2] == [0, 1] and kept[2] > 2 and kept[2:] == list(range(kept[2], len(prompt)))
    return True


@pytest.mark.parametrize("name", [name for name in SOURCES if not name.endswith("_training")])
def test_each_answer_is_trained_once_after_the_prompt_of_the_shortened_chat(name, tmp_path):
    source = SOURCES[name]
    template, tokenizer = load(TAG.sub(r"\1with\2", source)), tokenizer_for(source)
    checked = [check_windows(source, template, tokenizer, chat, tmp_path) for chat in CHATS]
    checked.append(check_pair(source, template, tokenizer, tmp_path))
    # A template that can't write a system prompt, tools or reasoning refuses those chats.
    assert all(checked) or name not in ("qwen3", "gptoss", "glm5", "gemma4_v10")


MOVING = (
    "<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "{% if m == messages | selectattr('role', 'eq', 'user') | list | last %}"
    "[TOOLS]{{ tools | tojson }}[/TOOLS]{% endif %}"
    "[INST]{{ m.content }}[/INST]{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]"
    "{% else %}{{ m.content }}{% for c in m.tool_calls %}[CALL]{{ c.function | tojson }}{% endfor %}</s>{% endif %}"
    "{% endfor %}"
)
"""As in Mistral's older templates, the tools stand before the user's last message."""


def test_a_window_keeps_the_turn_in_which_the_template_has_the_tools(tmp_path, monkeypatch):
    monkeypatch.setitem(CHATS, "tools", [*exchanges(range(3)), user("UU4x"), *steps(range(5, 17)), answer("AA4x")])
    assert check_windows(MOVING, load(MOVING), tokenizer_for(MOVING), "tools", tmp_path)
