"""A wrong weight, source, token value or gap is found in its row, although every checksum is right."""

import math

import pytest

from tests import samples
from tests.samples import SCORED_COLUMNS, scored

PACK = ("pack", {"seq_len": 64, "align": 16, "source_ids": True, "loss_weights": "example"})
TEXT = [{"text": "w1 w2 w3"}, {"text": "w4 w5"}]
SCORED = [{"input_ids": [7, 8, 9], "top": [[1, 2]] * 3, "score": [0.5] * 3, "w": 2}] * 2
GAP, PADDING = 15, -1


@pytest.mark.parametrize(
    ("cell", "values", "check"),
    [
        (1, {"loss_weights": 0.5}, "weights"),
        (1, {"loss_weights": 0}, "weights"),
        (1, {"loss_weights": math.nan}, "values"),
        (0, {"loss_weights": 0.25}, "weights"),
        (GAP, {"loss_weights": 0.25}, "weights"),
        (1, {"source_ids": 1}, "sources"),
        (GAP, {"source_ids": 0}, "sources"),
        (PADDING, {"source_ids": 0}, "sources"),
        (GAP, {"input_ids": 7}, "padding"),
        (GAP, {"labels": samples.EOS}, "padding"),
        (GAP, {"position_ids": 0}, "boundaries"),
    ],
)
def test_what_follows_from_the_plan_needs_no_input(build, cell, values, check):
    copy = build(TEXT, PACK)
    copy.set(0, cell, **values)
    assert copy.place() == (check, 0, 0)


@pytest.mark.parametrize(
    ("cell", "values", "check"),
    [
        (GAP, {"top": [0, 1]}, "padding"),
        (PADDING, {"score": 1}, "padding"),
        (1, {"score": math.inf}, "values"),
        (1, {"top": [1, None]}, "shape"),
        (1, {"loss_weights": -1}, "weights"),
    ],
)
def test_an_impossible_value_needs_no_input(build, cell, values, check):
    copy = build(SCORED, PACK, tokenize=SCORED_COLUMNS)
    copy.set(0, cell, **values)
    assert copy.place() == (check, 0, 0)


@pytest.mark.parametrize("values", [{"top": [0, 1]}, {"score": 1}, {"loss_weights": 0.123}])
def test_a_possible_value_is_found_by_the_input_or_by_another_epoch(build, values):
    rows = build(scored(6), PACK, tokenize=SCORED_COLUMNS)
    rows.set(0, 1, **values)
    assert rows.place(source="all") == ("source", 0, 0)
    run = build(scored(6), PACK, ("repeat_epochs", {"epochs": 2}), tokenize=SCORED_COLUMNS)
    run.set(0, 1, **values)
    assert run.problem()["check"] == "epochs"


@pytest.mark.parametrize("values", [{"top": [0, 1]}, {"token_weights": 3}])
def test_the_values_of_examples_are_compared_with_the_input(build, values):
    copy = build(SCORED, tokenize=SCORED_COLUMNS)
    copy.set(1, 2, **values)
    assert copy.place(source="all") == ("source", 0, 1)


def test_a_validation_row_of_two_sources_is_found(build):
    copy = build(samples.texts(20, 5), ("split", {"validation": 3}), ("mix", {}), PACK)

    def move(pieces):
        pieces[1].update(source=1)

    copy.edit(move, split="validation", part="provenance")
    assert "several sources" in copy.problem()["message"]


def test_a_piece_that_takes_itself_for_its_whole_example_is_found(build):
    copy = build([{"text": "w1 " * 6}], ("pad", {"seq_len": 4, "loss_weights": "example"}))
    copy.edit(lambda pieces: pieces[0].update(example_trained=3), part="provenance")
    copy.edit(lambda rows: rows[0].update(loss_weights=[0, 1 / 3, 1 / 3, 1 / 3]))
    assert copy.place() == ("provenance", 0, 0)
