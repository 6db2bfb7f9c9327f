import pytest

from varprep.model.sequences import Sequences

END = "<|im_end|>"


@pytest.fixture
def pair(chat):
    return {"chosen": chat("q", "same", "r", "The answer is 4"), "rejected": chat("q", "same", "r", "The answer is 5")}


def test_an_implicit_prompt_ends_at_the_turn_though_both_answers_start_alike(encode, pair):
    result = encode([pair])
    prompt, chosen, rejected = result.sides()
    assert prompt.endswith(f"same{END}\n<|im_start|>user\nr{END}\n<|im_start|>assistant\n")
    assert (chosen, rejected) == (f"The answer is 4{END}\n", f"The answer is 5{END}\n")
    assert result.trained() == [chosen.strip(), rejected.strip()]


def test_every_way_to_write_a_pair_gives_the_same_ids(encode, pair):
    turns, (chosen, rejected) = pair["chosen"][:3], (side[3] for side in pair.values())
    for record in (
        {"prompt": turns, "chosen": [chosen], "rejected": [rejected]},
        {"conversations": turns, "chosen": chosen, "rejected": rejected},
        {"messages": turns, "chosen": chosen["content"], "rejected": rejected["content"]},
        {"instruction": "r", "history": [["q", "same"]], "chosen": chosen, "rejected": rejected},
        {"prompt": "q", "messages": pair["chosen"], **pair},
        {"messages": pair["chosen"], **pair},
        {"messages": pair["chosen"], "chosen": chosen, "rejected": rejected},
    ):
        assert encode([record]).sides() == encode([pair]).sides()


def test_one_side_of_a_pair_can_be_trained_by_itself(encode, pair):
    assert encode([pair], messages_column="chosen").trained() == [f"same{END}", f"The answer is 4{END}"]


def test_an_implicit_prompt_in_plain_text_ends_at_the_last_shared_header(encode):
    start = "\n\nHuman: q\n\nAssistant: a\n\nHuman: r\n\nAssistant:"
    result = encode(
        [{"chosen": f"{start} I can", "rejected": f"{start} I won't"}, {"chosen": "a b", "rejected": "a c"}], "gpt2"
    )
    assert result.sides() == [start, " I can<|endoftext|>", " I won't<|endoftext|>"]
    assert result.reasons == {1: "no prompt"}


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"), [("Say: ", "yes", "\nno"), ("A\n\n", "b", " c"), ("Say ", "a", "")]
)
def test_both_sides_share_the_prompt_ids_and_each_is_tokenized_whole(encode, reference, prompt, chosen, rejected):
    result = encode([{"question": prompt, "chosen": chosen, "rejected": rejected}], "gpt2", prompt_column="question")
    ids, shared, tail = result.ids[0], result.encoded.prompt[0], Sequences.of(result.encoded.segments).own[1]
    assert ids[:-tail] == [*reference("gpt2", prompt + chosen), 50256]
    assert ids[:shared] + ids[-tail:] == [*reference("gpt2", prompt + rejected), 50256]


def test_a_pair_stays_a_pair_when_one_side_is_bad_or_holds_a_special_token(encode, chat, pair):
    records = [pair | {"rejected": chat("q", text)} for text in ("\ud800", END)]
    result = encode([*records, pair | {"rejected": chat("other", "b")}, pair])
    assert result.reasons == {0: "lone surrogate", 2: "no prompt"}
    assert result.sides(0)[2] == f"{END}{END}\n" and result.ids[0].count(2) == 6
    assert result.sides(1) == encode([pair]).sides()


def test_a_prompt_that_contradicts_both_sides_is_a_bad_record(encode, pair):
    assert encode([{"prompt": "other", **pair}]).reasons == {0: "two prompts"}


def test_a_prompt_that_only_later_pairs_have_is_not_dropped(encode, pair):
    assert encode([pair, {"prompt": "p", **pair}], sample=[pair]).encoded.records.tolist() == [0]


def test_an_unpaired_chat_is_judged_by_its_last_answer(encode, chat):
    labels = [True, "false", "1", 0, "maybe", None]
    result = encode([{"messages": chat("q", "one", "r", "two"), "label": label} for label in labels])
    assert result.encoded.label.tolist() == [1, 0, 1, 0]
    assert result.reasons.keys() == {4, 5}
    assert result.trained() == [f"two{END}"] and result.text().endswith(f"two{END}\n")


def test_an_unpaired_completion_is_plain_text(encode):
    result = encode([{"prompt": "Hello", "completion": " world", "label": False}], "gpt2")
    assert (result.labels, result.encoded.prompt.tolist()) == ([[-100, 995, 50256]], [1])
