import json
import logging
import random
import re

import pytest

import varprep
from tests.samples import WORDS, manifest, provenance, table, tiny_tokenizer, write_jsonl
from varprep.curate import example_text

QUESTION = "Zoë's well-known café sold 1,200 cakes on Straße 9 in April, and then half as many in May. How many in all?"
CHINESE = "小明有十二个苹果，他给了小红三个，又买了五个，现在他有多少个苹果？"
LINE = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi omicron"


def rejected(result):
    return [entry["line"] for entry in result.rejects]


def test_it_agrees_with_brute_force(tokenized, curated, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    rng = random.Random(0)
    tests = [rng.choices(WORDS, k=rng.randint(8, 40)) for _ in range(150)]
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
        f"题目：{CHINESE[1:30].replace('，', ', ')}……",
        LINE.rsplit(" ", 2)[0],
        "WHO wrote *Hamlet*",
    ]
    clean = [LINE.rsplit(" ", 3)[0], CHINESE[:25], "Who wrote Hamlets?", "Who wrote", "Hamlet", "mu nu xi omicron"]
    against = write_jsonl(tmp_path / "test.jsonl", [{"q": q} for q in (QUESTION, CHINESE, LINE, "Who wrote Hamlet?")])
    examples = tokenized([{"text": text} for text in clean + disguised], tokenizer=request.getfixturevalue(tokenizer))
    assert curated(varprep.decontaminate, examples, against=against).lines == [1, 2, 3, 4, 5, 6]


def test_a_passage_counts_in_any_turn_and_a_test_sets_system_prompt_does_not(tokenized, curated, tmp_path, smollm):
    def chat(system, user, assistant):
        return {"messages": [{"role": role, "content": content} for role, content in locals().items()]}

    records = [chat(LINE, "Hi", "Hello"), chat(QUESTION, "a", "b"), chat("a", QUESTION, "b"), chat("a", "b", QUESTION)]
    against = write_jsonl(tmp_path / "test.jsonl", [chat(LINE, QUESTION, "Hello")])
    assert curated(varprep.decontaminate, tokenized(records, tokenizer=smollm), against=against).lines == [1]


def chat(question, answer, **more):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **more}]}


def words(start, count):
    return " ".join(WORDS[start : start + count])


SHORT = "Which bird nests on the cliffs of Foula?"


@pytest.mark.parametrize(
    "others",
    [
        {"answer": "The great skua", "subject": "birds of the north"},
        {
            "answer": "Skua",
            "explanation": "It breeds on moors near the sea, and it robs other birds of all that they catch.",
        },
        {"choices": ["None of the above", "in the middle of the night", "A"], "id": "birds/north/foula/cliffs/1/2/3/4"},
    ],
)
@pytest.mark.parametrize("column", ["question", "q"])
def test_a_label_or_an_option_neither_hides_a_question_nor_removes_a_clean_text(
    tokenized, curated, tmp_path, smollm, others, column
):
    clean = [chat("Name a bird.", "The great skua, of the birds of the north."), chat("None of the above", "A")]
    clean += [
        chat("When?", "It came in the middle of the night."),
        chat("Open birds/north/foula/cliffs/1/2/3/4", "No."),
    ]
    examples = tokenized([*clean, chat(f"Quick: {SHORT}", "A puffin.")], tokenizer=smollm)
    against = write_jsonl(tmp_path / "test.jsonl", [{column: SHORT} | others])
    assert curated(varprep.decontaminate, examples, against=against).lines == [1, 2, 3, 4]


def test_stubs_remove_nothing_and_are_counted(tokenized, curated, tmp_path, gpt2, caplog):
    caplog.set_level(logging.INFO)
    (tmp_path / "test.txt").write_text(f"Question\n{SHORT}\nA.\nWho was Odin?\n")
    written = ["A heron stood there.", "Question", "Ask who was Odin to them.", "Who was Odin?", SHORT]
    examples = tokenized([{"text": text} for text in written], tokenizer=gpt2)
    assert curated(varprep.decontaminate, examples, against=tmp_path / "test.txt").lines == [1, 2, 3]
    assert "found 2 of 4 test records; 2 too short to look for; 1 looked for only as a whole message" in caplog.text


def test_an_example_must_hold_more_of_an_answer_or_of_a_long_question(tokenized, curated, tmp_path):
    record = {"question": words(0, 60), "answer": words(100, 45), "hint": words(200, 9), "context": "w7 " * 50}
    against = write_jsonl(tmp_path / "test.jsonl", [record])
    written = [words(*span) for span in [(0, 19), (5, 20), (100, 29), (110, 30), (200, 8), (199, 11)]]
    written += [f"{words(0, 16)} w299 {words(17, 16)}", f"{words(0, 14)} " * 9, "w7 " * 50]
    examples = tokenized([{"text": text} for text in written])

    def kept(**flags):
        return curated(varprep.decontaminate, examples, against=against, **flags).lines

    assert kept() == [1, 3, 5, 8] and kept(words=13) == [5]
    assert kept(against_column="answer") == [1, 2, 5, 6, 7, 8, 9] and kept(ignore="answer") == [1, 3, 4, 5, 8]


@pytest.mark.parametrize("form", ["in the question", "in a column"])
def test_an_instruction_that_the_test_records_share_removes_nothing(tokenized, curated, tmp_path, caplog, form):
    caplog.set_level(logging.INFO)
    told, asked = words(200, 30), [words(10 * number, 9) for number in range(12)]
    tests = [
        {"prompt": f"{told} {one}"} if form == "in the question" else {"instruction": told, "input": one}
        for one in asked
    ]
    # The first begins its question as a test record does.
    written = [f"{told} w0 w299", f"{told} w150", f"{told} {asked[3]}", f"w299 {asked[4]}"]
    examples = tokenized([chat(text, "w1") for text in written])
    assert curated(varprep.decontaminate, examples, against=write_jsonl(tmp_path / "t.jsonl", tests)).lines == [1, 2]
    assert f"many of its records share, such as {words(200, 13)!r}" in caplog.text


def test_a_question_whose_parts_are_all_short_or_common_is_found_whole(tokenized, curated, tmp_path):
    halves = [words(15 * number, 14) for number in range(12)]
    tests = [{"question": f"{one} w299 {other}"} for one in halves[:6] for other in halves[6:]]
    tests += [{"instruction": "w200 w201 w202", "input": "w203 w204"}]
    written = [
        f"w9 {halves[0]}",
        f"{halves[6]} w299 {halves[0]}",
        f"w9 {tests[5]['question']} w9",
        words(199, 4),
        words(200, 5),
    ]
    examples = tokenized([{"text": text} for text in written])
    assert curated(varprep.decontaminate, examples, against=write_jsonl(tmp_path / "t.jsonl", tests)).lines == [1, 2, 4]


def test_an_article_or_a_question_that_some_records_share_is_looked_for(tokenized, curated, tmp_path):
    tests = [{"context": words(100, 40), "question": words(10 * number, 6)} for number in range(4)]
    tests += [{"question": words(200, 20), "answer": f"{words(200, 20)} w{number}"} for number in range(4)]
    examples = tokenized([{"text": text} for text in (words(90, 60), words(203, 15), words(250, 30))])
    assert curated(varprep.decontaminate, examples, against=write_jsonl(tmp_path / "t.jsonl", tests)).lines == [3]


@pytest.fixture
def removes(tokenized, tmp_path, smollm):
    """Which of some messages of a user go for some test records."""

    def removes(tests, messages):
        examples = tokenized([chat(text, "Fine.") for text in [*messages, "Hi"]], tokenizer=smollm)
        against, rejects = write_jsonl(tmp_path / "t.jsonl", tests), tmp_path / "r.jsonl"
        varprep.decontaminate(examples, against=against, rejects=rejects, workers=1)
        return [messages[json.loads(line)["line"] - 1] for line in rejects.read_text().splitlines()]

    return removes


def test_variants_of_a_question_hide_nothing_and_an_instruction_is_no_variant(removes):
    rng = random.Random(0)
    asked = [" ".join(rng.choices(WORDS, k=30)) for _ in range(200)]
    tests = [f"{asked[0]}\nA. {n}1\nB. {n}2" for n in range(4)] + [f"{name} sings. {asked[1]}" for name in "XYZ"]
    tests += [f"{asked[2]} {words(5 * n, 5)}" for n in range(8)] + [f"{asked[3]} {words(n, 2)}" for n in range(60)]
    # One instruction is most of its questions, and the other is in only three.
    tests += [f"{asked[4]} {words(9 * n, 9)}" for n in range(14)] + [f"{asked[5][:70]} {one}" for one in asked[6:9]]
    copies = [f"Solve: {asked[0]}", f"Solve: {asked[1]}", asked[2].rsplit(" ", 1)[0], asked[3]]
    clean = [f"{asked[4]} Name a bird.", f"{asked[5][:70]} Name a bird."]
    assert removes([{"question": one} for one in tests + asked[9:]], copies + clean) == copies


ORDER = "Name three birds of the north."
WRAPPER = "Answer the following question as well as you can, and put your final answer on the last line."


@pytest.mark.parametrize(
    "form",
    [
        lambda asked: {"question": f"{asked}\nA. red\nB. green and blue\nC. none of these at all"},
        lambda asked: {"prompt": f"{WRAPPER}\n\n{asked}"},
        lambda asked: {"id": "a1", "turns": [asked, f"Can you write {asked[::-1]} again, and make it rhyme?"]},
        lambda asked: {"frage": asked, "antwort": f"{asked[::-1]} {LINE}"},
    ],
)
def test_a_short_question_is_found_whatever_stands_beside_it(removes, form):
    tests = [form(one) for one in [ORDER, *(f"Name {number} fish of the south." for number in range(9))]]
    assert removes(tests, [ORDER, f"{WRAPPER} Name one bird."]) == [ORDER]


def test_a_short_question_counts_only_where_it_is_asked(removes):
    tests = [{"question": one} for one in (ORDER, "What is 7 - 3?", "What is $2^{10}$?", "One of the most important")]
    tests += [
        {"question": "who sang the last waltz"},
        {"question": "中华人民共和国全国人民代表大会常务委员会的任期是几年？"},
    ]
    tests += [{"instruction": "Describe the mood of this poem.", "input": "the effects of climate change"}]
    tests += [{"messages": chat("Mail Bob.", f"Of course, I can help you with that. {LINE[:50]}")["messages"]}]
    copies = [f"Please {ORDER.lower()}", "Tell me, what is 7 - 3? Be brief.", "So who sang the last waltz?"]
    copies += ["Describe the mood of this poem.\n### Input:\nThe effects of climate change", "What is $2^{10}$"]
    clean = ["Name three birds of the north coast.", "What is 7 - 3.5?", "What is $2^{10} - 24$?"]
    clean += ["One of the most important birds.", "We fear the effects of climate change."]
    clean += ["Describe the mood of this poem.\nRoses are red.", "中华人民共和国全国人民代表大会常务委员会今天开会。"]
    clean += [f"Say: Of course, I can help you with that. {LINE[:50]}."]
    assert removes(tests, copies + clean) == copies


def test_a_stem_with_other_options_is_another_question(removes):
    stem, chinese = "Which of the following is true?", "下列关于细胞的说法，正确的是"
    tests = [{"question": stem, "choices": ["Whales are fish", "Bats fly"], "answer": "B"}]
    tests += [{"question": f"{chinese}____", "A": "细胞都能分裂", "B": "病毒有细胞"}]
    tests += [{"question": "Pick the right one here.", "choices": [f"{n} owls", f"{n} hens"]} for n in range(9)]
    copies = [stem, f"{stem}\n(a) Bats fly (b) Ants bark", f"{chinese}：A.病毒有细胞 B.都有膜"]
    copies += ["Pick the right one here.\n- 3 hens\n- 3 owls"]
    clean = [f"{stem} A. TCP is lossy B. UDP is", f"{stem}\nOptions:\n1) Up\n2) Down", f"{chinese}：A.都有核 B.都有膜"]
    clean += ["Pick the right one here.\n- red\n- green"]
    assert removes(tests, copies + clean) == copies


def test_a_whole_message_is_found_in_a_chat_that_was_stored_without_roles(tokenized, curated, tmp_path, smollm):
    chats = tokenized([chat("Who was Odin?", "A god."), chat("Who was Odin's son?", "Thor.")], tokenizer=smollm)
    as_ids = table(chats.save(tmp_path / "ids").path).select(["input_ids", "labels"]).to_pylist()
    against = write_jsonl(tmp_path / "t.jsonl", [{"question": "Who was Odin?"}])
    assert curated(varprep.decontaminate, tokenized(as_ids, tokenizer=smollm), against=against).lines == [2]


def test_a_passage_of_latex_is_quoted_with_its_commands(removes, tmp_path):
    asked = r"Find $\tan \theta$ if $2 \times \theta \neq 0$."
    assert removes([{"problem": asked}], [asked]) == [asked]
    passage = json.loads((tmp_path / "r.jsonl").read_text())["matched"]["passage"]
    assert passage == r"find \tan \theta if 2 \times \theta \neq 0"


CALLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | tojson if m.role == 'tool' else m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_code_is_found_in_calls_and_results_but_not_in_tools_or_with_other_operators(
    tokenized, curated, tmp_path, smollm
):
    code = 'def naïve(rows):\n\ttotal = 0\n\tfor row in rows:\n\t\ttotal += row\n\tprint("sum\\n", total)\n'
    (tmp_path / "calls.jinja").write_text(CALLS)

    def called(argument, result):
        asked = chat("Write it.", "", tool_calls=[{"function": {"name": "save", "arguments": {"text": argument}}}])
        turns = [{"role": "tool", "content": json.dumps({"file": result})}, {"role": "assistant", "content": "Done."}]
        return {"messages": asked["messages"] + turns}

    records = [called(code, "ok"), called("x", code), chat("Write it.", code), called(code.replace("+=", "-="), "ok")]
    records += [chat("Hi", "Hello") | {"tools": [{"name": "save", "description": code}]}]
    examples = tokenized(records, tokenizer=smollm, chat_template=tmp_path / "calls.jinja")
    against = write_jsonl(tmp_path / "test.jsonl", [{"task_id": "t/0", "solution": code}])
    assert curated(varprep.decontaminate, examples, against=against).lines == [4, 5]


ASKED = words(0, 8)
GEMINI = {
    "systemInstruction": {"parts": [{"text": words(100, 30)}]},
    "tools": [{"functionDeclarations": [{"name": "f", "description": words(100, 30)}]}],
    "contents": [{"role": "user", "parts": [{"text": ASKED}]}, {"role": "model", "parts": [{"text": words(100, 7)}]}],
}


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("t.json", json.dumps({"name": "quiz", "examples": [{"input": ASKED, "target": "w9"}]}), {}),
        ("t.json", json.dumps({"dev": [{"q": words(100, 9)}], "test": [{"q": ASKED}]}), {"field": "test"}),
        ("t.csv", f"{ASKED};w7;B\n", {"csv_columns": "question,option,label", "csv_separator": ";"}),
        ("t.csv", 'messages\n"' + json.dumps(chat(ASKED, words(100, 7))["messages"]).replace('"', '""') + '"\n', {}),
        ("t.dat", f"{words(0, 4)}\n{words(4, 4)}\n", {"format": "text", "text_unit": "paragraph"}),
        ("t.jsonl", json.dumps(GEMINI), {}),
        ("t.jsonl", json.dumps({"input_ids": list(range(6, 14))}), {}),
        ("t.jsonl", f'{{"q": \n{{"q": "{ASKED}"}}\n', {"on_bad_record": "skip"}),
        ("t.jsonl", json.dumps({"q": ASKED.split()}), {"map": lambda record: {"q": " ".join(record["q"])}}),
    ],
)
def test_against_reads_what_tokenize_reads(tokenized, curated, tmp_path, name, content, flags):
    (tmp_path / name).write_text(content)
    examples = tokenized([{"text": f"w50 {ASKED} w60"}, {"text": words(100, 30)}])
    assert curated(varprep.decontaminate, examples, against=tmp_path / name, **flags).lines == [2]


def test_a_passage_is_found_anywhere_in_an_example_that_is_read_in_parts(tokenized, curated, tmp_path, monkeypatch):
    monkeypatch.setattr(example_text, "_LONG_TOKENS", 60)
    monkeypatch.setattr(example_text, "_OVERLAP", 20)
    records = [{"text": " ".join(["w99"] * at + WORDS[:13] + ["w99"] * (130 - at))} for at in range(0, 131, 5)]
    examples = tokenized([*records, {"text": "w99 " * 200}, {"text": words(0, 12)}])
    against = write_jsonl(tmp_path / "test.jsonl", [{"text": words(0, 13)}])
    assert curated(varprep.decontaminate, examples, against=against).lines == [28, 29]


def test_a_passage_across_two_pieces_takes_the_whole_example(tokenized, curated, tmp_path):
    examples = tokenized([{"text": " ".join(WORDS[start : start + 25])} for start in (0, 100)])
    against = write_jsonl(tmp_path / "test.jsonl", [{"text": " ".join(WORDS[5:18])}])
    divided = varprep.truncate(examples, max_length=10, overflow="split")
    assert curated(varprep.decontaminate, divided, against=against).lines == [2, 2, 2]


def test_validation_is_cleaned_unless_it_is_the_test_set(tokenized, curated, tmp_path):
    examples = tokenized(
        [{"text": "w7 w8 w9 w1 w2"}, {"text": "w3 w4"}], validation=[{"text": "w7 w8 w9 w1 w2"}, {"text": "w5 w6"}]
    )
    result = curated(
        varprep.decontaminate, examples, against=write_jsonl(tmp_path / "t.jsonl", [{"text": "w7 w8 w9 w1 w2"}])
    )
    assert (result.lines, result.validation) == ([2], [2])
    result = curated(varprep.decontaminate, examples, against=tmp_path / "valid.jsonl")
    assert (result.lines, result.validation) == ([2], [1, 2])


def test_a_passage_that_many_examples_hold_is_named(tokenized, tmp_path, caplog):
    examples = tokenized([{"text": f"{word} w7 w8 w9 w1 w2"} for word in WORDS[:30]] + [{"text": "w9"}])
    varprep.decontaminate(examples, against=write_jsonl(tmp_path / "test.jsonl", [{"text": "W7 W8 W9 W1, W2."}]))
    assert "30 examples of train hold 'w7 w8 w9 w1 w2'" in caplog.text


@pytest.mark.parametrize(
    ("content", "column", "said"),
    [
        ('{"q": "w7 w8 w9 w1 w2"}\n', "question", "no such column. It has 'q'"),
        ('{"q": "w7 w8 w9 w1 w2"}\n', ["q", "answr"], "answr: no test set has such a column"),
        ('{"q": "w5 w6"}\n{"q": \n', (), "test.jsonl line 2"),
        ('{"q": 5}\n{"q": "..."}\n', (), "no text to look for"),
        ("", (), "test.jsonl"),
        ('{"q": "w1"}\n', (), "every record of .* is too short"),
        ('{"q": "caf\xe9 au lait"}\n', (), "not UTF-8.*--encoding"),
        ('{"q": "w7 w8 w9 w1 w2"}\n', (), "would remove all 1 example of train"),
    ],
)
def test_a_wrong_test_set_gets_one_line(tokenized, tmp_path, content, column, said):
    (tmp_path / "test.jsonl").write_text(content, "latin-1")
    with pytest.raises(varprep.VarprepError, match=said):
        varprep.decontaminate(
            tokenized([{"text": "w7 w8 w9 w1 w2"}]), against=tmp_path / "test.jsonl", against_column=column
        )


def test_a_recipe_is_made_again_when_its_test_set_changes(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": f"w7 w8 w9 w1 {word}"} for word in ("w2", "w3", "w3", "w4", "w5")])
    own = [{"decontaminate": {"against": "test.jsonl", "rejects": "rejects.jsonl"}}]
    stages = ["dedup", {"filter": {"where": "line < 5"}}]
    recipe = {"tokenizer": tiny_tokenizer(), "inputs": [{"path": "a.jsonl", "stages": own}], "stages": stages}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | {"output": "out", "overwrite": True}))
    fingerprints = set()
    for test, kept in (("w7 w8 w9 w1 w2", [2, 4]), ("w7 w8 w9 w1 w4", [1, 2])):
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
    write_jsonl(
        tmp_path / "a.jsonl", [{"text": f"w7 w8 w9 w1 {word}"} for word in ("w2", "w3", "w4", "w4", "w5", "w6")]
    )
    (tmp_path / "test-1.csv").write_text("question\nw7 w8 w9 w1 w2\n")
    (tmp_path / "test-2.txt").write_text("w7 w8 w9 w1 w3\n")
    shell(
        f"set -o pipefail; varprep tokenize a.jsonl --tokenizer {tiny_tokenizer()} | varprep filter --where 'line < 6'"
        " | varprep dedup --near 0.8 -o unique && varprep decontaminate --against test-* unique -o out"
    )
    assert provenance(tmp_path / "out")["line"].to_pylist() == [3, 5]
    ledger = shell("varprep stats out").stdout
    assert all(f"removed: {reason}" in ledger for reason in ("filtered out", "duplicate", "contaminated"))
