"""What `split` keeps on one side, and what `verify` says where that was not kept."""

import random

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import varprep
from tests.samples import TEMPLATE, WORDS, chats, provenance, shard_bytes, table, texts, tiny_tokenizer

REWRITING = TEMPLATE.replace("{{ message.content }}", "{% if loop.last %}w0 {% endif %}{{ message.content }}")


def chat(*said, system=None):
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(said)]
    return {"messages": [{"role": "system", "content": system}, *turns] if system else turns}


def sides(dataset, folder, **options):
    """The lines in train and in validation."""
    varprep.split(dataset, output=folder, overwrite=True, workers=1, **options)
    return [set(provenance(folder, name)["line"].to_pylist()) for name in ("train", "validation")]


FORMS = {
    "chats": lambda asked, answer: chat(asked, answer),
    "other system prompts": lambda asked, answer: chat(asked, "w1", system=answer),
    "plain": lambda asked, answer: {"prompt": asked, "completion": f" {answer}"},
    "pairs": lambda asked, answer: {"prompt": asked, "chosen": f" {answer}", "rejected": " w299"},
    "unpaired": lambda asked, answer: {"prompt": asked, "completion": f" {answer}", "label": answer > "w1"},
    "ids": lambda asked, answer: {
        "input_ids": [1, 6 + int(asked[1:]), 7, 6 + int(answer[1:]), 2],
        "completion_mask": [0, 0, 0, 1, 1],
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_the_answers_to_one_prompt_stay_on_one_side(tokenized, tmp_path, form):
    examples = tokenized([FORMS[form](asked, answer) for answer in WORDS[:4] for asked in WORDS[:50]])
    train, held = sides(examples, tmp_path / "out", validation=0.1)
    assert len(held) == 20 and not {line % 50 for line in train} & {line % 50 for line in held}
    assert varprep.verify(tmp_path / "out")["prompts_in_both_splits"] == 0
    train, held = sides(examples, tmp_path / "out", validation=0.1, by="example")
    leaked = sum(line % 50 in {other % 50 for other in train} for line in held)
    run = varprep.repeat_epochs(varprep.pad(tmp_path / "out", seq_len=16), epochs=2)
    assert leaked > 10 and all(
        varprep.verify(one)["prompts_in_both_splits"] == leaked for one in (tmp_path / "out", run)
    )


@settings(max_examples=25)
@given(
    asked=st.lists(st.lists(st.sampled_from(WORDS[:5]), min_size=1, max_size=3), min_size=8, max_size=20),
    train_on=st.sampled_from(["each", "last", "assistant", "all"]),
    template=st.sampled_from([TEMPLATE, REWRITING]),
)
def test_no_chat_is_the_start_of_one_on_the_other_side(tmp_path_factory, asked, train_on, template):
    assume(len({turns[0] for turns in asked}) > 2)
    folder = tmp_path_factory.mktemp("prefixes")
    (folder / "template.jinja").write_text(template)
    records = [chat(*(text for question in turns for text in (question, f"w{n}"))) for n, turns in enumerate(asked)]
    options = {"tokenizer": tiny_tokenizer(), "chat_template": folder / "template.jinja", "train_on": train_on}
    train, held = sides(varprep.tokenize(records, **options), folder / "out", validation=0.3, by="prompt")
    assert train and held
    for one, other in ((asked[a - 1], asked[b - 1]) for a in train for b in held):
        assert one[: len(other)] != other[: len(one)]


def test_solved_examples_before_every_question_join_nothing(tokenized, tmp_path):
    records = [chat("w1", "w2", question, "w3") for question in WORDS[:40]]
    assert len(sides(tokenized(records, train_on="last"), tmp_path / "out", validation=7)[1]) == 7


@pytest.mark.parametrize(
    "form",
    [
        lambda own: chat("w1", "w2", own, "w3"),
        lambda own: {"messages": [{"role": "assistant", "content": "w1"}, *chat(own, "w3")["messages"]]},
        lambda own: chat(" ".join(WORDS[:20]), "w3", system=own),
    ],
    ids=["the user's greeting", "the assistant's greeting", "one question on each system prompt"],
)
def test_a_greeting_or_an_instruction_joins_nothing(tokenized, tmp_path, form):
    records = [form(own) for own in WORDS[:40] * 2]
    for number, record in enumerate(records):
        record["messages"][-1]["content"] = WORDS[number]
    train, held = sides(tokenized(records), tmp_path / "out", validation=8)
    assert len(held) == 8 and not {line % 40 for line in train} & {line % 40 for line in held}
    assert varprep.verify(tmp_path / "out")["prompts_in_both_splits"] == 0


def test_a_prompt_is_the_same_in_chats_that_were_stored_without_roles(tokenized, tmp_path, smollm):
    solved = ("Is 2 even?", "Yes.")
    records = [chat(*solved * (n % 2), f"What is {n} squared?", "No.", system="Be brief.") for n in range(40)]
    rendered = tokenized(records, tokenizer=smollm, train_on="last").save(tmp_path / "ids").path
    as_ids = tokenized(table(rendered).select(["input_ids", "labels"]).to_pylist(), tokenizer=smollm)
    for record in records:
        record["messages"][-1]["content"] = "Many."
    blend = varprep.mix([as_ids, tokenized(records, tokenizer=smollm, train_on="last")])
    train, held = sides(blend, tmp_path / "out", validation=20)
    assert len(held) == 10 and not train & held


def test_groups_by_a_column_and_by_prompt_can_both_be_kept(tokenized, tmp_path):
    records = [chat(WORDS[n // 2], WORDS[n]) | {"task": f"{n // 8}-{n % 2}"} for n in range(80)]
    train, held = sides(tokenized(records, keep="task"), tmp_path / "out", validation=16, by=["task", "prompt"])
    assert len(held) == 16 and not {(line - 1) // 8 for line in train} & {(line - 1) // 8 for line in held}


def test_groups_that_allow_no_split_name_the_way_out(tokenized, tmp_path, caplog):
    opened = [chat(" ".join(WORDS[:20]), "w2", question, "w3") for question in WORDS[:40]]
    mostly = tokenized([*opened, *(chat(question, "w3") for question in WORDS[:20])])
    assert min(sides(mostly, tmp_path / "out", validation=9)[1]) > 40
    assert "begin like" in caplog.text and "line 1, so validation has none of those" in caplog.text
    examples = tokenized(opened)
    with pytest.raises(varprep.VarprepError, match=r"all 40 examples begin with one prompt.*--by example"):
        varprep.split(examples, validation=4)
    assert len(sides(examples, tmp_path / "out", validation=4, by="example")[1]) == 4
    halves = tokenized([chat(asked, answer) for asked in WORDS[:2] for answer in WORDS[:50]])
    with pytest.raises(varprep.VarprepError, match=r"50 examples are the nearest to 2.*--by prompt.*--by example"):
        varprep.split(halves, validation=2)
    assert len(sides(halves, tmp_path / "out", validation=2, by="prompt")[1]) == 50 and "are so large" in caplog.text


@pytest.mark.parametrize("value", [lambda n: f"repo/{n}", lambda n: n * 1.5])
def test_a_columns_values_stay_on_one_side_and_a_missing_one_joins_nothing(tokenized, tmp_path, value):
    records = [{"text": f"w{n}", "Repo": value(n % 10) if n < 50 else None} for n in range(70)]
    train, held = sides(tokenized(records, keep="Repo"), tmp_path / "out", validation=33, by="repo")
    named = [{records[line - 1]["Repo"] for line in side} for side in (train, held)]
    assert len(held) == 33 and named[0] & named[1] == {None}


def test_a_wrong_grouping_gets_one_line(tokenized):
    examples = tokenized([record | {"task": "x"} for record in texts(9)], keep="task")
    for by, said in {"prompt": "plain text", "level": "or task. .* --keep level", "task": "one group by task"}.items():
        with pytest.raises(varprep.VarprepError, match=said):
            varprep.split(examples, validation=2, by=by)


def test_each_source_of_a_blend_gets_its_share(tokenized, tmp_path, caplog):
    sources = [
        tokenized(texts(600)),
        tokenized(chats(12, seed=1)),
        tokenized(texts(200, seed=2)),
        tokenized(texts(1, seed=3)),
    ]
    varprep.split(varprep.mix(sources, weights=[1, 1, 1, 1]), validation=21, output=tmp_path / "out")
    held = provenance(tmp_path / "out", "validation")["source"].to_pylist()
    assert [held.count(source) for source in range(4)] == [15, 1, 5, 0]
    assert "validation has no example of" in caplog.text and "data-3.jsonl. Each" in caplog.text
    assert varprep.verify(tmp_path / "out")["ok"]


def test_a_prompt_that_two_sources_write_differently_stays_on_one_side(tokenized, tmp_path, smollm):
    questions = [f"What is {number} squared?" for number in range(40)]
    plain = tokenized([{"prompt": f"{one}\n", "completion": "Hm."} for one in questions], tokenizer=smollm)
    talk = tokenized([chat(f" {one}", "No.") for one in questions], tokenizer=smollm)
    train, held = sides(varprep.mix([plain, talk]), tmp_path / "out", validation=10)
    assert len(held) == 5 and not train & held


def test_the_choice_is_the_same_with_little_memory_and_after_a_pipe(tokenized, tmp_path, shell, request):
    rng = random.Random(0)
    records = [chat(*rng.choices(WORDS[:40], k=rng.choice([2, 4]))) | {"task": f"t{n % 7}"} for n in range(150)]
    varprep.mix([tokenized(records, keep="task"), tokenized(records[:20], keep="task")], output=tmp_path / "in")
    shell("varprep sort in --by task -o sorted && varprep sort in --by task | varprep split --validation 30 -o piped")
    request.getfixturevalue("tiny_chunks")
    varprep.split(tmp_path / "sorted", validation=30, memory=1000, output=tmp_path / "small")
    assert shard_bytes(tmp_path / "small") == shard_bytes(tmp_path / "piped")
    assert len(table(tmp_path / "small", "validation")) == 30
