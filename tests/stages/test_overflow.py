"""What each `--overflow` leaves of an example, against the same cut made on Python lists."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import varprep
from tests.samples import BOS, EOS, IGNORE, ids_of, manifest, table, tiny_tokenizer, write_jsonl

USER, ASSISTANT = 4, 5


def words(first, count):
    return " ".join(f"w{number}" for number in range(first, first + count))


def ids(first, count):
    return list(range(first + 6, first + 6 + count))


@pytest.fixture
def examples(tmp_path):
    return lambda *records, **options: varprep.tokenize(
        write_jsonl(tmp_path / "in.jsonl", records), tokenizer=tiny_tokenizer(), **options
    )


@pytest.fixture
def truncated(tmp_path):
    def run(dataset, width, overflow=None):
        folder = varprep.truncate(dataset, max_length=width, overflow=overflow, output=tmp_path / "out", overwrite=True)
        return table(folder).to_pylist(), manifest(folder)["splits"]["train"]["ledger"]

    return run


def chat(*contents):
    return {"messages": [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(contents)]}


def test_a_cut_text_gets_no_false_eos(examples, truncated):
    rows, ledger = truncated(examples({"text": words(0, 10)}, {"text": words(0, 3)}), 5)
    assert [row["input_ids"] for row in rows] == [[BOS, *ids(0, 4)], [BOS, *ids(0, 3), EOS]]
    assert ledger["cut"] == {"examples": 1, "tokens": 7, "trained": 7}


def test_truncate_left_keeps_bos_and_the_end(examples, truncated):
    once = varprep.truncate(examples({"text": words(0, 10)}), max_length=8, overflow="truncate-left")
    assert truncated(once, 5, "truncate-left")[0][0]["input_ids"] == [BOS, *ids(7, 3), EOS]
    assert [row["input_ids"] for row in truncated(once, 5, "split")[0]] == [[BOS, *ids(4, 4)], [*ids(8, 2), EOS]]


@given(lengths=st.lists(st.integers(1, 40), min_size=1, max_size=8), width=st.integers(3, 12))
def test_split_loses_nothing_and_leaves_no_piece_of_one_token(tmp_path_factory, lengths, width):
    folder, records = tmp_path_factory.mktemp("split"), [{"text": words(0, length)} for length in lengths]
    examples = varprep.tokenize(write_jsonl(folder / "in.jsonl", records), tokenizer=tiny_tokenizer())
    out = varprep.truncate(examples, max_length=width, overflow="split", output=folder / "out")
    pieces = table(out)["input_ids"].to_pylist()
    assert [token for piece in pieces for token in piece] == [t for record in records for t in ids_of(record["text"])]
    assert all(2 <= len(piece) <= width for piece in pieces)
    assert len(pieces) == sum(-(-(length + 2) // width) for length in lengths)


def test_an_example_cut_before_its_answer_is_dropped_and_not_trained_on_nothing(examples, truncated):
    rows, ledger = truncated(examples(chat(words(0, 20), words(50, 2)), chat(words(0, 1), words(50, 20))), 8)
    assert rows == [
        {"input_ids": [BOS, USER, 6, EOS, ASSISTANT, *ids(50, 3)], "length": 8, "labels": [IGNORE] * 5 + ids(50, 3)}
    ]
    assert ledger["dropped"] == {"no trained token": {"examples": 1, "tokens": 27, "trained": 3}}
    assert ledger["cut"] == {"examples": 1, "tokens": 18, "trained": 18}


def test_truncate_prompt_keeps_bos_the_prompts_end_and_the_answer(examples, truncated):
    rows, _ = truncated(
        examples(chat(words(0, 20), words(50, 2)), chat(words(0, 20), words(50, 20))), 10, "truncate-prompt"
    )
    assert rows[0]["input_ids"] == [BOS, *ids(16, 4), EOS, ASSISTANT, *ids(50, 2), EOS]
    assert rows[0]["labels"] == [IGNORE] * 7 + [*ids(50, 2), EOS]
    assert rows[1]["input_ids"] == [BOS, *ids(18, 2), EOS, ASSISTANT, *ids(50, 5)]  # the prompt keeps half the width


@pytest.mark.parametrize("overflow", ["truncate-prompt", "truncate-left"])
def test_a_cut_never_doubles_bos_where_bos_opens_every_turn(examples, truncated, overflow):
    tokens = [BOS, 10, 11, 12, BOS, 13, 14, 15, EOS]
    rows, _ = truncated(examples({"input_ids": tokens, "labels": [IGNORE] * 7 + tokens[7:]}), 6, overflow)
    assert rows[0]["input_ids"] == [BOS, 13, 14, 15, EOS]


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_turns_keeps_the_whole_turns_that_fit(examples, truncated, train_on):
    records = chat("w0", "w1", "w2", "w3", "w4", "w5"), chat("w0", words(0, 30))
    rows, ledger = truncated(examples(*records, train_on=train_on), 18, "turns")
    assert [row["input_ids"] for row in rows] == [
        [BOS, USER, 6, EOS, ASSISTANT, 7, EOS, USER, 8, EOS, ASSISTANT, 9, EOS]
    ]
    assert ledger["dropped"] == {
        "no whole turn fits": {"examples": 1, "tokens": 36, "trained": 35 if train_on == "all" else 31}
    }


def parts_of(pair):
    return pair["prompt_ids"], pair["chosen_ids"], pair["rejected_ids"]


def test_a_pair_is_cut_together_and_dropped_when_its_sides_become_equal(examples, truncated):
    long_prompt = {"prompt": words(0, 20), "chosen": " " + words(50, 2), "rejected": " " + words(60, 9)}
    alike = {"prompt": "w0", "chosen": f" {words(50, 12)} w1", "rejected": f" {words(50, 12)} w2"}
    rows, ledger = truncated(examples(long_prompt, alike), 10)
    assert list(map(parts_of, rows)) == [([BOS, *ids(16, 4)], [*ids(50, 2), EOS], ids(60, 5))]
    assert ledger["dropped"] == {"equal sides": {"examples": 1, "tokens": 30, "trained": 28}}


def test_a_long_chosen_answer_is_cut_without_touching_the_rejected_one(examples, truncated):
    rows, _ = truncated(examples({"prompt": "w0", "chosen": " " + words(50, 20), "rejected": " w9"}), 6)
    assert list(map(parts_of, rows)) == [([BOS, 6], ids(50, 4), [15, EOS])]


def test_drop_counts_what_it_drops_and_warns_of_a_large_share(examples, truncated, caplog):
    rows, ledger = truncated(examples({"text": words(0, 10)}, {"text": "w1"}), 5, "drop")
    assert [row["input_ids"] for row in rows] == [[BOS, 7, EOS]]
    assert ledger["dropped"] == {"too long": {"examples": 1, "tokens": 12, "trained": 11}}
    assert "50.0% of the examples were cut or dropped" in caplog.text
    assert "--overflow split, truncate, truncate-left or error" in caplog.text


def test_error_names_the_file_the_line_and_the_length(examples):
    with pytest.raises(varprep.VarprepError, match=r"in\.jsonl line 2: 12 tokens exceed --seq-len 8\. Raise it"):
        varprep.pack(examples({"text": "w1"}, {"text": words(0, 10)}), seq_len=8, overflow="error")


def test_a_width_that_leaves_nothing_is_an_error(examples):
    with pytest.raises(varprep.VarprepError, match="--seq-len 4 leaves no train example"):
        varprep.pad(examples(chat(words(0, 9), "w1")), seq_len=4)


@pytest.mark.parametrize(("record", "overflow"), [(chat("w0", "w1"), "split"), ({"text": "w0"}, "turns")])
def test_a_rule_that_does_not_fit_the_data_is_refused(examples, record, overflow):
    with pytest.raises(varprep.UsageError, match=f"--overflow {overflow} does not apply"):
        varprep.pack(examples(record), seq_len=64, overflow=overflow)


def test_the_ledger_counts_an_example_that_is_cut_twice_once(examples, truncated):
    once = varprep.truncate(examples({"text": words(0, 10)}, {"text": words(0, 5)}), max_length=8)
    assert truncated(once, 5)[1]["cut"] == {"examples": 2, "tokens": 9, "trained": 9}


@pytest.mark.parametrize("overflow", [None, "split"])
def test_in_a_mixture_text_is_split_and_chats_are_not(examples, tmp_path, overflow):
    mixed = varprep.mix([examples({"text": words(0, 10)}), examples(chat("w0", words(50, 9)))])
    rows = table(varprep.pad(mixed, seq_len=8, overflow=overflow, output=tmp_path / "out")).to_pylist()
    assert [row["labels"] for row in rows] == [
        [IGNORE, *ids(0, 7)],
        [IGNORE, *ids(8, 2), EOS, *[IGNORE] * 4],
        [*[IGNORE] * 5, *ids(50, 3)],
    ]
