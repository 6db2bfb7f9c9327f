import json

import pytest

import varprep
from tests.samples import WORDS, ids_of, table, texts, tiny_tokenizer, write_jsonl


def holds(row, ids):
    return any(row[start : start + len(ids)] == ids for start in range(len(row)))


def test_the_steps_are_those_whose_rows_hold_the_text(tokenized, tmp_path):
    records = texts(200, most=30)
    rows = varprep.pack(tokenized(records), seq_len=64)
    run = varprep.repeat_epochs(rows, epochs=2.5, batch_size=2, world_size=2, output=tmp_path / "run")
    stored = table(run.path)["input_ids"].to_pylist()
    for line, record in list(enumerate(records, 1))[:12]:
        if len(words := record["text"].split()) >= 4:
            (match,) = varprep.find(run, "\n ".join(words[:4]).upper(), workers=1)["matches"]
            holding = [row for row, ids in enumerate(stored) if holds(ids, ids_of(" ".join(words[:4]))[1:-1])]
            assert (match["line"], match["rows"], match["trained"]) == (line, holding, True)
            assert match["steps"] == sorted({row // 4 for row in holding}) and " ".join(words[:4]) in match["excerpt"]


def test_a_text_across_two_pieces_is_in_both_rows_and_no_other(tokenized, tmp_path):
    rows = varprep.pack(tokenized([{"text": " ".join(WORDS[:62])}]), seq_len=16, output=tmp_path / "rows")
    stored = table(rows.path)["input_ids"].to_pylist()
    (match,) = varprep.find(rows, "w29 w30 w31 w32")["matches"]
    assert match["rows"] == [row for row, ids in enumerate(stored) if {29 + 6, 32 + 6} & set(ids)]
    assert len(match["rows"]) == 2 and match["steps"] is None


def test_it_finds_any_script_and_says_what_is_masked(tokenized, smollm):
    turns = [("Où est 北京? (a+b)*", "In China."), ("Hello", "北京 is big; the rapid train goes there.")]
    chats = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in turns]
    examples = tokenized(chats, validation=chats[1:], tokenizer=smollm)

    def found(text):
        return [(match["split"], match["line"], match["trained"]) for match in varprep.find(examples, text)["matches"]]

    assert found("北京") == [("train", 1, False), ("train", 2, True), ("validation", 1, True)]
    assert found("OÙ EST") == found("(a+b)*") == [("train", 1, False)]
    assert found("China.<|im_end|>") == [("train", 1, True)]
    assert found("therapid") == found("Chi na") == found("a.b") == []
    with pytest.raises(varprep.UsageError, match="needs a text"):
        found(" ")


def test_the_command_counts_all_and_lists_some(shell, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": f"w7 w8 {word}"} for word in WORDS[:30]])
    varprep.tokenize(tmp_path / "a.jsonl", tokenizer=tiny_tokenizer(), output=tmp_path / "examples")
    lines = shell("varprep find examples 'w7 w8' -n 2").stdout.splitlines()
    assert lines[2].endswith("a.jsonl line 2: train row 1") and lines[4:] == [
        "found in 30 examples; --limit 30 lists all"
    ]
    result = json.loads(shell("varprep sort examples | varprep find - 'w8 w29' --json").stdout)
    assert [match["line"] for match in result["matches"]] == [30]
