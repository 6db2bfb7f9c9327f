"""Loss weights, source ids, alignment and packed pairs, against rows that are put together in plain Python."""

import itertools
import pickle
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import varprep
from tests import samples
from tests.samples import EOS, IGNORE, provenance, shard_bytes, table

RUN = {"epochs": 2, "batch_size": 2}


@pytest.fixture(scope="module")
def blend(examples, tmp_path_factory):
    return varprep.mix([examples["text"], examples["chats"]], output=tmp_path_factory.mktemp("blend") / "blend").path


def pieces_by_row(folder, split="train"):
    return [list(row) for _, row in itertools.groupby(provenance(folder, split).to_pylist(), lambda p: p["row"])]


def sequences_of(row):
    """The cells of each sequence that has a label, by the positions alone."""
    starts = [cell for cell, position in enumerate(row["position_ids"]) if position == 0]
    spans = map(slice, starts, [*starts[1:], len(row["labels"])])
    return [span for span in spans if set(row["labels"][span]) != {IGNORE}]


@given(
    target=st.sampled_from(["hf", "trl"]),
    strategy=st.sampled_from(["best", "ordered"]),
    align=st.sampled_from([1, 4, 8]),
    seq_len=st.sampled_from([16, 24, 64]),
)
def test_each_example_weighs_one_and_each_token_names_its_source(
    blend, tmp_path_factory, target, strategy, align, seq_len
):
    options = {"seq_len": seq_len, "target": target, "strategy": strategy, "align": align}
    out = tmp_path_factory.mktemp("rows") / "rows"
    varprep.pack(blend, loss_weights="example", source_ids=True, output=out, **options)
    for split in ("train", "validation"):
        weights = Counter()
        for row, pieces in zip(table(out, split).to_pylist(), pieces_by_row(out, split), strict=True):
            assert [weight > 0 for weight in row["loss_weights"]] == [label != IGNORE for label in row["labels"]]
            sources = []
            for span, piece in zip(sequences_of(row), pieces, strict=True):
                assert span.start == len(sources)
                sources += [piece["source"]] * piece["length"] + [-1] * (-piece["length"] % align)
                weights[piece["source"], piece["example"]] += sum(row["loss_weights"][span])
            assert row["source_ids"] == sources + [-1] * (seq_len - len(sources))
            assert all(length % align == 0 for length in row.get("seq_lengths", ()))
            assert split == "train" or len(set(sources) - {-1}) == 1
        assert list(weights.values()) == pytest.approx([1] * len(weights))
        assert {source for source, _ in weights} == {0, 1}
    assert varprep.verify(out, source="all", workers=1)["problems"] == []


def test_concatenated_validation_rows_have_one_source_each(examples, tmp_path):
    twice = varprep.mix([examples["text"], examples["text"]])
    out = varprep.pack(twice, seq_len=50, strategy="concat", source_ids=True, output=tmp_path / "rows")
    found = [set(row) - {-1} for row in table(out, "validation")["source_ids"].to_pylist()]
    assert found == [{0}] * (len(found) // 2) + [{1}] * (len(found) // 2)
    assert varprep.verify(out, workers=1)["problems"] == []


@pytest.mark.parametrize(
    ("stage", "options", "run"),
    [
        ("pack", {"loss_weights": "example", "source_ids": True, "align": 4}, {}),
        ("pack", {"align": 8, "target": "llama-factory"}, {}),
        ("pack", {"align": 8, "target": "torchtune"}, {}),
        ("pad", {"loss_weights": "token", "source_ids": True}, {"buckets": "16"}),
    ],
)
def test_a_run_has_the_same_bytes_from_a_folder_as_from_its_plan(blend, tmp_path, stage, options, run):
    rows = getattr(varprep, stage)(blend, seq_len=32, **options)
    direct = varprep.repeat_epochs(rows, output=tmp_path / "direct", **RUN, **run)
    stored = varprep.repeat_epochs(rows.save(tmp_path / "rows"), output=tmp_path / "stored", **RUN, **run)
    assert shard_bytes(direct.path) == shard_bytes(stored.path)
    assert varprep.verify(direct, source="all", workers=1)["problems"] == []


def test_rows_that_carry_nothing_stay_in_the_first_format(blend, tmp_path):
    out = varprep.pack(blend, seq_len=32, output=tmp_path / "rows")
    assert table(out).column_names == ["input_ids", "labels", "position_ids"]


@pytest.mark.parametrize("target", ["hf", "trl"])
@pytest.mark.parametrize("align", [1, 8])
def test_a_packed_pair_is_its_chosen_side_and_then_its_rejected_side(examples, tmp_path, target, align):
    rows = varprep.pack(examples["pairs"], seq_len=128, target=target, align=align, source_ids=True)
    out, found = varprep.repeat_epochs(rows, epochs=1, batch_size=3, output=tmp_path / "run"), []
    for row in table(out).to_pylist():
        sides = [(row["input_ids"][span], row["labels"][span]) for span in sequences_of(row)]
        found += zip(sides[0::2], sides[1::2], strict=True)

    def side(prompt, answer):
        gap = -(len(prompt) + len(answer)) % align
        return prompt + answer + [EOS] * gap, [IGNORE] * len(prompt) + answer + [IGNORE] * gap

    pairs = table(examples["pairs"]).to_pylist()
    expected = [(side(p["prompt_ids"], p["chosen_ids"]), side(p["prompt_ids"], p["rejected_ids"])) for p in pairs]
    assert sorted(found) == sorted(expected)
    cells = [source for row in table(out)["source_ids"].to_pylist() for source in row]
    assert varprep.stats(out)["fill"] == cells.count(0) / len(cells)
    assert varprep.verify(out, source="all", workers=1)["problems"] == []


@given(
    overflow=st.sampled_from(["truncate", "truncate-prompt", "truncate-left", "drop"]),
    align=st.sampled_from([1, 2, 4]),
    fours=st.integers(6, 16),
)
def test_only_pairs_that_do_not_fit_a_row_are_cut(examples, tmp_path_factory, overflow, align, fours):
    out = tmp_path_factory.mktemp("pairs") / "rows"
    whole = varprep.mix([examples["pairs"]])
    try:
        varprep.pack(whole, seq_len=4 * fours, overflow=overflow, align=align, output=out)
    except varprep.VarprepError as error:
        assert "leaves no validation example" in str(error)
        return
    fitting = [
        sum(-(-len(pair["prompt_ids"] + pair[side]) // align) * align for side in ("chosen_ids", "rejected_ids"))
        <= 4 * fours
        for pair in table(examples["pairs"]).to_pylist()
    ]
    assert sum(p["length"] == p["full_length"] for p in provenance(out).to_pylist()) == sum(fitting)
    assert varprep.verify(out, source="all", workers=1)["problems"] == []


def test_the_demo_pairs_fill_their_rows(data, smollm):
    rows = varprep.pack(varprep.tokenize(data / "dpo_en_demo.json", tokenizer=smollm), seq_len=2048)
    assert varprep.stats(rows)["fill"] >= 0.95


def test_rows_say_which_kept_columns_they_leave_out(tmp_path, caplog):
    path = samples.write_jsonl(tmp_path / "in.jsonl", samples.texts(5))
    with caplog.at_level("INFO", "varprep"):
        varprep.pad(varprep.tokenize(path, tokenizer=samples.tiny_tokenizer(), keep=["level"]), seq_len=64)
    assert "left out the --keep columns, which rows can't hold: level" in caplog.text


def test_an_export_of_ids_refuses_to_drop_a_column(blend, tmp_path):
    with pytest.raises(varprep.UsageError, match="loss_weights"):
        varprep.export(
            varprep.pack(blend, seq_len=32, loss_weights="example"), to="megatron-bridge", output=tmp_path / "x"
        )


@pytest.mark.parametrize("layout", [None, "rendered", "indexed"])
@pytest.mark.parametrize(("stage", "options"), [("pack", {"source_ids": True}), ("pad", {})])
def test_the_reader_selects_the_validation_rows_of_one_source(tmp_path, layout, stage, options):
    paths = [samples.write_jsonl(tmp_path / f"{seed}.jsonl", samples.texts(40, seed=seed)) for seed in range(2)]
    blend = varprep.mix([varprep.tokenize(path, tokenizer=samples.tiny_tokenizer()) for path in paths], weights="1,1")
    rows = getattr(varprep, stage)(varprep.split(blend, validation=20), seq_len=32, **options)
    run = varprep.repeat_epochs(rows, epochs=1, batch_size=3)
    stored = run.save(tmp_path / "stored")
    ids, pieces = table(stored, "validation")["input_ids"].to_pylist(), pieces_by_row(stored, "validation")
    dataset = run.save(tmp_path / "out", layout=layout, shard_size=2000).path if layout else run
    for number, source in enumerate([0, varprep.stats(stored)["sources"][1]["name"]]):
        expected = [row for row, held in zip(ids, pieces, strict=True) if held[0]["source"] == number]
        reader = pickle.loads(pickle.dumps(varprep.open(dataset, "validation", source=source)))
        assert 0 < len(reader) == len(expected) < len(ids)
        assert reader[:]["input_ids"].tolist() == expected
        assert reader[-1]["input_ids"].tolist() == expected[-1]
        assert [row for batch in reader.batches() for row in batch["input_ids"].tolist()] == expected


def test_a_source_that_cannot_be_selected_is_refused(blend, examples):
    with pytest.raises(varprep.UsageError, match="--source-ids"):
        varprep.open(varprep.pack(blend, seq_len=512), "validation", source=0)
    with pytest.raises(varprep.UsageError, match="no source 2"):
        varprep.open(blend, "validation", source=2)
    with pytest.raises(varprep.UsageError, match="split='validation'"):
        varprep.open(blend, source=0)
    unsplit = varprep.tokenize(samples.texts(3, seed=9), tokenizer=samples.tiny_tokenizer())
    with pytest.raises(varprep.UsageError, match="no validation rows"):
        varprep.open(varprep.mix([examples["text"], unsplit]), "validation", source=1)
