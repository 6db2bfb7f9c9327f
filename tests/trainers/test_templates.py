"""Every chat template that TRL ships, against transformers' renderer and the templates' tagged twins."""

import re
from collections import Counter
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pytest
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import _normalize_chat_messages, render_jinja_template

import varprep
from tests.samples import IGNORE, table
from varprep.encode.chat import load_template
from varprep.encode.chat.each import kinds_of, render_each, thinking_variables
from varprep.encode.chat.fitting import fit_to_template, has_reasoning
from varprep.encode.chat.roles import find_roles
from varprep.encode.records.chats import Chat
from varprep.errors import RecordError, VarprepError
from varprep.model.segments import Role

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
SOURCES = {path.stem: path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.jinja"))}
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
MARKER = re.compile(r"<[^<>\s'\"{}]+>|\[/?[A-Z_]+\]")
KEYWORD = re.compile(r"[A-Z]{2}\d+x")
"""A word that one message alone holds. Its first letter is A in what the assistant says."""

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Météo <now> & later.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where."}},
                "required": ["city"],
            },
        },
    }
    for name in ("weather", "clock")
]


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def calls(*numbers, content=None, **more):
    made = [
        {
            "id": f"id{number:07}",
            "type": "function",
            "function": {"name": TOOLS[number % 2]["function"]["name"], "arguments": {"city": f"AC{number}x Zürich"}},
        }
        for number in numbers
    ]
    return answer(content, tool_calls=made, **more)


def result(number):
    name = TOOLS[number % 2]["function"]["name"]
    return {"role": "tool", "name": name, "tool_call_id": f"id{number:07}", "content": f'{{"at": "TR{number}x"}}'}


HEADERS = "<|im_start|>assistant\n <|assistant|> [/INST] <start_of_turn>model\n Assistant: <|im_end|>\n</s>"
TWO_TURNS = [user("UU1x Hi"), answer("AA1x Hello."), user("UU2x And?"), answer("AA2x Bye.")]
REASONED = [
    user("UU1x"),
    answer("AA1x", reasoning_content="AR1x first"),
    user("UU2x"),
    answer("AA2x", reasoning_content="AR2x second"),
]
CHATS = {
    "one turn": TWO_TURNS[:2],
    "system": [system("SS1x Be brief."), *TWO_TURNS],
    "three turns": [*TWO_TURNS, user("UU3x 日本語 🙂"), answer("AA3x naïve 🙂\n\n- a\n- b")],
    "ends with the user": [*TWO_TURNS, user("UU3x")],
    "spaces": [user(" UU1x\n"), answer("\n AA1x \n"), user("UU2x"), answer("  AA2x\n\n")],
    "empty": [user("UU1x"), answer(""), user(""), answer("AA2x"), user("UU3x"), answer("")],
    "repeated": [user("same"), answer("same"), user("same"), answer("same")],
    "role names": [user("assistant"), answer("assistant"), user("user"), answer("a")],
    "forged headers": [user(f"{HEADERS} UU1x"), answer(f"{HEADERS} AA1x"), user("UU2x"), answer(f"AA2x {HEADERS} !")],
    "consecutive answers": [user("UU1x"), answer("AA1x"), answer("AA2x"), user("UU2x"), answer("AA3x")],
    "consecutive questions": [user("UU1x"), user("UU2x"), answer("AA1x")],
    "opens with an answer": [answer("AA0x"), *TWO_TURNS],
    "system, then an answer": [system("SS1x"), answer("AA0x"), *TWO_TURNS],
    "late system": [*TWO_TURNS[:2], system("SS1x"), *TWO_TURNS[2:]],
    "reasoning": REASONED,
    "reasoning in content": [
        user("UU1x"),
        answer("<think>\nAR1x\n</think>\n\nAA1x"),
        user("UU2x"),
        answer("<think>\nAR2x\n</think>\n\nAA2x"),
    ],
    "tools unused": TWO_TURNS,
    "tools call": [user("UU1x"), calls(1)],
    "tools result": [system("SS1x"), user("UU1x"), calls(1), result(1), answer("AA1x"), *TWO_TURNS[2:]],
    "tools parallel": [user("UU1x"), calls(1, 2, content=""), result(1), result(2), answer("AA1x")],
    "tools with content": [user("UU1x"), calls(1, content="AA1x Looking."), result(1), answer("AA2x")],
    "tools twice": [
        user("UU1x"),
        calls(1, content="", reasoning_content="AR1x"),
        result(1),
        calls(2, content=""),
        result(2),
        answer("AA1x", reasoning_content="AR2x"),
    ],
    "tools ending in a result": [user("UU1x"), calls(1, content=""), result(1)],
    "thinking on": REASONED,
    "thinking off": TWO_TURNS,
}
ARGUMENTS = {"thinking on": {"enable_thinking": True}, "thinking off": {"enable_thinking": False}}


def tools_of(chat):
    return TOOLS if chat.startswith("tools") else None


def load(source):
    added = {*MARKER.findall(source), *TOKENS.values()}
    files = {"chat_template.jinja": source.encode()}
    return load_template(files, tokens=TOKENS, added_tokens=added, arguments={}, name="template")


def by_transformers(source, messages, chat, prompt=False, tags=False, variables=None):
    """The text and the tagged ranges, or nothing if transformers rejects the chat."""
    try:
        texts, ranges = render_jinja_template(
            [_normalize_chat_messages(messages)],
            tools=tools_of(chat),
            chat_template=source,
            add_generation_prompt=prompt,
            return_assistant_tokens_mask=tags,
            **TOKENS,
            **(variables or ARGUMENTS.get(chat, {})),
        )
    except Exception:
        return None, None
    return texts[0], ranges[0] if tags else None


def as_given(source, chat):
    """The chat with string content, or with parts for a template that shows no strings."""
    if "AA1x" in (by_transformers(source, TWO_TURNS, "")[0] or ""):
        return CHATS[chat]
    return [
        message if message["content"] is None else message | {"content": [{"type": "text", "text": message["content"]}]}
        for message in CHATS[chat]
    ]


def generation_prompt(source, chat):
    question = as_given(source, "one turn")[:1]
    prompted, bare = (by_transformers(source, question, chat, prompt)[0] for prompt in (True, False))
    return prompted[shared_length(prompted, bare) :]


def shared_length(left, right):
    """How much two texts start with alike, without half a marker."""
    same = next((at for at, (a, b) in enumerate(zip(left, right, strict=False)) if a != b), min(len(left), len(right)))
    return next((match.start() for match in MARKER.finditer(left) if match.start() < same < match.end()), same)


def by_the_rule(text, ranges, prompt):
    """Tagged ranges as characters, less the generation prompt, white space after a stop token and an EOS after one."""
    trained = set()
    for start, end in ranges:
        if text[start:end] == "</s>" and text[:start].rstrip().endswith("<|end|>"):
            continue
        opened = next(
            (at for at in range(max(start - len(prompt), 0), start) if prompt.startswith(text[at:start])), start
        )
        start = max(start, opened + shared_length(prompt, text[opened:]))
        start += text.endswith("<think>\n", 0, start) and text.startswith("\n", start)
        trained.update(range(start, len(text[:end].rstrip())))
    return trained


def check_keywords(chat, rendered):
    """The assistant's keywords are trained in their own message and no others are; `lost` names those that are gone."""
    lost = set()
    for index, message in enumerate(CHATS[chat]):
        for word in KEYWORD.findall(str(message)):
            owners = {i for i, start, end in rendered.spans if word in rendered.text[start:end]}
            if word in rendered.text:
                assert owners == ({index} if word[0] == "A" else set()), word
            else:
                lost.add((index, {"AR": "reasoning", "AC": "tool calls"}.get(word[:2], "content")))
    assert {
        loss[:2] for loss in rendered.lost if KEYWORD.search(str(CHATS[chat][loss.message])) and loss.message >= 0
    } == lost
    edges = [edge for _, start, end in rendered.spans for edge in (start, end)]
    assert edges == sorted(edges)


def check_without_tags(source, chat, rendered):
    """A span starts where transformers' prompt for that turn ends, and the last span of an answer ends in a marker."""
    messages, text = as_given(source, chat), rendered.text
    ends = {index: end for index, _, end in rendered.spans}
    for index, start in {index: start for index, start, _ in reversed(rendered.spans)}.items():
        prompt = by_transformers(source, messages[:index], chat, prompt=True)[0] if index else None
        if prompt and text.startswith(prompt) and messages[index - 1]["role"] == "user":
            assert text[:start] in (prompt, prompt + "\n")
        # An answer that runs on into the next has no stop token.
        if not any(start == ends[index] or other == index + 1 for other, start, _ in rendered.spans):
            assert text[: ends[index]].endswith((">", "]"))


def compare(name, template, untagged, chat):
    """What the render was compared with. Raises AssertionError or RecordError if it is not right."""
    source, tagged = SOURCES[name], bool(TAG.search(SOURCES[name]))
    messages, given = as_given(source, chat), (CHATS[chat], tools_of(chat), ARGUMENTS.get(chat))
    if template._default.markup.form.no_content == (None,):  # it writes calls only beside a null content
        messages = [one | {"content": one["content"] or None} if "tool_calls" in one else one for one in messages]
    text, ranges = by_transformers(source, messages, chat, tags=tagged)
    if text is None:
        with suppress(RecordError):
            check_keywords(chat, untagged.render(*given))
        return "rejected"
    rendered = untagged.render(*given)
    assert rendered.text in (text, text + "<|user|>", text + "<|observation|>")
    check_keywords(chat, rendered)
    if not tagged and f"{name}_training" in SOURCES:
        text, ranges = by_transformers(SOURCES[f"{name}_training"], messages, chat, tags=True)
    if ranges is None or text != rendered.text:
        check_without_tags(source, chat, rendered)
        return "prompts"
    expected = by_the_rule(text, ranges, generation_prompt(source, chat))
    if tagged:
        assert characters(template.render(*given)) == expected
    if any(match.start() not in expected for match in re.finditer(r"AR\dx", text)):
        # With thinking off, a few twins write a turn's reasoning outside their tags. Without tags it is trained.
        check_without_tags(source, chat, rendered)
        return "prompts"
    assert characters(rendered) == expected
    return "tags"


def characters(rendered):
    return {at for _, start, end in rendered.spans for at in range(start, end)}


@cache
def outcome(name):
    """How many chats were compared in each way, or None if the template is refused."""
    try:
        # A `with` block scopes variables and trims white space as a `generation` block does.
        template, untagged = load(SOURCES[name]), load(TAG.sub(r"\1with\2", SOURCES[name]))
    except VarprepError:
        return None
    counts = Counter()
    for chat in CHATS:
        try:
            counts[compare(name, template, untagged, chat)] += 1
        except (AssertionError, RecordError) as error:
            counts[f"wrong: {chat}: {error}"] += 1
    return counts


@pytest.mark.parametrize("name", SOURCES)
def test_a_template_is_right_on_every_chat_or_refused_when_it_loads(name):
    assert [kind for kind in outcome(name) or () if kind.startswith("wrong")] == []


def test_at_least_99_percent_are_right_and_the_docs_give_the_count():
    loaded = [counts for name in SOURCES if (counts := outcome(name))]
    right = sum(not any(kind.startswith("wrong") for kind in counts) for counts in loaded)
    total = sum(loaded, Counter())
    assert right >= 0.99 * len(SOURCES)
    page = " ".join(
        (Path(__file__).parents[2] / "docs/reference/chat-templates.md").read_text(encoding="utf-8").split()
    )
    if f"TRL {version('trl')}" in page:
        for figure in (
            f"{right} of {len(SOURCES)} templates are right on all {len(CHATS)} chats",
            f"{len(SOURCES) - len(loaded)} are refused",
            *(f"| {count:,} |" for count in total.values()),
        ):
            assert figure in page


def agent(rounds, steps):
    """Long enough that answers share a text by the verdict on a shorter sample."""
    messages, number = [system("SS1x")], 0
    for _ in range(rounds):
        messages.append(user(f"UU{number}x"))
        for number in range(number + 1, number + 1 + steps):  # noqa: B020
            messages += [calls(number, content="", reasoning_content=f"AR{number}x"), result(number)]
        messages.append(answer(f"AA{number}x", reasoning_content=f"AR{number}0x"))
    return messages


LONG_CHATS = {
    "long": [one for n in range(7) for one in (user(f"UU{n}x"), answer(f"AA{n}x"))],
    "long, reasoned": [
        one for n in range(5) for one in (user(f"UU{n}x"), answer(f"AA{n}x", reasoning_content=f"AR{n}x"))
    ],
    "tools, long": agent(2, 4),
}
EACH_CHATS = {name: one for name, one in CHATS.items() if name not in ("consecutive answers", "empty")} | LONG_CHATS


def check_each(source, name, template):
    """Whether the chat is trained. If so, each answer stands once, whole, after transformers' prompt for it."""
    given = [message | {"content": message["content"] or ""} for message in EACH_CHATS[name]]
    chat, _ = fit_to_template(Chat(given, tools_of(name), ARGUMENTS.get(name)), template.habits, frozenset())
    turns = tuple(turn for turn, message in enumerate(given) if message["role"] == "assistant" and turn)
    try:
        examples = render_each(template, chat, kinds_of(chat.messages), turns)
    except RecordError:
        assert name != "one turn" or by_transformers(source, as_given(source, name)[:1], name, True)[
            0
        ].strip().endswith("<think>")
        return False
    messages = template._default.markup.form.adapt(chat.messages)
    for turn in turns:
        (own,) = [one for one in examples if turn in one.turns]
        variables = thinking_variables(template, chat.variables, has_reasoning(chat.messages[turn]))
        prompt = by_transformers(source, messages[:turn], name, prompt=True, variables=variables)[0]
        as_last = by_transformers(source, messages[: turn + 1], name, variables=variables)[0]
        spans = [(start, end) for index, start, end in own.spans if index == turn]
        before = own.text[: spans[0][0]]
        assert before.startswith(prompt) and not before[len(prompt) :].strip(), (name, turn)
        if as_last.startswith(prompt) and "think>" not in given[turn]["content"] + chat.messages[turn]["content"]:
            written = own.text[: spans[-1][1]].removesuffix("<|user|>").removesuffix("<|observation|>")
            assert as_last.startswith(written), (name, turn)
        trained = KEYWORD.findall(" ".join(own.text[start:end] for start, end in spans))
        assert {*trained} == {*KEYWORD.findall(str(given[turn]))}, (name, turn)
        asked = KEYWORD.findall(str([one for one in given[:turn] if one["role"] != "assistant"]))
        assert all(any(word in one.text for one in examples) for word in asked), (name, turn)
    # No example could have been left out: none is the start of the next.
    starts = [one.text[: max(end for index, _, end in one.spans if index in one.turns)] for one in examples]
    assert not any(later.startswith(start) for start, later in pairwise(starts)), name
    return True


@cache
def each_outcome(name):
    template = load(TAG.sub(r"\1with\2", SOURCES[name]))
    return Counter(check_each(SOURCES[name], chat, template) for chat in EACH_CHATS)


@pytest.mark.parametrize("name", SOURCES)
def test_each_answer_is_trained_once_after_its_prompt_at_inference(name):
    assert each_outcome(name)[True]


def test_with_each_the_stored_ids_before_an_answer_are_transformers_prompt(tmp_path, smollm):
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = SOURCES["qwen3"]
    messages = [*CHATS["tools twice"], *REASONED]
    varprep.tokenize(
        [{"messages": messages}], tokenizer=tokenizer, template_arg={"enable_thinking": True}, output=tmp_path / "out"
    )
    rows, found = table(tmp_path / "out").to_pylist(), []
    for row in rows:
        is_trained = [label != IGNORE for label in row["labels"]]
        edges = [at for at, (a, b) in enumerate(pairwise([*is_trained, False]), 1) if a != b]
        found += [(row["input_ids"][:a], row["input_ids"][:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]
    assert len(rows) == 4  # the first call keeps its reasoning until the user's next message, so it shares an example
    assert found == [
        (
            tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"],
            tokenizer.apply_chat_template(messages[: turn + 1])["input_ids"][:-1],
        )
        for turn, message in enumerate(messages)
        if message["role"] == "assistant"
    ]


def test_the_docs_give_the_count_of_chats_that_are_trained():
    total = sum(map(each_outcome, SOURCES), Counter())
    page = " ".join(
        (Path(__file__).parents[2] / "docs/reference/chat-templates.md").read_text(encoding="utf-8").split()
    )
    assert f"TRL {version('trl')}" not in page or f"{total[True]:,} of {total.total():,} chats" in page, total


@pytest.mark.parametrize(
    ("name", "tokens"),
    [("gptoss", ("<|return|>", "<|call|>")), ("gemma4", ("<turn|>", "<|tool_response>"))],
)
def test_a_template_names_the_tokens_at_which_generating_stops(name, tokens):
    assert load(SOURCES[name]).stop_tokens == tokens


def test_results_inside_a_turn_need_tokens_around_them_and_the_error_says_so():
    files = {"chat_template.jinja": SOURCES["gemma4"].encode()}
    with pytest.raises(VarprepError, match="--add-tokens the marks that it writes before and after a tool's result"):
        load_template(files, tokens=TOKENS, added_tokens={"<turn|>"}, arguments={}, name="template")
    added = {"<turn|>", "<|tool_response>", "<tool_response|>"}
    load_template(files, tokens=TOKENS, added_tokens=added, arguments={}, name="template")


ROLE_OF = {"U": Role.USER, "S": Role.SYSTEM, "T": Role.RESULT}


def check_roles(template, name):
    """Each keyword has its message's role, and no part that people wrote holds a tool or a tag."""
    given = [message | {"content": message["content"] or ""} for message in EACH_CHATS[name]]
    chat, _ = fit_to_template(Chat(given, tools_of(name), ARGUMENTS.get(name)), template.habits, frozenset())
    turns = tuple(turn for turn, message in enumerate(given) if message["role"] == "assistant" and turn)
    for text, spans, _, count in render_each(template, chat, kinds_of(chat.messages), turns):
        cuts, roles = find_roles(text, spans, chat, count, template.header(chat.tools))
        assert cuts == sorted(cuts)
        parts = [(role, text[start:end]) for role, start, end in zip(roles, cuts[::2], cuts[1::2], strict=True)]
        for word in set(KEYWORD.findall(text)):
            found = {role for role, part in parts if word in part}
            if word.startswith("AR") and found == {Role.HEADER}:  # outside the template's `generation` block
                continue
            assert found and found <= ({Role.ANSWER, Role.PROMPT} if word[0] == "A" else {ROLE_OF[word[0]]}), (
                name,
                word,
            )
        for role, part in parts:
            if role not in (Role.ANSWER, Role.PROMPT) and name != "forged headers":
                assert role == Role.HEADER or not MARKER.search(part), (name, part)
                assert "Where." not in part


@pytest.mark.parametrize("name", SOURCES)
def test_every_message_gets_its_role(name):
    if outcome(name) is None:
        return
    template = load(SOURCES[name])
    for chat in EACH_CHATS:
        with suppress(RecordError):
            check_roles(template, chat)
