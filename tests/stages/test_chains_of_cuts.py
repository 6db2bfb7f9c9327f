"""After any chain of cuts, an example is what the last cut makes of the shortened example.

The oracle cuts Python lists by the rules of docs/guides/lengths.md, and remembers nothing from one cut to the next.
"""

import collections

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import varprep
from tests.samples import BOS, EOS, IGNORE, provenance, table, tiny_tokenizer, write_jsonl

ROLES = {"user": 4, "assistant": 5}
Token = collections.namedtuple("Token", "id trained answers_begun ends_turn")

RULES = ["truncate", "truncate-prompt", "truncate-left", "turns"]
exchange = st.tuples(st.integers(1, 7), st.integers(1, 7), st.sampled_from([1, 1, 1, 0]))
chats = st.lists(st.lists(exchange, min_size=1, max_size=4), min_size=3, max_size=8)


def cuts(rules):
    """Two to four cuts, each with whether its output is saved, from the widest to the narrowest."""
    cut = st.tuples(st.integers(6, 45), st.sampled_from(rules), st.booleans())
    return st.lists(cut, min_size=2, max_size=4).map(lambda chain: sorted(chain, reverse=True))


def chat_and_tokens(exchanges, train_all):
    messages, tokens, begun = [], [Token(BOS, train_all, 0, False)], 0
    for number, (asked, answered, weight) in enumerate(exchanges):
        weight = weight or int(not any(each[2] for each in exchanges))
        for role, count in (("user", asked), ("assistant", answered)):
            words, is_answer = range(len(tokens), len(tokens) + count), role == "assistant"
            messages.append({"role": role, "content": " ".join(f"w{word}" for word in words)})
            tokens.append(Token(ROLES[role], train_all, begun, False))
            begun += is_answer and weight
            trained = bool(weight) if is_answer else train_all
            tokens += [Token(word + 6, trained, begun, False) for word in words]
            tokens.append(Token(EOS, trained, begun, is_answer))
        messages[2 * number + 1]["weight"] = weight
    return {"messages": messages}, tokens


def prompt_of(chat):
    begun = [token.answers_begun for token in chat]
    return begun.index(begun[-1]) if begun[-1] else len(chat)


def cut_chat(chat, width, rule):
    if len(chat) <= width:
        return chat
    if rule == "turns":
        chat = chat[:width]
        while chat and not chat[-1].ends_turn:
            chat = chat[:-1]
    while len(chat) > width and (
        rule == "truncate-left" or (rule == "truncate-prompt" and prompt_of(chat) > width // 2)
    ):
        chat = [chat[0], *chat[2:]]
    return chat[:width] if any(token.trained for token in chat[1:width]) else []


def run_chain(dataset, chain, last, folder):
    for number, (width, rule, saved) in enumerate(chain[:-1]):
        dataset = varprep.truncate(
            dataset, max_length=width, overflow=rule, output=folder / f"{number}" if saved else None
        )
    width, rule, _ = chain[-1]
    size = {"max_length" if last == "truncate" else "seq_len": width}
    return getattr(varprep, last)(dataset, overflow=rule, output=folder / "out", **size)


def stored_pieces(folder):
    """The ids and the labels but for the first of each piece, by its line in the input."""
    rows, used, found = table(folder).to_pylist(), collections.Counter(), {}
    for piece in provenance(folder).to_pylist():
        row, start = rows[piece["row"]], used[piece["row"]]
        used[piece["row"]] = stop = start + piece["length"]
        found[piece["line"]] = row["input_ids"][start:stop], row["labels"][start + 1 : stop], piece["prompt"]
    return found


def expected_pieces(examples, chain):
    for width, rule, _ in chain:
        examples = [cut_chat(chat, width, rule) for chat in examples]
    return {
        line: ([token.id for token in chat], [t.id if t.trained else IGNORE for t in chat[1:]], prompt_of(chat))
        for line, chat in enumerate(examples, 1)
        if chat
    }


@pytest.mark.parametrize("train_on", ["assistant", "all"])
@settings(max_examples=40)
@given(chats=chats, chain=cuts(RULES), last=st.sampled_from(["truncate", "pad", "pack"]))
def test_a_chat_is_what_the_last_cut_makes_of_the_shortened_chat(tmp_path_factory, train_on, chats, chain, last):
    folder = tmp_path_factory.mktemp("chain")
    records, examples = zip(*(chat_and_tokens(chat, train_on == "all") for chat in [*chats, [(1, 1, 1)]]), strict=True)
    chain = [(width + 1, *rest) for width, *rest in chain]  # the last chat always fits, so none leaves nothing
    dataset = varprep.tokenize(write_jsonl(folder / "in.jsonl", records), tokenizer=tiny_tokenizer(), train_on=train_on)
    out = run_chain(dataset, chain, last, folder)
    assert stored_pieces(out) == expected_pieces(examples, chain)
    assert varprep.verify(out)["ok"]


def test_a_chain_through_pipes_keeps_the_question_of_the_answer_that_remains(shell, tmp_path):
    record, tokens = chat_and_tokens([(7, 7, 1), (3, 3, 1)], False)
    write_jsonl(tmp_path / "in.jsonl", [record])
    shell(
        f"varprep tokenize in.jsonl --tokenizer {tiny_tokenizer()} | varprep truncate --max-length 26 --overflow turns"
        " | varprep pad --seq-len 10 --overflow truncate-prompt -o out"
    )
    assert table(tmp_path / "out")["input_ids"].to_pylist() == [[BOS, 12, 13, EOS, 5, 16, 17, 18, 19, 20]]
    chain = [(26, "turns", False), (10, "truncate-prompt", False)]
    assert stored_pieces(tmp_path / "out") == expected_pieces([tokens], chain)


def cut_pair(prompt, sides, width, rule):
    least = {"truncate": len(prompt), "truncate-prompt": width // 2, "truncate-left": 2}[rule]
    while len(prompt) > least and len(prompt) + max(map(len, sides)) > width:
        prompt = [prompt[0], *prompt[2:]]
    return prompt, [side[: max(width - len(prompt), 0)] for side in sides]


@settings(max_examples=30)
@given(sizes=st.lists(st.tuples(*[st.integers(1, 30)] * 3), min_size=3, max_size=8), chain=cuts(RULES[:3]))
def test_a_pair_is_what_the_last_cut_makes_of_the_shortened_pair(tmp_path_factory, sizes, chain):
    folder, records, expected = tmp_path_factory.mktemp("chain"), [], []
    for counts in [*sizes, (1, 1, 1)]:
        words = [range(100 * part, 100 * part + count) for part, count in enumerate(counts)]
        texts = ("".join(f" w{word}" for word in part) for part in words)
        records.append(dict(zip(["prompt", "chosen", "rejected"], texts, strict=True)))
        prompt, sides = [BOS, *(w + 6 for w in words[0])], [[*(w + 6 for w in part), EOS] for part in words[1:]]
        for width, rule, _ in chain:
            prompt, sides = cut_pair(prompt, sides, width, rule)
        if all(sides):
            expected.append({"prompt_ids": prompt, "chosen_ids": sides[0], "rejected_ids": sides[1]})
    dataset = varprep.tokenize(write_jsonl(folder / "in.jsonl", records), tokenizer=tiny_tokenizer())
    assert table(run_chain(dataset, chain, "truncate", folder)).select(list(expected[0])).to_pylist() == expected


@pytest.mark.parametrize(("text", "width", "lost"), [("w0 w1", 2, 0), ("w0", 2, 1), ("w0 w1", 3, 0)])
def test_split_loses_nothing_or_warns(tmp_path, caplog, text, width, lost):
    examples = varprep.tokenize(write_jsonl(tmp_path / "in.jsonl", [{"text": text}]), tokenizer=tiny_tokenizer())
    rows = varprep.pad(examples, seq_len=width, output=tmp_path / "out")
    assert sum(provenance(rows)["length"].to_pylist()) == len(text.split()) + 2 - lost
    assert ("loses a token" in caplog.text) == bool(lost)
