"""Each target's columns, against the examples as plain lists."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import varprep
from tests.samples import EOS, IGNORE, provenance, table, tiny_tokenizer, write_jsonl

WIDTH = 64


@pytest.fixture
def build(examples, tmp_path):
    """Stored rows, each with the examples that it holds."""

    def make(stage, kind, target, **run):
        rows = getattr(varprep, stage)(examples[kind], seq_len=WIDTH, target=target)
        out = (varprep.repeat_epochs(rows, **run) if run else rows).save(tmp_path / target)
        numbers = provenance(examples[kind])["example"].to_pylist()
        given = dict(zip(numbers, table(examples[kind]).to_pylist(), strict=True))
        by_row = itertools.groupby(provenance(out).to_pylist(), lambda piece: piece["row"])
        held = [[given[piece["example"]] for piece in pieces] for _, pieces in by_row]
        return list(zip(table(out).to_pylist(), held, strict=True))

    return make


def filled(values, padding):
    return values + [padding] * (WIDTH - len(values))


def labels_of(example):
    return [IGNORE, *example.get("labels", example["input_ids"])[1:]]


def answered(prompt, answer, prefix=""):
    return {
        f"{prefix}input_ids": filled(prompt + answer, EOS),
        f"{prefix}attention_mask": filled([1] * len(prompt + answer), 0),
        f"{prefix}labels": filled([IGNORE] * len(prompt) + answer, IGNORE),
    }


NO_MEDIA = dict.fromkeys(["images", "videos", "audios"])


@pytest.mark.parametrize("kind", ["text", "chats"])
@pytest.mark.parametrize("target", ["hf", "trl", "llama-factory", "torchtune"])
def test_packed_rows_mark_their_pieces_as_the_trainer_expects(build, target, kind):
    rows = build("pack", kind, target)
    for row, held in rows:
        lengths = [example["length"] for example in held]
        segments = [*lengths, WIDTH - sum(lengths)]
        ids = filled([token for example in held for token in example["input_ids"]], EOS)
        labels = filled([label for example in held for label in labels_of(example)], IGNORE)
        positions = [place for length in segments for place in range(length)]
        expected = {"input_ids": ids, "labels": labels, "position_ids": positions}
        if target == "trl":
            expected["seq_lengths"] = [length for length in segments if length]
        elif target == "llama-factory":
            expected["attention_mask"] = filled([n for n, length in enumerate(lengths, 1) for _ in range(length)], 0)
        elif target == "torchtune":
            zeros = [0] * (len(rows[0][0]["seq_lens"]) - len(segments))
            expected = {"tokens": ids, "labels": labels, "input_pos": positions, "seq_lens": segments + zeros}
        assert row == expected
    assert {sum(example["length"] for example in held) == WIDTH for _, held in rows} == {True, False}


@pytest.mark.parametrize("kind", ["text", "chats"])
@pytest.mark.parametrize("target", ["hf", "trl", "llama-factory", "torchtune", "axolotl"])
def test_a_padded_row_is_its_example(build, target, kind):
    for row, (example,) in build("pad", kind, target):
        ids, mask, labels = example["input_ids"], [1] * example["length"], labels_of(example)
        if target != "axolotl":
            ids, mask, labels = filled(ids, EOS), filled(mask, 0), filled(labels, IGNORE)
        if target == "torchtune":
            assert row == {"tokens": ids, "labels": labels}
        else:
            assert row == {"input_ids": ids, "attention_mask": mask, "labels": labels}


@pytest.mark.parametrize("target", ["hf", "trl", "llama-factory", "torchtune"])
def test_both_sides_of_a_pair_share_its_prompt(build, target):
    for row, (pair,) in build("pad", "pairs", target):
        prompt = pair["prompt_ids"]
        sides = answered(prompt, pair["chosen_ids"], "chosen_") | answered(prompt, pair["rejected_ids"], "rejected_")
        unmasked = {name: cells for name, cells in sides.items() if "mask" not in name}
        assert row == {"hf": sides, "trl": pair, "llama-factory": sides | NO_MEDIA, "torchtune": unmasked}[target]


@pytest.mark.parametrize("target", ["trl", "llama-factory"])
@pytest.mark.parametrize("batch_size", [2, 3])
def test_kto_completions_move_one_row_on_within_a_micro_batch(build, target, batch_size):
    rows = build("pad", "unpaired", target, epochs=2, batch_size=batch_size)
    for number, (row, (example,)) in enumerate(rows):
        (other,) = rows[number - 1 if number % batch_size else number + batch_size - 1][1]
        prompt, others = example["prompt_ids"], other["completion_ids"]
        if target == "trl":
            assert row == example | {"KL_completion_ids": others, "KL_completion_mask": [1] * len(others)}
        else:
            both = answered(prompt, example["completion_ids"]) | answered(prompt, others, "kl_")
            assert row == both | {"kto_tags": example["label"]} | NO_MEDIA


def test_a_mismatched_completion_is_cut_to_the_row(examples, tmp_path):
    rows = table(varprep.pad(examples["unpaired"], seq_len=24, target="trl", output=tmp_path / "out")).to_pylist()
    for number, row in enumerate(rows):  # outside a run, rows trade completions two by two
        assert row["KL_completion_ids"] == rows[number ^ 1]["completion_ids"][: 24 - len(row["prompt_ids"])] != []
    assert any(row["KL_completion_ids"] != rows[n ^ 1]["completion_ids"] for n, row in enumerate(rows))


@pytest.mark.parametrize("target", ["easycontext", "nanotron"])
def test_windows_are_the_text_end_to_end_one_token_wider(examples, tmp_path, target):
    text = [token for ids in table(examples["text"])["input_ids"].to_pylist() for token in ids]
    rows = table(varprep.pack(examples["text"], seq_len=32, target=target, output=tmp_path / "out")).to_pylist()
    assert rows == [{"input_ids": text[start : start + 33]} for start in range(0, len(text) - 32, 33)]


@settings(max_examples=15)
@given(lengths=st.lists(st.integers(2, 16), min_size=8, max_size=40), epochs=st.integers(1, 4))
def test_seq_lens_has_one_width_over_all_epochs_and_splits(tmp_path_factory, lengths, epochs):
    home = tmp_path_factory.mktemp("torchtune")
    records = [{"input_ids": [10 + number] * (length - 1) + [EOS]} for number, length in enumerate(lengths)]
    held = varprep.split(
        varprep.tokenize(write_jsonl(home / "in.jsonl", records), tokenizer=tiny_tokenizer()), validation=3
    )
    rows = varprep.pack(held, seq_len=16, target="torchtune")
    out = varprep.repeat_epochs(rows, epochs=epochs, shard_size=500, output=home / "out")
    seq_lens = [row for split in ("train", "validation") for row in table(out, split)["seq_lens"].to_pylist()]
    assert len({len(row) for row in seq_lens}) == 1
    assert {sum(row) for row in seq_lens} == {16}


def test_no_row_keeps_its_own_completion_where_arrow_batches_cut_micro_batches(examples, tmp_path, monkeypatch):
    monkeypatch.setattr("varprep.model.contents.BATCH_TOKENS", 4 * WIDTH)
    rows = varprep.pad(examples["unpaired"], seq_len=WIDTH, target="trl")
    stored = table(varprep.repeat_epochs(rows, steps=20, batch_size=3, output=tmp_path / "out"))
    assert len(stored.to_batches()) == 15
    for batch in stored.to_batches():
        own, others = batch["completion_ids"].to_pylist(), batch["KL_completion_ids"].to_pylist()
        assert all(other in own and other != mine for mine, other in zip(own, others, strict=True))
