"""A flag that an error offers works on its record, and trains what the record means."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.encode.remedies import remedies_in
from tests.encode.test_dialects import ASK, GOOD, OFFERED, ONE, RESULT, calling, said
from tests.encode.test_every_field import CHAT, NEEDED, QA, STORY
from tests.encode.test_supervised import END, TOOLS
from varprep.encode.records.format_strings import FormatString
from varprep.errors import UsageError

ALPACA = {"instruction": "Who sails?", "input": "", "output": "Ida"}
QUIZ = {"question": "Which floats?"}
NAMED = {"prompt_column": "question", "completion_column": "answer"}


def followed(encode, records, **options):
    """What the first remedy gives."""
    return encode(records, **remedies_in(encode(records, **options).errors, **options)[0])


@settings(max_examples=60)
@given(
    more=st.lists(st.sampled_from([more for usual, more in NEEDED if usual is QA]), min_size=1, max_size=3),
    is_late=st.booleans(),
    options=st.sampled_from([{}, NAMED, NAMED | {"as_chat": True}]),
)
def test_the_offered_flags_lead_to_every_record_being_trained(encode, more, is_late, options):
    records = [QA, QA | {name: value for columns in more for name, value in columns.items()}]
    sample = [QA] if is_late else records
    waiting = remedies_in(encode(records, sample=sample, **options).errors, **options)
    while waiting:
        result = encode(records, sample=sample, **(options := waiting.pop()))
        later = remedies_in(result.errors, **options)
        assert options not in later and (later or len(result.ids) == 2), (options, result.errors)
        waiting += later[-1:]


@pytest.mark.parametrize(("usual", "more"), [(CHAT, {"weight": 0}), ({"text": "Name a gull."}, {"reply": "Kittiwake"})])
def test_a_flag_that_the_first_records_cannot_take_is_not_offered(encode, usual, more):
    assert remedies_in(encode([usual | more], sample=[usual]).errors) == [{"ignore": list(more)}]
    assert len(remedies_in(encode([usual | more]).errors)) == 2


def test_a_flag_that_only_leads_to_a_dead_end_is_not_offered(encode):
    with_call = {"tools": OFFERED, "messages": [ASK, calling("", ONE), RESULT, GOOD]}
    assert remedies_in(encode([CHAT | {"tools": OFFERED}]).errors) == [{"ignore": ["tools"]}]
    assert "--chat-template" in encode([with_call]).errors and not remedies_in(encode([with_call]).errors)


def test_a_flag_that_leaves_the_fault_in_place_is_not_offered(encode):
    record = {"prompt": "When? ", "completion": "At nine.", "sys_prompt": "Be brief"}
    assert remedies_in(encode([record]).errors) == [{"ignore": ["sys_prompt"]}]


def test_a_remedy_says_which_flags_it_replaces(encode):
    record = ALPACA | {"context": "Ida has a boat."}
    assert "instead of your --shape" in encode([record], shape="alpaca").errors
    assert "Ida has a boat.\n\nWho sails?<" in followed(encode, [record], shape="alpaca").text()


@pytest.mark.parametrize("column", ["text", "prompt", "formatted"])
def test_a_rendering_of_the_example_is_no_part_of_its_prompt(encode, column):
    preamble = "Here is a task for you, and below it there is room for an answer that does all that it asks."
    result = encode([ALPACA | {column: f"{preamble}\n\nTask:\nWho sails?\n\nReply:\nIda</s>"}], shape="alpaca")
    assert result.labels == encode([ALPACA]).labels


@pytest.mark.parametrize(
    "more",
    [
        {"hint": "It is Ida."},
        {"context": "Who sails? Ida."},
        {"working": f"{STORY} So: Ida"},
        {"text": f"{STORY * 4} Who sails? Ida"},
    ],
)
def test_no_remedy_puts_the_answer_into_the_prompt(encode, more):
    errors = encode([ALPACA | more], shape="alpaca").errors
    assert remedies_in(errors) == [{"ignore": list(more)}]


@pytest.mark.parametrize(
    ("columns", "answer", "listing"),
    [
        ({"options": ["iron", "cork"]}, "B", "A. iron\nB. cork"),
        ({"options": '["iron", "cork"]'}, "(b)", "a. iron\nb. cork"),
        ({"options": ["A) iron", "B) cork"]}, "B", "A) iron\nB) cork"),
        ({"options": ["iron", "cork"]}, "cork", "iron\ncork"),
        ({"option_2": "cork", "option_1": "iron"}, "B", "A. iron\nB. cork"),
    ],
)
def test_options_get_the_letters_that_the_answer_uses(encode, columns, answer, listing):
    records = [QUIZ | columns | {"answer": answer}]
    assert f"Which floats?\n{listing}{END}" in followed(encode, records).text()
    assert ("--ignore" in encode(records).errors) == (answer == "cork")


def test_an_answer_that_counts_the_options_needs_the_user_to_say_from_where(encode):
    records = [QUIZ | {"choices": ["iron", "cork"], "answer": 1}]
    with pytest.raises(UsageError, match=r"'answer' holds numbers.*\{choices:0\}"):
        encode(records)
    assert "{choices:0}" in encode(records, **NAMED).errors and not remedies_in(encode(records, **NAMED).errors)
    result = encode(records, prompt_format=r"{question}\n{choices:0}\n", completion_column="answer")
    assert result.text() == f"Which floats?\n0. iron\n1. cork\n1{END}"


@pytest.mark.parametrize("answers", [{"chosen": "Ida", "rejected": "Al"}, {"completion": "Ida", "label": True}])
def test_a_remedy_parts_the_prompt_from_the_answer(encode, answers):
    records = [{"prompt": "Who?", "context": "Ida sails.", **answers}]
    as_chat, plain = followed(encode, records), followed(encode, records, name="gpt2")
    assert f"Ida sails.\n\nWho?{END}" in as_chat.text() and plain.text().startswith("Ida sails.\n\nWho?\nIda")
    assert as_chat.warnings == plain.warnings == ""


def test_reasoning_that_some_records_lack_has_a_remedy(encode):
    records = [QA | {"reasoning": "Hm"}, QA | {"reasoning": ""}, QA | {"reasoning": None}, QA]
    trained = followed(encode, records, template=TOOLS).all_trained()
    assert trained == [f"<think>Hm</think>At nine.{END}", *[f"At nine.{END}"] * 3]


def test_an_answer_is_never_what_a_remedy_leaves_out(encode):
    for record in (
        {"messages": [ASK, {"type": "Reply", "content": "Nine"}, ASK, GOOD]},
        {"messages": [ASK, said("assistant", "It is")], "response": said("assistant", " three")},
    ):
        assert "--map" in encode([record]).errors and not remedies_in(encode([record]).errors)


@pytest.mark.parametrize(
    ("written", "without"),
    [
        (r"Context: {c?}\nQuestion: {q}", "Question: Q"),
        (r"{c?}\n\n{q}", "Q"),
        (r"{q}\n{c?}", "Q"),
        (r"{q}\n\n{c?}", "Q"),
        (r"{q}\n\n{c?}\n", "Q\n"),
        (r"### Task:\n{q}\n\n### Input:\n{c?}\n\n### Reply:\n", "### Task:\nQ\n\n### Reply:\n"),
        (r"{q} {c?}!", "Q !"),
    ],
)
def test_a_missing_optional_field_takes_its_line_and_its_label_with_it(written, without):
    form = FormatString.parse(written, "--prompt-format")
    assert form.fill({"q": "Q"}) == form.fill({"q": "Q", "c": " "}) == without
    assert form.fill({"q": "Q", "c": "C"}) == written.replace("?", "").replace(r"\n", "\n").format(q="Q", c="C")
