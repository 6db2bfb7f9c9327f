import json
import logging
import random
import re

import pytest

import varprep
from tests.samples import WORDS, manifest, provenance, tiny_tokenizer, write_jsonl

QUESTION = "Zoë's well-known café sold 1,200 cakes on Straße 9 in April, and then half as many in May. How many in all?"
CHINESE = "小明有十二个苹果，他给了小红三个，又买了五个，现在他有多少个苹果？"
LINE = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi omicron"


def rejected(result):
    return [entry["line"] for entry in result.rejects]


def test_it_agrees_with_brute_force(tokenized, curated, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    rng = random.Random(0)
    tests = [rng.choices(WORDS, k=rng.randint(3, 40)) for _ in range(150)]
    tests += tests[:5]
    documents = []
    for _ in range(400):
        words, start = rng.choice(tests), rng.choice([0, 0, 1, 5])
        documents.append([*rng.choices(WORDS, k=30), *words[start : start + rng.randint(10, 15)], *WORDS[: start % 5]])
    passages = [{" ".join(t[i : i + 13]) for i in range(max(1, len(t) - 12))} for t in tests]
    holds = [[any(f" {p} " in f" {' '.join(d)} " for p in own) for own in passages] for d in documents]
    files = [
        write_jsonl(tmp_path / name, [{"id": "q1", "text": " ".join(words)} for words in some])
        for name, some in (("one.jsonl", tests[:100]), ("two.jsonl", tests[100:]))
    ]
    result = curated(varprep.decontaminate, tokenized([{"text": " ".join(d)} for d in documents]), against=files)
    assert 100 < len(result.rejects) < 300 and rejected(result) == [n for n, row in enumerate(holds, 1) if any(row)]
    found = list(map(any, zip(*holds, strict=True)))
    assert f"one.jsonl: found {sum(found[:100])} of 100 test records" in caplog.text
    assert f"two.jsonl: found {sum(found[100:])} of 55 test records" in caplog.text
    for entry in result.rejects:
        matched = entry["matched"]
        assert matched["passage"] in passages[matched["line"] - 1 + 100 * matched["file"].endswith("two.jsonl")]
        assert matched["passage"] in " ".join(documents[entry["line"] - 1])


@pytest.mark.parametrize("tokenizer", ["gpt2", "smollm"])
def test_case_accents_spacing_and_punctuation_dont_hide_a_passage(tokenized, curated, tmp_path, tokenizer, request):
    disguised = [
        QUESTION.upper(),
        re.sub(r"[^\w\s]", "", QUESTION),
        re.sub(r"\W+", " \n\t", QUESTION),
        QUESTION.replace("é", "e\u0301").replace("ë", "e").replace("'", "’").replace("1,200", "１２００"),
        f"题目：{CHINESE[3:19].replace('，', ', ')}……",
        LINE.rsplit(" ", 2)[0],
        "Q: WHO wrote *Hamlet*",
    ]
    clean = [LINE.rsplit(" ", 3)[0], CHINESE[:13], "Who wrote Hamlets?", "Who wrote", "Hamlet", "mu nu xi omicron"]
    against = write_jsonl(tmp_path / "test.jsonl", [{"q": q} for q in (QUESTION, CHINESE, LINE, "Who wrote Hamlet?")])
    examples = tokenized([{"text": text} for text in clean + disguised], tokenizer=request.getfixturevalue(tokenizer))
    assert curated(varprep.decontaminate, examples, against=against).lines == [1, 2, 3, 4, 5, 6]


def test_a_passage_counts_in_any_turn_and_a_test_sets_system_prompt_does_not(tokenized, curated, tmp_path, smollm):
    def chat(system, user, assistant):
        return {"messages": [{"role": role, "content": content} for role, content in locals().items()]}

    records = [chat(LINE, "Hi", "Hello"), chat(QUESTION, "a", "b"), chat("a", QUESTION, "b"), chat("a", "b", QUESTION)]
    against = write_jsonl(tmp_path / "test.jsonl", [chat(LINE, QUESTION, "Hello")])
    assert curated(varprep.decontaminate, tokenized(records, tokenizer=smollm), against=against).lines == [1]


def test_a_short_record_needs_all_its_texts_but_no_id(tokenized, curated, tmp_path):
    against = write_jsonl(tmp_path / "test.jsonl", [{"id": "q-7", "question": "w1 w2 w3", "answer": "w4 w5"}])
    examples = tokenized([{"text": text} for text in ("w1 w2 w3", "w4 w5", "w4 w5 w9 w1 w2 w3", "w7")])
    assert curated(varprep.decontaminate, examples, against=against).lines == [1, 2, 4]
    assert curated(varprep.decontaminate, examples, against=against, against_column="question").lines == [2, 4]
    assert curated(varprep.decontaminate, examples, against=against, words=2).lines == [4]


def test_a_passage_across_two_pieces_takes_the_whole_example(tokenized, curated, tmp_path):
    examples = tokenized([{"text": " ".join(WORDS[start : start + 25])} for start in (0, 100)])
    against = write_jsonl(tmp_path / "test.jsonl", [{"text": " ".join(WORDS[5:18])}])
    divided = varprep.truncate(examples, max_length=10, overflow="split")
    assert curated(varprep.decontaminate, divided, against=against).lines == [2, 2, 2]


def test_validation_is_cleaned_unless_it_is_the_test_set(tokenized, curated, tmp_path):
    examples = tokenized([{"text": "w1 w2"}, {"text": "w3 w4"}], validation=[{"text": "w1 w2"}, {"text": "w5 w6"}])
    result = curated(varprep.decontaminate, examples, against=write_jsonl(tmp_path / "t.jsonl", [{"text": "w1 w2"}]))
    assert (result.lines, result.validation) == ([2], [2])
    result = curated(varprep.decontaminate, examples, against=tmp_path / "valid.jsonl")
    assert (result.lines, result.validation) == ([2], [1, 2])


def test_a_passage_that_many_examples_hold_is_named(tokenized, tmp_path, caplog):
    examples = tokenized([{"text": f"w1 w2 {word}"} for word in WORDS[:30]] + [{"text": "w9"}])
    varprep.decontaminate(examples, against=write_jsonl(tmp_path / "test.jsonl", [{"text": "W1, W2"}]))
    assert "30 examples of train hold 'w1 w2'" in caplog.text


@pytest.mark.parametrize(
    ("content", "column", "said"),
    [
        ('{"q": "w1 w2"}\n', "question", "no such column. It has 'q'"),
        ('{"q": "w1 w2"}\n', ["q", "answr"], "answr: no test set has such a column"),
        ('{"q": "w5 w6"}\n{"q": \n', (), "test.jsonl line 2"),
        ('{"q": 5}\n{"q": "..."}\n', (), "no text to look for"),
        ("", (), "test.jsonl"),
        ('{"q": "caf\xe9 au lait"}\n', (), "not UTF-8. Give --against"),
        ('{"q": "w1 w2"}\n', (), "would remove all 1 example of train"),
    ],
)
def test_a_wrong_test_set_gets_one_line(tokenized, tmp_path, content, column, said):
    (tmp_path / "test.jsonl").write_text(content, "latin-1")
    with pytest.raises(varprep.VarprepError, match=said):
        varprep.decontaminate(tokenized([{"text": "w1 w2"}]), against=tmp_path / "test.jsonl", against_column=column)


def test_a_recipe_is_made_again_when_its_test_set_changes(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": f"w1 {word}"} for word in ("w2", "w3", "w3", "w4", "w5")])
    own = [{"decontaminate": {"against": "test.jsonl", "rejects": "rejects.jsonl"}}]
    stages = ["dedup", {"filter": {"where": "line < 5"}}]
    recipe = {"tokenizer": tiny_tokenizer(), "inputs": [{"path": "a.jsonl", "stages": own}], "stages": stages}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | {"output": "out", "overwrite": True}))
    fingerprints = set()
    for test, kept in (("w1 w2", [2, 4]), ("w1 w4", [1, 2])):
        write_jsonl(tmp_path / "test.jsonl", [{"text": test}])
        (tmp_path / "rejects.jsonl").unlink(missing_ok=True)
        assert varprep.run(tmp_path / "recipe.yaml", dry_run=True)["examples"] == 2
        assert not (tmp_path / "rejects.jsonl").exists()
        out = varprep.run(tmp_path / "recipe.yaml", no_cache=True)
        assert provenance(out)["line"].to_pylist() == kept and (tmp_path / "rejects.jsonl").exists()
        fingerprints.add(manifest(out)["fingerprint"])
    assert len(fingerprints) == 2
    with pytest.raises(varprep.UsageError, match="would write into"):
        varprep.run(tmp_path / "recipe.yaml", no_cache=True, set={"dedup.rejects": str(tmp_path / "out/r.jsonl")})


def test_the_stages_work_in_a_pipe_and_against_takes_a_glob(shell, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": f"w1 {word}"} for word in ("w2", "w3", "w4", "w4", "w5", "w6")])
    (tmp_path / "test-1.csv").write_text("question\nw1 w2\n")
    (tmp_path / "test-2.txt").write_text("w1 w3\n")
    shell(
        f"set -o pipefail; varprep tokenize a.jsonl --tokenizer {tiny_tokenizer()} | varprep filter --where 'line < 6'"
        " | varprep dedup --near 0.8 -o unique && varprep decontaminate --against test-* unique -o out"
    )
    assert provenance(tmp_path / "out")["line"].to_pylist() == [3, 5]
    ledger = shell("varprep stats out").stdout
    assert all(f"removed: {reason}" in ledger for reason in ("filtered out", "duplicate", "contaminated"))
