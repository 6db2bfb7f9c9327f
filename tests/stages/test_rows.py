"""`pack`, `pad` and `repeat-epochs`, read back with pyarrow alone."""

from collections import Counter

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import varprep
from tests.samples import (
    EOS,
    IGNORE,
    chats,
    ids_of,
    manifest,
    pairs,
    provenance,
    shard_bytes,
    table,
    texts,
    tiny_tokenizer,
    write_jsonl,
)


def tokenized(folder, records, **options):
    return varprep.tokenize(write_jsonl(folder / "in.jsonl", records), tokenizer=tiny_tokenizer(), **options)


def pieces_of(row):
    """The (ids, labels) between a packed row's position resets, without the padding."""
    starts = [index for index, position in enumerate(row["position_ids"]) if position == 0]
    spans = [slice(start, stop) for start, stop in zip(starts, [*starts[1:], None], strict=True)]
    return [(row["input_ids"][span], row["labels"][span]) for span in spans if set(row["labels"][span]) != {IGNORE}]


@given(
    seed=st.integers(0, 99),
    width=st.integers(4, 60),
    strategy=st.sampled_from(["best", "ordered", "concat"]),
    epochs=st.integers(1, 3),
    batch_size=st.integers(1, 3),
)
def test_every_full_epoch_holds_every_token_once(tmp_path_factory, seed, width, strategy, epochs, batch_size):
    folder, records = tmp_path_factory.mktemp("run"), texts(30, seed=seed)
    rows = varprep.pack(tokenized(folder, records), seq_len=width, strategy=strategy, seed=seed)
    out = varprep.repeat_epochs(rows, epochs=epochs, batch_size=batch_size, world_size=2, output=folder / "out")
    stored, found, used = table(out).to_pylist(), {}, Counter()
    for piece in provenance(out).to_pylist():
        row, start = stored[piece["row"]], used[piece["row"]]
        used[piece["row"]] += piece["length"]
        span = slice(start, used[piece["row"]])
        assert row["position_ids"][span] == list(range(piece["length"]))
        assert row["labels"][span] == [IGNORE, *row["input_ids"][span][1:]]
        found.setdefault((piece["epoch"], piece["line"]), []).append((piece["offset"], row["input_ids"][span]))
    for epoch in range(epochs):
        for line, record in enumerate(records, 1):
            assert [token for _, part in sorted(found[epoch, line]) for token in part] == ids_of(record["text"])
    for number, row in enumerate(stored):
        padding = width - used[number]
        assert padding < width
        assert row["labels"][used[number] :] == [IGNORE] * padding
        assert row["position_ids"][used[number] :] == list(range(padding))
    assert len(stored) == manifest(out)["run"]["steps"] * batch_size * 2


def test_packed_rows_have_three_fixed_columns_and_nothing_else(tmp_path):
    out = varprep.pack(tokenized(tmp_path, texts(20), keep="level"), seq_len=64, output=tmp_path / "out")
    fixed = pa.list_(pa.int32(), 64)
    assert table(out).schema == pa.schema(dict.fromkeys(["input_ids", "labels", "position_ids"], fixed))


def test_eos_is_trained_although_it_is_also_the_pad_token(tmp_path):
    out = varprep.pad(tokenized(tmp_path, [{"text": "w0"}]), seq_len=5, output=tmp_path / "out")
    assert table(out).to_pylist() == [
        {
            "input_ids": [1, 6, EOS, EOS, EOS],
            "attention_mask": [1, 1, 1, 0, 0],
            "labels": [IGNORE, 6, EOS, IGNORE, IGNORE],
        }
    ]


def test_masks_survive_sorting_packing_and_repacking(tmp_path):
    examples = tokenized(tmp_path, chats(60), output=tmp_path / "examples")
    rows = varprep.pack(varprep.sort(examples), seq_len=128, output=tmp_path / "rows")
    out = varprep.repeat_epochs(rows, epochs=2, order="shuffle", batch_size=2, output=tmp_path / "out")
    expected = [(row["input_ids"], row["labels"]) for row in table(examples).to_pylist()]
    assert sorted(piece for row in table(out).to_pylist() for piece in pieces_of(row)) == sorted(expected * 2)


def test_concat_cuts_at_the_width_but_leaves_no_row_of_one_token(tmp_path):
    examples = tokenized(tmp_path, [{"text": "w0 w1 w2"}, {"text": "w3 w4"}])
    rows = table(varprep.pack(examples, seq_len=4, strategy="concat", output=tmp_path / "out")).to_pylist()
    assert [row["input_ids"] for row in rows] == [[1, 6, 7, 8], [EOS, 1, 9, EOS], [10, EOS, EOS, EOS]]
    assert [row["labels"] for row in rows][1:] == [[IGNORE, IGNORE, 9, IGNORE], [IGNORE, EOS, IGNORE, IGNORE]]


def test_max_per_row_holds_in_every_repacked_epoch(tmp_path):
    rows = varprep.pack(tokenized(tmp_path, texts(200, most=9)), seq_len=64, max_per_row=3)
    out = varprep.repeat_epochs(rows, epochs=3, batch_size=4, output=tmp_path / "out")
    assert max(Counter(provenance(out)["row"].to_pylist()).values()) == 3


@pytest.mark.parametrize("make_rows", [varprep.pack, varprep.pad])
def test_a_run_is_planned_again_from_its_examples_and_never_multiplied(tmp_path, make_rows):
    rows = make_rows(varprep.split(tokenized(tmp_path, texts(90)), validation=5), seq_len=32)
    first = varprep.repeat_epochs(rows, epochs=2.5, batch_size=4, seed=1, output=tmp_path / "first")
    again = varprep.repeat_epochs(first, epochs=3, batch_size=2, output=tmp_path / "again")
    direct = varprep.repeat_epochs(rows, epochs=3, batch_size=2, output=tmp_path / "direct")
    assert shard_bytes(again) == shard_bytes(direct)
    assert [stage["name"] for stage in manifest(again)["stages"]].count("repeat-epochs") == 1


def test_a_run_that_lacks_examples_is_not_planned_again(tmp_path):
    short = varprep.repeat_epochs(
        varprep.pad(tokenized(tmp_path, texts(20)), seq_len=64), steps=5, output=tmp_path / "o"
    )
    with pytest.raises(varprep.VarprepError, match="holds 5 of its 20 pieces"):
        varprep.repeat_epochs(short, epochs=2)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"epochs": 1}, 12),
        ({"epochs": 1, "remainder": "drop"}, 8),
        ({"epochs": 2}, 20),
        ({"steps": 7}, 28),
        ({"tokens": 37}, 16),
    ],
)
def test_the_run_has_the_length_that_was_asked_for(tmp_path, options, rows):
    padded = varprep.pad(tokenized(tmp_path, [{"text": f"w{n}"} for n in range(10)]), seq_len=4)
    out = varprep.repeat_epochs(padded, batch_size=2, world_size=2, output=tmp_path / "out", **options)
    train = manifest(out)["splits"]["train"]
    assert (len(table(out)), train["rows"], train["tokens"], train["trained_tokens"]) == (
        rows,
        rows,
        3 * rows,
        2 * rows,
    )
    assert train["ledger"]["repeated"]["examples"] - train["ledger"]["unscheduled"]["examples"] == rows - 10


def test_validation_is_carried_along_and_never_repeated(tmp_path):
    held = write_jsonl(tmp_path / "held.jsonl", pairs(3, seed=9))
    rows = varprep.pad(tokenized(tmp_path, pairs(40), validation_input=held), seq_len=64)
    out = varprep.repeat_epochs(rows, epochs=3, batch_size=4, buckets=[16, 32], output=tmp_path / "out")
    assert len(table(out, "validation")) == 3
    assert table(out, "validation").schema == table(out).schema
    widths = [(len(row["chosen_input_ids"]), len(row["rejected_labels"])) for row in table(out).to_pylist()]
    assert all(len(set(widths[start : start + 4])) == 1 for start in range(0, len(widths), 4))
    assert {(32, 32), (64, 64)} <= set(widths) <= {(16, 16), (32, 32), (64, 64)}


def test_buckets_halve_the_padding_of_real_preference_pairs(tmp_path, data, smollm):
    rows = varprep.pad(varprep.tokenize(data / "dpo_en_demo.json", tokenizer=smollm), seq_len=2048)
    padding = []
    for buckets in ([], [256, 512, 1024]):
        out = varprep.repeat_epochs(rows, epochs=1, batch_size=4, buckets=buckets, output=tmp_path / str(len(buckets)))
        masks = [table(out)[f"{side}_attention_mask"].to_pylist() for side in ("chosen", "rejected")]
        padding.append(sum(row.count(0) for side in masks for row in side))
        assert padding[-1] == manifest(out)["splits"]["train"]["padding"]
    assert padding[1] <= padding[0] / 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: varprep.repeat_epochs(e, epochs=1), "`varprep pack` or `varprep pad`"),
        (lambda e: varprep.split(varprep.pad(e, seq_len=8), validation=1), "`split` takes examples"),
        (lambda e: varprep.pack(e, seq_len=30, sequence_parallel=4), "Use 28 or 32"),
        (lambda e: varprep.repeat_epochs(varprep.pack(e, seq_len=64), epochs=1, buckets=[8]), "these are packed"),
        (lambda e: varprep.repeat_epochs(varprep.pad(e, seq_len=64), epochs=1, buckets=[128]), "are 64 wide"),
        (lambda e: varprep.repeat_epochs(varprep.pad(e, seq_len=64), epochs=1, steps=1), "exactly one of"),
        (lambda e: varprep.pack(e, seq_len=2**24 + 1), "from 2 to 16,777,216"),
    ],
)
def test_a_wrong_call_names_its_remedy(tmp_path, call, message):
    with pytest.raises(varprep.UsageError, match=message):
        call(tokenized(tmp_path, texts(9)))


def test_chats_are_refused_where_packing_would_spoil_them(tmp_path):
    with pytest.raises(varprep.UsageError, match="would separate answers from their prompts"):
        varprep.pack(tokenized(tmp_path, chats(3)), seq_len=64, strategy="concat")
