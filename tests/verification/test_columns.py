"""A wrong value in any column of any target is found, in its row, although every checksum is right."""

import itertools

import pyarrow as pa
import pytest

import varprep
from tests import samples
from tests.samples import EOS, IGNORE
from varprep.model.row_schema import ColumnRole
from varprep.targets import TARGETS
from varprep.verification.roles import CHECKS

RECORDS = {
    "text": samples.texts(12, 12),
    "chats": samples.chats(12, 2),
    "pairs": samples.pairs(6, 6),
    "unpaired": samples.unpaired(6, 6),
}
TEXT = samples.texts(60, 12)
PACK = ("pack", {"seq_len": 32})
PAD = ("pad", {"seq_len": 32})


def test_every_role_has_a_check():
    assert set(CHECKS) == set(ColumnRole)


def altered(value):
    if isinstance(value, bool):
        return not value
    return 7 if value == IGNORE else value + 1


@pytest.mark.parametrize("target", [None, *TARGETS])
def test_a_change_to_any_column_of_any_layout_is_found_in_its_row(build, target):
    layouts = 0
    for records, stage in itertools.product(RECORDS.values(), ["pack", "pad"] if target else [None]):
        stages = [(stage, {"seq_len": 40, "target": target})] if target else []
        try:
            copy = build(records, *stages)
        except varprep.UsageError:
            continue
        layouts += 1
        good = copy.table()
        for field in (field for field in good.schema if field.type != pa.null()):
            for cell in (1, -1) if field.type.num_fields else (None,):
                rows = good.to_pylist()
                if cell is None:
                    rows[0][field.name] = altered(rows[0][field.name])
                else:
                    cell = min(cell, len(rows[0][field.name]) - 1)
                    rows[0][field.name][cell] = altered(rows[0][field.name][cell])
                copy.write(pa.Table.from_pylist(rows, good.schema))
                assert copy.place(source="all")[1:] == (0, 0), (stage, field.name, cell)
    assert layouts


@pytest.mark.parametrize("records", [[RECORDS["chats"][0]] * 3, RECORDS["pairs"][:2]], ids=["chats", "pairs"])
def test_a_change_to_any_cell_of_a_tree_is_found(build, records):
    copy = build(records, ("pack", {"seq_len": 36, "share_prefixes": True}))
    good = copy.table()
    for name, cell in itertools.product(good.schema.names, range(0, 36, 3)):
        rows = good.to_pylist()
        rows[0][name][cell] = altered(rows[0][name][cell])
        copy.write(pa.Table.from_pylist(rows, good.schema))
        assert copy.place()[1:] == (0, 0), (name, cell)
    copy.write(good)
    for shared in (-1, 1, 1000):
        copy.edit(lambda pieces, shared=shared: pieces[0].update(shared=shared), part="provenance")
        assert copy.place()[1:] == (0, 0)


@pytest.mark.parametrize(
    ("cell", "values", "check"),
    [
        (2, {"input_ids": 306, "labels": 306}, "ids"),
        (2, {"input_ids": -1, "labels": -1}, "ids"),
        (2, {"labels": 5}, "labels"),
        (2, {"labels": IGNORE}, "labels"),
        (0, {"labels": samples.BOS}, "boundaries"),
        (2, {"position_ids": 0}, "boundaries"),
        (1, {"input_ids": 5, "labels": 5}, "tokens"),
        (2, {"input_ids": None}, "shape"),
    ],
)
@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_a_wrong_cell_names_its_check_shard_and_row(build, cell, values, check, compression):
    copy = build(TEXT, PACK, shard_size=2000, compression=compression)
    copy.set(3, cell, number=1, **values)
    assert copy.place() == (check, 1, 3)
    assert copy.problem()["split_row"] == len(copy.rows(0)) + 3


@pytest.mark.parametrize(
    ("values", "check"),
    [({"input_ids": 9}, "padding"), ({"labels": EOS}, "padding"), ({"attention_mask": 1}, "boundaries")],
)
def test_padding_must_be_the_pad_id_masked_and_unattended(build, values, check):
    copy = build(TEXT, PAD)
    copy.set(5, 31, **values)
    assert copy.place() == (check, 0, 5)


def test_positions_that_run_on_over_a_boundary_are_found(build):
    copy = build(TEXT, PACK)
    copy.edit(lambda rows: rows[4].update(position_ids=list(range(32))))
    assert copy.place() == ("boundaries", 0, 4)


def test_shifted_labels_are_found(build):
    copy = build(TEXT, PACK)
    copy.edit(lambda rows: rows[2].update(labels=[*rows[2]["labels"][1:], IGNORE]))
    assert copy.place()[1:] == (0, 2)


def test_a_trained_prompt_is_found(build):
    copy = build(RECORDS["chats"], PAD)
    copy.set(3, 2, labels=copy.rows()[3]["input_ids"][2])
    assert copy.place() == ("labels", 0, 3)


def test_the_first_of_several_bad_rows_is_named_first(build):
    copy = build(TEXT, PACK, shard_size=2000)
    copy.set(0, 2, number=2, input_ids=999)
    copy.set(3, 2, number=1, input_ids=999)
    copy.set(1, 2, number=1, position_ids=9)
    problems = copy.verify(workers=2)["problems"]
    assert [(problem["shard"], problem["row"]) for problem in problems] == [(copy.shard(1), 1), (copy.shard(2), 0)]


def test_the_validation_split_is_checked_too(build):
    copy = build(TEXT, ("split", {"validation": 10}), PACK)
    copy.set(1, 2, split="validation", labels=5)
    problem = copy.problem()
    assert (problem["split"], problem["row"], problem["split_row"]) == ("validation", 1, 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.drop_columns("position_ids"),
        lambda table: table.append_column("attention_mask", table["position_ids"]),
        lambda table: table.set_column(0, "input_ids", table["input_ids"].cast(pa.list_(pa.int64(), 32))),
        lambda table: table.set_column(0, "input_ids", table["input_ids"].cast(pa.list_(pa.int32()))),
    ],
)
def test_columns_must_be_exactly_the_targets(build, change):
    copy = build(TEXT, PACK, shard_size=2000)
    copy.write(change(copy.table(2)), 2)
    assert copy.place() == ("shape", 2, 0)


def test_a_short_row_among_buckets_is_found(build):
    copy = build(TEXT, PAD, ("repeat_epochs", {"epochs": 1, "batch_size": 2, "buckets": [8, 16]}))
    copy.edit(lambda rows: rows[7]["labels"].pop())
    assert copy.place() == ("shape", 0, 7)


def test_the_sides_of_a_pair_must_share_their_prompt(build):
    copy = build(RECORDS["pairs"], PAD)
    copy.set(2, 1, rejected_input_ids=5)
    assert copy.place() == ("tokens", 0, 2)


def test_swapped_sides_are_found(build):
    copy = build(RECORDS["pairs"], PAD)

    def swap(rows):
        for name in ("input_ids", "attention_mask", "labels"):
            rows[4][f"chosen_{name}"], rows[4][f"rejected_{name}"] = (
                rows[4][f"rejected_{name}"],
                rows[4][f"chosen_{name}"],
            )

    copy.edit(swap)
    assert copy.place()[1:] == (0, 4)


@pytest.mark.parametrize(
    "values",
    [
        {"row": 9},
        {"file": 3},
        {"source": 1},
        {"offset": 1},
        {"length": 0},
        {"example": -1},
        {"width": 31},
        {"trained": 0},
        {"epoch": 1},
    ],
)
def test_a_wrong_provenance_is_found(build, values):
    copy = build(TEXT, PAD)
    copy.edit(lambda pieces: pieces[6].update(values), part="provenance")
    assert copy.place()[1:] == (0, 6)


def test_a_last_pair_of_no_length_is_found(build):
    copy = build(RECORDS["pairs"], PAD)
    copy.edit(lambda pieces: pieces[-1].update(length=0), part="provenance")
    assert copy.place() == ("provenance", 0, 5)
