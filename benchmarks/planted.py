"""Seeded sets with planted near copies and planted test items, and what a tool's removals score on them.

The truth is worked out here with Python's `re` and sets, and shares no code with varprep or datatrove.
"""

import itertools
import json
import random
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

CLUSTERS = [2] * 100 + [3] * 30 + [10] * 10 + [25, 200, 1000]
EDITS = [0, 0.002, 0.004, 0.006, 0.01, 0.02, 0.04, 0.1, 0.2]
"""The shares of its words that a copy may have changed. One is always."""
TEST_RECORDS = 400

_CHINESE = "\u4e00-\u9fff"
_WORD = re.compile(rf"[{_CHINESE}]|[^\W_{_CHINESE}]+")
_TERM = re.compile(rf"({_WORD.pattern})([\W_]*)")
_OPERATOR = re.compile(r"[-+*/<>=%&|^]")
_FUNCTION = re.compile(r"\n\w[^;{\n]*(?:\n\t[^;{\n]*)*\n\{\n.*?\n\}", re.S)
_SUBJECTS = ["high school general knowledge", "miscellaneous", "elementary school word problems", "plant biology"]
_STUB_OPTIONS = ["None of the above", "All of the above", "Yes", "No", "It depends on the context", "以上都不对"]
_STUBS = ["Question", "A.", "Answer:", "Chapter 1", "问题"]
_INSTRUCTION = "Read the following task with care, think it through step by step, and then give your final answer."


@dataclass(frozen=True)
class Kind:
    items: list[tuple[str, ...]]
    """Each is a document, or a question and its answer."""
    setups: list[dict] | None = None
    """For chats: the system prompts and tools, of which each chat has one."""
    answers_in_calls: bool = False

    def record(self, item, rng):
        if self.setups is None:
            return {"text": item[0]}
        answer = {"role": "assistant", "content": item[1]}
        if self.answers_in_calls and rng.random() < 0.5:
            call = {"name": "write_file", "arguments": json.dumps({"content": item[1]})}
            answer = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
        return {"messages": [{"role": "user", "content": item[0]}, answer], **rng.choice(self.setups)}


class Score(NamedTuple):
    wanted: int
    """The pairs or the test items that are to be found."""
    found: float
    removed: int
    wrong: int
    found_in_small: float = 1
    """Among the pairs in clusters of up to 10, which the pairs of the largest cluster would hide."""


def said_in(record):
    """A record's text, or that of its messages and calls."""
    messages = record.get("messages", [{"content": record.get("text")}])
    calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    return "\n".join(
        [*(one["content"] for one in messages), *(json.loads(one["arguments"])["content"] for one in calls)]
    )


def kinds(data, corpus):
    """`data` is the folder of public datasets. The Chinese is the kernel's translated manual in `corpus`."""

    def records(name):
        text = (data / name).read_text()
        return json.loads(text) if name.endswith(".json") else list(map(json.loads, text.splitlines()))

    prose = [one["text"] for one in records("c4_demo.jsonl")] + (data / "wiki_demo.txt").read_text().splitlines()
    talk = [(f"{one['instruction']}\n{one['input']}".strip(), one["output"]) for one in records("alpaca_en_demo.json")]
    talk += [(one["conversations"][0]["value"], one["chosen"]["value"]) for one in records("dpo_en_demo.json")]
    talk += [(one["messages"][0]["content"], one["messages"][1]["content"]) for one in records("kto_en_demo.json")]
    tools = [tool for one in records("glaive_toolcall_en_demo.json") for tool in json.loads(one["tools"])]
    tools = list({tool["name"]: tool for tool in tools}.values())
    # Four set-ups that many chats share, and forty that few do.
    setups = [{"system": prose[-1 - n % 4][: 3000 + n], "tools": tools[n : n + 12]} for n in range(44)]
    with corpus.open() as file:
        documents = [json.loads(line)["text"] for line in file]
    chinese = [text for text in documents if len(re.findall(f"[{_CHINESE}]", text[:4000])) > 1000]
    functions = (body for text in documents for body in _FUNCTION.findall(text))
    code = [item for item in talk if "```" in item[1]]
    code += [(f"Write {body[: body.index('{')]}", body) for body in itertools.islice(functions, 2500)]
    sums = [(one["question"], one["answer"]) for one in records("gsm8k_train.jsonl")[:3000]]
    found = {
        "prose": Kind(_passages(prose[:-4], 250)),
        "chats with tools": Kind([item for item in talk if "```" not in item[1]], setups[:4] * 10 + setups[4:]),
        "code": Kind([item for item in code if len(item[1]) < 4000], [{"tools": tools[:8]}], answers_in_calls=True),
        "mathematics": Kind(sums, [{}]),
        "Chinese": Kind(_passages(chinese, 300)),
    }
    for kind in found.values():
        kind.items[:] = dict.fromkeys(item for item in kind.items if all(map(_WORD.search, item)))
    return found


def _passages(documents, size):
    """The documents, cut after every `size` words."""
    found = []
    for text in documents:
        cuts = [match.start() for match in _WORD.finditer(text)][::size]
        found += [(text[start:stop],) for start, stop in itertools.pairwise(cuts)]
    return found


def shingles(item):
    """Every five words in a row, in lower case, each with the operators that follow it."""
    terms = [word + "".join(_OPERATOR.findall(gap)) for word, gap in _TERM.findall("\n".join(item).lower())]
    return {hash(tuple(terms[start : start + 5])) for start in range(max(len(terms) - 4, 1))}


def _similarity(one, other):
    shared = len(one & other)
    return shared / (len(one) + len(other) - shared)


def _holders(numbered_sets):
    holders = defaultdict(list)
    for number, own in numbered_sets:
        for shingle in own:
            holders[shingle].append(number)
    return holders


def _shared(own, holders):
    """Each set that has some of these shingles, and how many."""
    return Counter(number for shingle in own for number in holders.get(shingle, ())).items()


def with_copies(kind, seed=0):
    """The items and clusters of copies of them, shuffled: the records, their items and each one's cluster."""
    rng = random.Random(seed)
    vocabulary = [word for item in kind.items[:200] for word in _WORD.findall(item[-1])]
    long_enough = [item for item in kind.items if len(_WORD.findall(" ".join(item))) >= 130]
    listed = [(item, item) for item in kind.items]
    for size, original in zip(CLUSTERS, rng.sample(long_enough, len(CLUSTERS)), strict=True):
        cluster = [original]
        while len(cluster) < size:  # a copy of a copy too, as on the web
            cluster.append(_edited(rng.choice([original, rng.choice(cluster)]), rng.choice(EDITS), vocabulary, rng))
        listed += [(item, original) for item in cluster[1:]]
    rng.shuffle(listed)
    # The copies of an answer are all calls or all text. Each has a system prompt and tools of its own choice, unless
    # the answer is only a label: with another system prompt, that may be another task.
    seeds = [
        original if kind.answers_in_calls or _length(original[-1]) < 8 else place
        for place, (_, original) in enumerate(listed)
    ]
    records = [kind.record(item, random.Random(str(own))) for (item, _), own in zip(listed, seeds, strict=True)]
    return records, *zip(*listed, strict=True)


def _edited(item, share, vocabulary, rng):
    """With some words replaced, or for code and sums also operators."""
    text = "\0".join(item)
    places = list(re.finditer(rf"{_WORD.pattern}|(?<= )[-+*/<>](?= )", text))
    for match in sorted(rng.sample(places, max(1, round(share * len(places)))), key=lambda match: -match.start()):
        new = rng.choice(vocabulary if _WORD.match(match[0]) else "+*/")
        text = text[: match.start()] + new + text[match.end() :]
    return tuple(text.split("\0"))


def score_copies(items, clusters, removed):
    """`removed` has the places of the records that a tool removed.

    A pair above 0.9 is found unless both stay. A removal is wrong if no record that stays is at least 0.5 alike.
    """
    sets, members = list(map(shingles, items)), defaultdict(list)
    for place, cluster in enumerate(clusters):
        members[cluster].append(place)
    pairs = [pair for cluster in members.values() for pair in itertools.combinations(cluster, 2)]
    close = [(a, b) for a, b in pairs if _similarity(sets[a], sets[b]) > 0.9]
    holders = _holders((place, own) for place, own in enumerate(sets) if place not in removed)

    def has_match(place):
        shared = _shared(sets[place], holders)
        return any(count >= 0.5 * (len(sets[place]) + len(sets[other]) - count) for other, count in shared)

    missed = [(a, b) for a, b in close if a not in removed and b not in removed]
    small = {pair for pair in close if len(members[clusters[pair[0]]]) <= 10}
    wrong = sum(not has_match(place) for place in removed)
    return Score(len(close), 1 - len(missed) / len(close), len(removed), wrong, len(small - {*missed}) / len(small))


def with_test_items(kind, seed=0):
    """Training records, test records, and for each training record the test record planted in it, or else None.

    The data has copies of its own. A record that holds a quarter of a test question or answer is left out, so the
    others are clean, though they may share a sentence or some lines of code with one.
    """
    rng, items = random.Random(seed), list(kind.items)
    rng.shuffle(items)
    count = min(TEST_RECORDS, len(items) // 4)
    tests, rest = [_as_test(item, rng) for item in items[:count]], items[count:]
    tests = [test for test in tests if _length(test[0]) >= 5]
    texts = [shingles([text]) for test in tests for text in test]
    holders = _holders(enumerate(texts))
    rest = [item for item in rest if all(4 * n < len(texts[text]) for text, n in _shared(shingles(item), holders))]
    # A third of them share the instruction that the test set puts before some questions.
    listed = [((f"{_INSTRUCTION}\n{item[0]}", *item[1:]) if rng.random() < 0.3 else item, None) for item in rest]
    sizes = itertools.chain(reversed(CLUSTERS[-13:]), itertools.repeat(1))
    for (number, test), size in zip(list(enumerate(tests))[::2], sizes, strict=False):
        listed += [(_planted(test, rng.choice(rest), rng), number) for _ in range(size)]
    rng.shuffle(listed)
    records = [_test_record(number, test, rng) for number, test in enumerate(tests)]
    return (
        [kind.record(item, rng) for item, _ in listed],
        records + [{"text": s} for s in _STUBS],
        [n for _, n in listed],
    )


def _as_test(item, rng):
    """A question and its answer. Those of a document are two stretches of it, the first as short as a question."""
    if len(item) == 2:
        return item
    starts = [match.start() for match in _WORD.finditer(item[0])]
    size = rng.randint(6, 40) * (2 if re.search(f"[{_CHINESE}]", item[0]) else 1)
    return item[0][starts[20] : starts[20 + size]], item[0][starts[120] : starts[160]]


def _test_record(number, test, rng):
    question = f"{_INSTRUCTION}\n{test[0]}" if number % 3 == 0 and _length(test[0]) > 13 else test[0]
    options = rng.sample(_STUB_OPTIONS, 3)
    labels = {"id": f"test-{number}", "subject": rng.choice(_SUBJECTS), "label": rng.choice("ABCD")}
    return {"question": question, "options": options, "explanation": test[1], **labels}


def _planted(test, host, rng):
    """`host` with the test's question in it, or with its answer if that is long, as someone might have retyped it."""
    part = 1 if len(host) == 2 and _length(test[1]) > 20 and rng.random() < 0.3 else 0
    retype = rng.choice([str, str, str.upper, lambda text: " ".join(text.split()), _without_punctuation])
    cut = rng.choice([0, *(match.end() for match in re.finditer(r"\n|\. |。", host[part]))])
    text = f"{host[part][:cut]}\n{retype(test[part])}\n{host[part][cut:]}"
    return (*host[:part], text, *host[part + 1 :])


def _without_punctuation(text):
    return re.sub(r"[,;:?\"'，。：；？“”]|\.(?=\s|$)", "", text)


def _length(text):
    """Its words, of which a Chinese character is half of one."""
    return len(_WORD.findall(text)) - len(re.findall(f"[{_CHINESE}]", text)) / 2


def score_test_items(planted, removed):
    """An item is found if every record that it was planted in went."""
    items = {number for number in planted if number is not None}
    missed = {number for place, number in enumerate(planted) if number is not None and place not in removed}
    clean = {place for place, number in enumerate(planted) if number is None}
    return Score(len(items), 1 - len(missed) / len(items), len(removed), len(clean & removed))
