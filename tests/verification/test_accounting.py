"""Faults that no single row shows: swaps, steps, epochs and the ledger."""

import pytest

from tests import samples
from tests.samples import IGNORE

TEXT, CHATS = samples.texts(24, 12), samples.chats(24, 3)
EVEN = [{"text": f"w{number} w7 w8"} for number in range(24)]
PAD = ("pad", {"seq_len": 32})
RUN = ("repeat_epochs", {"epochs": 3, "batch_size": 2, "world_size": 2})


def swap(first, second):
    def change(items):
        items[first], items[second] = items[second], items[first]

    return change


def move(copy, change):
    """Changes rows of one piece and their provenance together, as a faulty plan would."""

    def with_numbers(pieces):
        places = [(piece["row"], piece["epoch"]) for piece in pieces]
        change(pieces)
        pieces[:] = [piece | {"row": row, "epoch": epoch} for piece, (row, epoch) in zip(pieces, places, strict=False)]

    copy.edit(change)
    copy.edit(with_numbers, part="provenance")


def ledger(copy, split="train", **entries):
    copy.declare(lambda manifest: manifest["splits"][split]["ledger"].update(entries))


def test_two_swapped_rows_of_one_shape_are_found_with_the_record(build):
    copy = build(EVEN, PAD)
    copy.edit(swap(5, 9))
    assert copy.place() == ("tokens", 0, 5)
    assert copy.problem()["line"] == 6


@pytest.mark.parametrize("strategy", ["best", "concat"])
@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_a_changed_id_in_a_split_example_is_found(build, strategy, compression):
    pack = "pack", {"seq_len": 16, "strategy": strategy}
    copy = build(samples.texts(20, 90), pack, shard_size=500, compression=compression)
    pieces = copy.pieces(20)
    assert pieces[0]["length"] < pieces[0]["full_length"]
    copy.set(0, 1, number=20, input_ids=5, labels=5)
    problem = copy.problem()
    assert (problem["check"], problem["line"]) == ("tokens", pieces[0]["line"])


def test_a_cut_example_must_be_the_same_in_every_epoch(build):
    copy = build(EVEN, ("pad", {"seq_len": 4, "overflow": "truncate"}), RUN)
    assert copy.verify()["hashed"] == 0
    copy.set(30, 2, input_ids=5, labels=5)
    assert copy.place() == ("epochs", 0, 30)


def test_a_mask_must_be_the_same_in_every_epoch(build):
    copy = build(CHATS, PAD, RUN)
    row = copy.rows()[50]
    copy.set(50, 1, labels=row["input_ids"][1])
    copy.set(50, next(i for i, label in enumerate(row["labels"]) if label != IGNORE), labels=IGNORE)
    assert copy.place() == ("epochs", 0, 50)


def test_the_copies_of_a_blend_must_be_alike(build):
    copy = build(EVEN, ("truncate", {"max_length": 4}), ("mix", {"weights": [1, 2]}), PAD)
    row = next(piece["row"] for piece in copy.pieces() if piece["copy"] == 1)
    copy.set(row, 2, input_ids=5, labels=5)
    assert copy.place() == ("tokens", 0, row)


def test_an_epoch_that_holds_one_example_in_place_of_another_is_found(build):
    copy = build(EVEN, PAD, RUN)
    move(copy, lambda rows: rows.__setitem__(40, rows[30]))
    assert copy.place() == ("epochs", 0, 40)


def test_examples_that_trade_epochs_are_found(build):
    copy = build(EVEN, PAD, RUN)
    move(copy, swap(3, 60))
    assert copy.problem()["check"] == "epochs"


def test_an_example_twice_outside_a_run_is_found(build):
    copy = build(EVEN, PAD)
    move(copy, lambda rows: rows.__setitem__(11, rows[2]))
    assert copy.place() == ("examples", 0, 11)


def test_a_training_example_in_validation_is_found(build):
    copy = build(EVEN, ("split", {"validation": 4}), PAD)
    row, piece = copy.rows()[7], copy.pieces()[7]
    copy.edit(lambda rows: rows[2].update(row), split="validation")
    copy.edit(lambda pieces: pieces[2].update(piece | {"row": 2}), split="validation", part="provenance")
    problem = copy.problem()
    assert (problem["check"], problem["split"], problem["row"]) == ("examples", "validation", 2)


def test_a_run_that_keeps_its_order_must_keep_it(build):
    copy = build(EVEN, ("sort", {}), PAD, RUN)
    move(copy, swap(30, 33))
    assert copy.place() == ("epochs", 0, 30)


def shorten(copy, rows):
    """Takes the last rows away, and puts the manifest's own counts right."""
    for _ in range(rows):
        move(copy, list.pop)

    def change(manifest):
        train = manifest["splits"]["train"]
        for figure, each in {"rows": 1, "pieces": 1, "tokens": 5, "trained_tokens": 4, "padding": 27}.items():
            train[figure] -= each * rows
        train["shards"][0]["rows"] -= rows
        manifest["sources"][0]["tokens"] -= 5 * rows

    copy.declare(change)


def test_a_last_step_that_is_not_whole_is_found(build):
    copy = build(EVEN, PAD, RUN)
    shorten(copy, 1)
    assert copy.place() == ("steps", 0, 68)


def test_a_full_epoch_that_lacks_a_step_is_found(build):
    copy = build(EVEN, PAD, RUN)
    shorten(copy, 4)
    assert copy.problem()["message"] == "epoch 2 holds 20 of the 24 pieces."


def test_the_rows_of_a_step_must_have_one_width(build):
    copy = build(EVEN, PAD, ("repeat_epochs", {"epochs": 1, "batch_size": 4, "buckets": [5, 6]}))
    copy.edit(
        lambda rows: [rows[6][n].append(v) for n, v in (("input_ids", 2), ("attention_mask", 0), ("labels", IGNORE))]
    )
    copy.edit(lambda pieces: pieces[6].update(width=6), part="provenance")
    assert copy.place() == ("steps", 0, 6)


def test_a_micro_batch_with_no_trained_token_is_found(build):
    copy = build(CHATS, PAD, RUN)
    copy.edit(lambda rows: [row.update(labels=[IGNORE] * 32) for row in rows[6:8]])
    assert copy.place() == ("labels", 0, 6)
    copy.edit(lambda pieces: [piece.update(trained=0) for piece in pieces[6:8]], part="provenance")
    assert copy.place() == ("trained", 0, 6)


def test_a_wrong_number_of_steps_is_found(build):
    copy = build(EVEN, PAD, RUN)
    copy.declare(lambda manifest: manifest["run"].update(steps=19))
    assert copy.problem()["message"] == "train holds 18 steps, and the manifest says 19."


@pytest.mark.parametrize(
    "entries",
    [
        {"records": 25},
        {"cut": {"examples": 1, "tokens": 3}},
        {"dropped": {"too long": {"examples": 1, "tokens": 40}}},
        {"read": {"examples": 24, "tokens": 123}, "cut": {"examples": 1, "tokens": 3}},
        {"read": {"examples": 23, "tokens": 120}, "records": 23, "extra_pieces": 1},
    ],
)
def test_a_ledger_that_does_not_match_the_shards_is_found(build, entries):
    copy = build(EVEN, PAD)
    ledger(copy, **entries)
    assert copy.problem()["check"] == "ledger"


def test_a_ledger_that_balances_by_hiding_its_cuts_is_found(build):
    copy = build(EVEN, ("pad", {"seq_len": 4, "overflow": "truncate"}))
    ledger(copy, read={"examples": 24, "tokens": 96}, cut={"examples": 0, "tokens": 0})
    assert copy.problem()["message"] == "the uncut examples have 120 tokens, and the ledger read 96."


def test_a_lost_example_is_found_and_only_the_source_shows_it_once_the_ledger_agrees(build):
    copy = build(EVEN, PAD)
    shorten(copy, 1)
    assert copy.problem()["check"] == "ledger"
    excuse = {"dropped": {"too long": {"examples": 1, "tokens": 5}}}
    for entries in (excuse, {"dropped": {}, "records": 23, "read": {"examples": 23, "tokens": 115}}):
        ledger(copy, **entries)
        if "records" in entries:
            assert "the inputs are listed with 24 records" in copy.problem()["message"]
            copy.declare(lambda manifest: manifest["inputs"][0].update(records=23, examples=23))
        assert copy.verify()["ok"]
        problem = copy.problem(source="all")
        assert (problem["line"], "lacks this record" in problem["message"]) == (24, True)
