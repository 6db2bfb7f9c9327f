"""`sort`, `split` and `mix`, and that later stages keep what they did."""

import pytest

import varprep
from tests.samples import chats, ids_of, manifest, pairs, provenance, table, texts, tiny_tokenizer, write_jsonl


@pytest.fixture
def tokenized(tmp_path):
    def run(records, name="in", **options):
        return varprep.tokenize(write_jsonl(tmp_path / f"{name}.jsonl", records), tokenizer=tiny_tokenizer(), **options)

    return run


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(("by", "key"), [("length", lambda r: len(r["text"].split())), ("level", lambda r: r["level"])])
def test_sort_equals_pythons_stable_sort(tokenized, tmp_path, by, key, descending):
    records = texts(200, most=8)
    out = varprep.sort(tokenized(records, keep="level"), by=by, descending=descending, output=tmp_path / "out")
    expected = sorted(records, key=key, reverse=descending)
    assert table(out)["input_ids"].to_pylist() == [ids_of(record["text"]) for record in expected]
    assert table(out)["level"].to_pylist() == [record["level"] for record in expected]


def test_numerals_from_a_csv_file_sort_as_numbers_and_blanks_go_last(tmp_path):
    (tmp_path / "in.csv").write_text("text,source\nw0,10\nw1,\nw2,9\nw3,-1.5\n")
    examples = varprep.tokenize(tmp_path / "in.csv", tokenizer=tiny_tokenizer(), keep="source", output=tmp_path / "in")
    assert table(varprep.sort(examples, by="source", output=tmp_path / "out"))["source"].to_pylist()[:3] == [
        "-1.5",
        "9",
        "10",
    ]


def test_sorting_by_a_column_that_was_not_kept_names_the_flag(tokenized):
    with pytest.raises(varprep.UsageError, match="Pass --keep level"):
        varprep.sort(tokenized(texts(3)), by="level")


def test_a_curriculum_of_pairs_is_kept_in_every_epoch(tokenized, tmp_path):
    records = [record | {"level": -line} for line, record in enumerate(pairs(24), 1)]
    rows = varprep.pad(varprep.sort(tokenized(records, keep="level"), by="level"), seq_len=64)
    out = varprep.repeat_epochs(rows, epochs=3, batch_size=2, world_size=2, output=tmp_path / "out")
    assert provenance(out)["line"].to_pylist() == list(range(24, 0, -1)) * 3


def test_pack_keeps_a_sort_by_column_nearly_and_a_sort_by_length_by_rows(tokenized, tmp_path):
    records = [record | {"level": line} for line, record in enumerate(texts(300), 1)]
    by_level = varprep.pack(
        varprep.sort(tokenized(records, keep="level"), by="level"), seq_len=64, output=tmp_path / "a"
    )
    assert manifest(by_level)["rows"]["strategy"] == "ordered"
    assert max(abs(line - place) for place, line in enumerate(provenance(by_level)["line"].to_pylist(), 1)) <= 32

    by_length = varprep.pack(varprep.sort(tokenized(records)), seq_len=64, output=tmp_path / "b")
    longest = provenance(by_length).group_by("row", use_threads=False).aggregate([("length", "max")]).sort_by("row")
    assert longest["length_max"].to_pylist() == sorted(longest["length_max"].to_pylist())
    assert len(table(by_length)) == len(table(varprep.pack(tokenized(records), seq_len=64, output=tmp_path / "c")))


def test_a_sort_is_undone_only_with_a_warning(tokenized, caplog):
    varprep.pack(varprep.sort(tokenized(texts(20), keep="level"), by="level"), seq_len=64, strategy="best")
    assert "undoes the sort by level" in caplog.text


def test_no_epoch_sees_a_held_out_document_although_it_was_split_and_occurs_twice(tokenized, tmp_path):
    records = texts(40) * 2
    pieces = varprep.truncate(tokenized(records), max_length=8, overflow="split")
    rows = varprep.pack(varprep.split(pieces, validation=10), seq_len=16)
    out = varprep.repeat_epochs(rows, epochs=2, output=tmp_path / "out")
    lines = {split: set(provenance(out, split)["line"].to_pylist()) for split in ("train", "validation")}
    train, held = ({records[line - 1]["text"] for line in lines[split]} for split in lines)
    assert (len(lines["validation"]), len(lines["train"])) == (10, 70)
    assert not train & held


def test_validation_records_that_are_also_in_train_are_counted(tokenized, tmp_path, caplog):
    tokenized(texts(9), validation_input=write_jsonl(tmp_path / "held.jsonl", texts(2) + texts(3, seed=5)))
    assert "2 of 5 validation records are also in train" in caplog.text


def test_without_weights_mix_joins_and_keeps_each_pieces_file(tokenized, tmp_path):
    first, second = texts(3), texts(4, seed=1)
    out = varprep.mix([tokenized(first, "a"), tokenized(second, "b")], output=tmp_path / "out")
    assert table(out)["input_ids"].to_pylist() == [ids_of(record["text"]) for record in first + second]
    names = [manifest(out)["inputs"][file]["name"][-7:] for file in provenance(out)["file"].to_pylist()]
    assert names == ["a.jsonl"] * 3 + ["b.jsonl"] * 4


@pytest.mark.parametrize(("by", "column"), [("tokens", "length"), ("trained-tokens", "trained"), ("examples", None)])
def test_shares_hold_in_every_tenth_of_a_blend(tokenized, tmp_path, by, column):
    datasets = [tokenized(texts(3000), "a"), tokenized(chats(200), "b")]
    out = varprep.mix(datasets, weights=[0.7, 0.3], by=by, output=tmp_path / "out")
    pieces = provenance(out).to_pylist()
    for tenth in range(10):
        some = pieces[tenth * len(pieces) // 10 : (tenth + 1) * len(pieces) // 10]
        sizes = [sum(piece.get(column, 1) for piece in some if piece["source"] == source) for source in (0, 1)]
        assert sizes[0] / sum(sizes) == pytest.approx(0.7, abs=0.01)


def test_a_run_gives_the_epochs_of_each_source(tokenized, tmp_path):
    datasets = [tokenized([{"text": f"w{n}"} for n in range(count)], str(count)) for count in (40, 10)]
    rows = varprep.pad(varprep.mix(datasets, weights="1,1"), seq_len=4)
    out = varprep.repeat_epochs(rows, epochs=2, output=tmp_path / "out")
    assert [source["epochs"] for source in manifest(out)["sources"]] == [2, 8]


def test_datasets_of_different_tokenizers_or_columns_are_not_mixed(tokenized, tmp_path, gpt2):
    with pytest.raises(varprep.VarprepError, match="different tokenizers"):
        varprep.mix([tokenized(texts(3)), varprep.tokenize(tmp_path / "in.jsonl", tokenizer=gpt2)])
    with pytest.raises(varprep.VarprepError, match="need different columns"):
        varprep.mix([tokenized(texts(3)), tokenized(pairs(3))])


@pytest.mark.parametrize(("cell", "place"), [("N/A", 3), ("#DIV/0!", 3), ("2,5", 2), ("1,200", None), ("hard", None)])
def test_one_odd_cell_never_makes_numerals_sort_as_text(tokenized, tmp_path, cell, place):
    examples = tokenized([{"text": "w0", "level": level} for level in ("10", cell, "2", "1")], keep="level")
    if place is None:
        with pytest.raises(varprep.VarprepError, match=f"line 2: most values of level are numbers, and '{cell}'"):
            varprep.sort(examples, by="level")
    else:
        expected = ["1", "2", "10"]
        expected.insert(place, cell)
        assert table(varprep.sort(examples, by="level", output=tmp_path / "out"))["level"].to_pylist() == expected


def test_words_and_dates_sort_as_text(tokenized, tmp_path):
    levels = ["2024-10-01", "2024-02-01", "2023-12-31"]
    out = varprep.sort(
        tokenized([{"text": "w0", "day": day} for day in levels], keep="day"), by="day", output=tmp_path / "o"
    )
    assert table(out)["day"].to_pylist() == levels[::-1]


def test_a_blend_of_datasets_sorted_by_length_still_packs_tightly(tokenized, tmp_path, caplog):
    first, second = (tokenized(texts(300, seed=seed), str(seed)) for seed in (0, 1))
    rows = varprep.pack(varprep.mix([varprep.sort(first), varprep.sort(second)]), seq_len=48, output=tmp_path / "out")
    assert len(table(rows)) == manifest(rows)["rows"]["lower_bound"]
    varprep.pack(varprep.mix([varprep.sort(first), second]), seq_len=48)
    assert "keeping the order takes up to" in caplog.text


@pytest.mark.parametrize("width", [None, 8])
def test_validation_holds_an_example_once_however_often_a_blend_repeats_it(tokenized, tmp_path, width):
    blend = varprep.mix([tokenized(texts(300)), tokenized(texts(6, seed=1), "few")], weights=[0.7, 0.3])
    blend = varprep.truncate(blend, max_length=width, overflow="split") if width else blend
    both = varprep.split(blend, validation=150, output=tmp_path / "out")
    train, held = (provenance(both.path, name).to_pylist() for name in ("train", "validation"))
    assert len({(piece["source"], piece["example"]) for piece in held}) == 150
    assert len({(piece["source"], piece["example"], piece["offset"]) for piece in held}) == len(held)
    assert any(piece["source"] for piece in held)
    assert {piece["hash"] for piece in held}.isdisjoint(piece["hash"] for piece in train)
    assert varprep.verify(both, source="all")["ok"]
