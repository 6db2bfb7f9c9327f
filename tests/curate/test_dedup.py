import itertools
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import varprep
from tests.samples import TEMPLATE, WORDS, table, texts
from varprep.curate import exact, example_text
from varprep.curate.near import _keep_firsts
from varprep.curate.whole_examples import CopyPairs


def chat(question, answer, system=None):
    turns = [("system", system), ("user", question), ("assistant", answer)]
    return {"messages": [{"role": role, "content": content} for role, content in turns if content]}


def as_texts(documents):
    return [{"text": " ".join(words)} for words in documents]


def similarity(one, other):
    first, second = ({tuple(words[i : i + 5]) for i in range(len(words) - 4)} for words in (one, other))
    return len(first & second) / len(first | second)


def edited(words, count, rng):
    places = rng.sample(range(len(words)), count)
    return [rng.choice(WORDS) if place in places else word for place, word in enumerate(words)]


@pytest.mark.parametrize("collide", [False, True])
def test_the_first_of_equal_examples_stays_whatever_their_hashes(tokenized, curated, monkeypatch, collide):
    if collide:
        monkeypatch.setattr(exact, "content_hashes", lambda examples, _: (examples.lengths % 2).astype(np.uint64))
    rng = random.Random(0)
    records = rng.choices(texts(25, most=3), k=100)
    written = [record["text"] for record in records]
    result = curated(varprep.dedup, tokenized(records))
    assert result.lines == [line for line, text in enumerate(written, 1) if written.index(text) == line - 1]
    assert {e["line"]: e["matched"]["line"] for e in result.rejects} == {
        line: written.index(text) + 1 for line, text in enumerate(written, 1) if line not in result.lines
    }


def test_the_same_ids_with_another_mask_or_verdict_are_no_copy(tokenized, curated):
    masks = [[-100, 7, -100, 9], [-100, -100, 8, 9], [-100, -100, 8, 9], [-100, 7, -100, 9]]
    labelled = tokenized([{"input_ids": [6, 7, 8, 9], "labels": labels} for labels in masks])
    assert curated(varprep.dedup, labelled).lines == [1, 2]
    judged = tokenized([{"prompt": "w1", "completion": " w2", "label": label} for label in (True, False, True)])
    assert curated(varprep.dedup, judged).lines == [1, 2]
    splits = [("w1", " w2 w3"), ("w1 w2", " w3"), ("w1", " w2 w3")]
    assert curated(
        varprep.dedup, tokenized([{"prompt": p, "completion": c, "label": True} for p, c in splits])
    ).lines == [1, 2]


def test_train_loses_what_validation_holds(tokenized, curated, caplog):
    records = texts(30, most=60)
    examples = tokenized(records, validation=[records[4], records[9], records[4]])
    assert "`varprep dedup` removes them" in caplog.text
    assert varprep.verify(varprep.pack(examples, seq_len=16))["in_both_splits"] == 3
    result = curated(varprep.dedup, examples)
    assert varprep.verify(result.path)["in_both_splits"] == 0
    assert result.validation == [1, 2] and set(range(1, 31)) - set(result.lines) == {5, 10}
    assert result.dropped == {"in validation": 2}


def test_examples_that_a_cut_made_equal_are_copies_and_split_ones_go_whole(tokenized, curated):
    start = " ".join(WORDS[:20])
    examples = tokenized([{"text": f"{start} {end}"} for end in ("w1", "w2", "w1")])
    assert curated(varprep.dedup, varprep.truncate(examples, max_length=10)).lines == [1]
    divided = varprep.truncate(examples, max_length=10, overflow="split")
    assert curated(varprep.dedup, divided).lines == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("near", [None, 0.8])
def test_a_blends_own_repeats_stay(tokenized, curated, near):
    rng = random.Random(0)
    one, other = rng.choices(WORDS, k=200), rng.choices(WORDS, k=200)
    small = tokenized(as_texts([one, other, one, edited(other, 1, rng)]))
    blend = varprep.mix([small], weights=[1], tokens=202 * 4 * 3)
    kept = Counter(curated(varprep.dedup, blend, near=near).lines)
    assert list(kept.values()) == ([6, 6] if near else [4, 4, 4]) and len(kept.keys() & {1, 3}) == 1


def test_by_prompt_keeps_one_answer_to_each(tokenized, curated):
    records = [chat("w1 w2", "w3"), chat("w1", "w2 w3"), chat("w1 w2", "w4 w5"), chat("w1 w2", "w3", system="w9")]
    result = curated(varprep.dedup, tokenized(records), by="prompt")
    assert (result.lines, result.dropped) == ([1, 2, 4], {"same prompt": 1})
    pairs = [{"prompt": prompt, "chosen": f" w{n}", "rejected": " w9"} for n, prompt in enumerate(["w1", "w2", "w1"])]
    assert curated(varprep.dedup, tokenized(pairs), by="prompt").lines == [1, 2]
    with pytest.raises(varprep.UsageError, match="plain text"):
        varprep.dedup(tokenized(texts(3)), by="prompt")


def test_near_copies_agree_with_brute_force(tokenized, curated):
    rng, documents = random.Random(0), []
    for family in range(120):
        words = rng.choices(WORDS, k=rng.randint(100, 300))
        documents += [(family, edited(words, count, rng)) for count in (0, *rng.choices([1, 1, 2, 4, 8, 20], k=3))]
    rng.shuffle(documents)
    result = curated(varprep.dedup, tokenized(as_texts(words for _, words in documents)), near=0.8)
    close = [
        {a, b}
        for (a, (family, one)), (b, (kin, other)) in itertools.combinations(enumerate(documents, 1), 2)
        if family == kin and similarity(one, other) > 0.9
    ]
    assert len(close) > 100 and sum(pair <= set(result.lines) for pair in close) <= 0.01 * len(close)
    for entry in result.rejects:
        measured = similarity(documents[entry["line"] - 1][1], documents[entry["matched"]["line"] - 1][1])
        assert measured >= 0.8 and entry["matched"]["similarity"] == pytest.approx(measured, abs=0.001)
        assert entry["matched"]["line"] < entry["line"]
        assert entry["matched"]["line"] in result.lines or entry["reason"] == "duplicate"


def test_a_chain_of_small_changes_keeps_a_copy_near_each_link(tokenized, curated):
    stream = random.Random(0).choices(WORDS, k=1000)
    windows = [stream[start : start + 200] for start in range(0, 800, 8)]
    kept = [windows[line - 1] for line in curated(varprep.dedup, tokenized(as_texts(windows)), near=0.8).lines]
    assert all(max(similarity(window, other) for other in kept) >= 0.8 for window in windows)
    assert all(similarity(one, other) < 0.9 for one, other in itertools.pairwise(kept))


@pytest.mark.parametrize("copies", [25, 200])
def test_many_copies_of_one_prompt_become_one(tokenized, curated, caplog, copies):
    caplog.set_level("INFO")
    rng = random.Random(0)
    words = rng.choices(WORDS, k=200)
    records = [chat(" ".join([*words[:90], f"w{n}", *words[90:]]), "w1") for n in range(copies)]
    records += [chat(" ".join(rng.choices(WORDS, k=9)), "w1") for _ in range(300)]
    assert curated(varprep.dedup, tokenized(records), near=0.8).lines == [1, *range(copies + 1, copies + 301)]
    assert f"the most near copies, {copies - 1}, were of" in caplog.text


WITH_TOOLS = "{% for t in tools or [] %}<system> {{ t.function.name }} {{ t.function.description }} {% endfor %}"
MOVES_SYSTEM = (
    "<s>{% set own = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% for m in messages if m.role != 'system' %}<{{ m.role }}> "
    "{% if loop.first and m.role == 'user' %}{{ own }} {% endif %}"
    "{{ m.content }} </s>{% endfor %}{% if add_generation_prompt %}<assistant> {% endif %}"
)


@pytest.mark.parametrize("form", ["system", "moved", "tools", "format", "format in a chat", "prompt", "text", "ids"])
def test_a_system_prompt_tools_or_a_format_make_no_examples_alike(tokenized, curated, tmp_path, form):
    """Each is shared by only two examples, so its frequency tells nothing."""
    rng = random.Random(0)

    def phrase(length):
        return " ".join(rng.choices(WORDS, k=length))

    shared, question = [phrase(400) for _ in range(10)], phrase(120)
    parts = [(phrase(12), phrase(3), shared[number // 2]) for number in range(20)]
    parts += [(f"{question} w{number}", question[:50], shared[1 if form == "prompt" else number]) for number in (1, 2)]
    records, options = [chat(*part) for part in parts], {}
    if form in ("moved", "tools"):
        options["chat_template"] = tmp_path / "template.jinja"
        options["chat_template"].write_text(MOVES_SYSTEM if form == "moved" else WITH_TOOLS + TEMPLATE)
    if form == "tools":
        records = [chat(q, a) | {"tools": [{"name": "w7", "description": text}]} for q, a, text in parts]
    if form.startswith("format"):
        records = [{"q": q, "a": a} for q, a, _ in parts]
        options = {"prompt_format": f"{shared[0]} {{q}} w9 ", "completion_column": "a", "as_chat": "chat" in form}
    if form == "text":
        records = [{"text": f"<system> {text} </s> <user> {q} </s> <assistant> {a}"} for q, a, text in parts]
    if form == "ids":
        records = table(tokenized(records).save(tmp_path / "ids").path).select(["input_ids", "labels"]).to_pylist()
    result = curated(varprep.dedup, tokenized(records, **options), near=0.8, by="prompt" if form == "prompt" else None)
    assert result.lines == list(range(1, 22))


RUBRIC = " ".join(random.Random(1).choices(WORDS, k=400))
SOLVED = [*chat(RUBRIC, "w1 w2")["messages"][:1], {"role": "assistant", "content": RUBRIC}]
AROUND_ONE_TEXT = {
    "system prompts": lambda own: chat("w1 w2 w3 w4 w5 w6", "w7", system=own),
    "system prompts and a rubric": lambda own: chat(RUBRIC, "w7", system=own),
    "solved turns": lambda own: {"messages": SOLVED + chat(own, "w7")["messages"]},
    "inputs": lambda own: chat(f"{RUBRIC} {own}", "w7"),
    "inputs and a stock reply": lambda own: chat(f"{RUBRIC} {own}", RUBRIC[:90]),
    "answers": lambda own: chat(RUBRIC, own),
    "rejected answers": lambda own: {"prompt": "w1", "chosen": f" {RUBRIC}", "rejected": f" {own}"},
    "chosen answers": lambda own: {"prompt": "w1", "chosen": f" {own}", "rejected": f" {RUBRIC}"},
}


@pytest.mark.parametrize("form", AROUND_ONE_TEXT)
def test_one_long_text_makes_no_copies_of_examples_that_differ_in_their(tokenized, curated, form):
    own = [" ".join(WORDS[start : start + 7]) for start in range(0, 70, 7)]
    records = [AROUND_ONE_TEXT[form](text) for text in [*own, f"{own[0]} w299"]]
    assert curated(varprep.dedup, tokenized(records), near=0.8).lines == list(range(1, 11))


def test_another_label_verdict_or_order_of_a_pair_makes_no_near_copy(tokenized, curated):
    labelled = [chat(RUBRIC, label) for label in ("w1", "w2")]
    judged = [{"prompt": RUBRIC, "completion": " w2", "label": label} for label in (True, False)]
    answers = f" {RUBRIC[:900]} w1", f" {RUBRIC[900:]}"
    swapped = [{"prompt": "w1", "chosen": one, "rejected": other} for one, other in (answers, answers[::-1])]
    for records in labelled, judged, swapped:
        assert curated(varprep.dedup, tokenized(records), near=0.8).lines == [1, 2]


def test_a_long_answer_makes_a_copy_whatever_the_system_prompt_and_a_prompt_needs_its_own(tokenized, curated):
    examples = tokenized([chat("w1 w2 w3", RUBRIC, system=" ".join(WORDS[start : start + 50])) for start in (0, 50)])
    assert curated(varprep.dedup, examples, near=0.8).lines == [1]
    assert curated(varprep.dedup, examples, near=0.8, by="prompt").lines == [1, 2]


def test_a_task_that_stands_in_the_system_prompt_counts(tokenized, curated):
    tasks = [" ".join(WORDS[start : start + 90]) for start in (0, 100, 1)]
    turns = [{"role": "user", "content": ""}, {"role": "assistant", "content": "w1"}]
    records = [{"messages": [{"role": "system", "content": task}, *turns]} for task in tasks]
    assert curated(varprep.dedup, tokenized(records), near=0.8).lines == [1, 2]


def test_symbols_count_and_punctuation_does_not(tokenized, curated, gpt2):
    unlike = [
        f"Simplify {sum} for real numbers." for sum in ("a + b", "a - b", "a * b", "a / b", "(a + b) * c", "a + b * c")
    ]
    unlike += [
        "x = 3",
        "x = -3",
        "x == 3",
        "x != 3",
        "1.5",
        "15",
        "return total * size",
        "return total - size",
        "i++",
        "i",
        *("if (!ready) stop", "if (ready) stop", "value = *head", "value = head", "f'(x)", "f(x)", "x²", "x2"),
        *("$5", "€5", "I am 😀", "I am 😡"),
    ]
    same = ["Simplify a+b, for *real* numbers!", "SIMPLIFY a \N{MINUS SIGN} b (for real numbers)", "x=-3."]
    examples = tokenized([{"text": text} for text in unlike + same], tokenizer=gpt2)
    assert curated(varprep.dedup, examples, near=1).lines == list(range(1, len(unlike) + 1))


def test_the_answers_of_one_chat_are_no_near_copies_of_each_other(tokenized, curated):
    rng = random.Random(0)
    turns = [
        chat(" ".join(rng.choices(WORDS, k=300)), "w1")["messages"] + chat("w2", "w3")["messages"] for _ in range(9)
    ]
    examples = tokenized([{"messages": messages} for messages in turns], train_on="each")
    assert curated(varprep.dedup, examples, near=0.8).rejects == []


def test_near_copies_are_judged_by_words_in_any_script(tokenized, curated, gpt2):
    rng = random.Random(0)
    chinese = "".join(chr(rng.randrange(0x4E00, 0x6000)) for _ in range(200))
    english = "It's a well-known fact that the quick brown fox jumps over the lazy dog."
    written = [chinese, english, f"{chinese[:99]}，的{chinese[100:]}", english.upper().replace(" ", "\n "), "?", "!"]
    examples = tokenized([{"text": text} for text in written], tokenizer=gpt2)
    assert curated(varprep.dedup, examples, near=0.8).lines == [1, 2, 5, 6]


@settings(max_examples=200)
@given(st.sets(st.tuples(st.integers(0, 11), st.integers(0, 11)).filter(lambda pair: pair[0] > pair[1]), min_size=1))
def test_an_example_goes_exactly_if_it_is_like_an_earlier_one_that_stays(similar):
    kept = []
    for example in range(12):
        kept += [example] * all((example, other) not in similar for other in kept)
    dropped = _keep_firsts(CopyPairs(*np.array(sorted(similar)).T, np.ones(len(similar))), 12)
    assert sorted([*dropped.later, *kept]) == list(range(12))
    assert all(pair in similar and pair[1] in kept for pair in zip(dropped.later, dropped.earlier, strict=True))


def test_a_long_example_that_is_read_in_parts_gives_the_same_result(tokenized, curated, monkeypatch):
    rng = random.Random(0)
    long = rng.choices(WORDS, k=3000)
    documents = [WORDS[:9], long, WORDS[5:30], edited(long, 20, rng), long[:1500], WORDS[5:31], edited(long, 300, rng)]
    examples = tokenized(as_texts(documents))
    whole = curated(varprep.dedup, examples, near=0.8)
    monkeypatch.setattr(example_text, "_LONG_TOKENS", 200)
    monkeypatch.setattr(example_text, "_OVERLAP", 20)
    assert whole.lines == [1, 2, 3, 5, 7] and curated(varprep.dedup, examples, near=0.8).rejects == whole.rejects
