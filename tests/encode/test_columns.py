import pytest

from varprep.errors import UsageError

ANSWERED = {"prompt": "Hi", "completion": " Yo"}


@pytest.mark.parametrize(
    "record",
    [
        {"question": "What is 1+2?", "answer": 3},
        {"question": "Which?", "choices": ["a", "b"], "label": 1},
        {"question": "Which?", "answerKey": 1},
        {"version": "1.1", "data": [{"title": "a"}]},
        {"title": "a", "data": [{"body": "b"}]},
        {"id": "abc", "data": ["Q", "a"]},
        {"doc_id": "abc", "score": 1},
        {"completion": "a"},
    ],
)
def test_the_only_string_is_not_the_text_if_the_example_may_lie_elsewhere(encode, record):
    with pytest.raises(UsageError, match="--text-column"):
        encode([record])
    column = next(iter(record))
    assert encode([record], text_column=column).text() == record[column] + "<|im_end|>"


def test_metadata_beside_the_only_string_is_no_doubt(encode):
    record = {"content": "Hi", "score": 3, "meta": {"url": "a"}, "embedding": [0.5]}
    assert encode([record]).text() == "Hi<|im_end|>"


def test_metadata_that_every_record_has_alike_is_no_doubt(encode):
    assert encode([{"version": "1.1", "sentence": text} for text in ("Hi", "Yo")]).text() == "Hi<|im_end|>"


@pytest.mark.parametrize("labels", [(1, -1), ("1", "-1"), ("Yes", "no"), ("good", "bad"), ("desirable", "undesirable")])
def test_plain_spellings_of_a_verdict_are_read(encode, labels):
    records = [ANSWERED | {"label": label} for label in labels]
    assert encode(records).encoded.label.tolist() == [1, 0]
    assert encode([ANSWERED, records[1]], sample=[ANSWERED]).reasons == {1: "another shape"}


@pytest.mark.parametrize("labels", [(1, -1, 0), (1, 0, -1), ("good", "bad", "okay")])
def test_a_label_of_three_classes_trains_no_bad_answer(encode, labels):
    records = [ANSWERED | {"kto_tag": label} for label in labels]
    result = encode(records)
    assert result.reasons[1] == "ruled out" and len(encode(records, ignore="kto_tag").ids) == 3
    assert encode(records, sample=records[:2]).reasons == {2: "wrong label"}


def test_a_label_that_is_the_completion_is_no_verdict(encode):
    result = encode([{"prompt": "Is it? ", "label": "no"}], completion_column="label")
    assert result.encoder.kind == "supervised" and "'label'" not in result.warnings


def test_other_unused_text_is_only_noted(encode, chat):
    result = encode([{"prompt": "Hi", "prompt_id": "x", "level": "a", "messages": chat("Hi", "Yo")}], keep=["level"])
    assert "left out the text in 'prompt'" in result.encoder.notes and not result.warnings


def test_a_question_is_the_prompt_of_pairs_that_lack_it(encode):
    bare = {"question": "Why?", "chosen": " So", "rejected": " No"}
    whole = bare | {side: f"Human: Why?\nAssistant:{bare[side]}" for side in ("chosen", "rejected")}
    assert encode([bare]).sides() == ["Why?", " So<|im_end|>", " No<|im_end|>"]
    assert encode([whole]).sides()[0] == "Human: Why?\nAssistant:"


def test_half_of_the_format_flags_asks_for_the_other(encode):
    with pytest.raises(UsageError, match="--completion-format"):
        encode([{"q": "a", "a": "b"}], prompt_format="{q} {a}")
    with pytest.raises(UsageError, match="--prompt-format"):
        encode([{"q": "a", "a": "b"}], completion_format="{a}")
